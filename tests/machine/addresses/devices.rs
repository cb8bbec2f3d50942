//! A machine with several devices, of which a container may have only some.

use qpair::*;

use crate::*;
#[cfg(feature = "cm")]
use support::*;

/// Runs the calling test in a child, with `rxe1` on 198.51.100.1 and `rxe10` on 203.0.113.1. True
/// in that child. The devices can be deleted only once it has ended.
fn with_three_devices() -> bool {
    if is_child() {
        return true;
    }
    let _turn = own_the_machine();
    let _undo = Undo(
        "for n in 1 10; do rdma link delete rxe$n; ip link del extra$n; done; rm -f /dev/hidden",
    );
    for (number, address) in [(1, "198.51.100.1"), (10, "203.0.113.1")] {
        sh(&format!(
            "ip link add extra{number} up type dummy
            ip address add {address}/24 dev extra{number}
            rdma link add rxe{number} type rxe netdev extra{number}"
        ));
        let selector = Selector::default().address(address.parse().unwrap());
        eventually(|| Device::open_with(&selector).is_ok());
    }
    run_child(|_| ());
    false
}

/// Its name in `/dev/infiniband`.
#[cfg(feature = "cm")]
fn file_of_rxe1() -> String {
    sh("dirname $(grep -lx rxe1 /sys/class/infiniband_verbs/*/ibdev) | xargs basename")
        .trim()
        .into()
}

fn opened(selector: Selector) -> String {
    let all = Device::open_all(&selector).unwrap();
    let mut names: Vec<&str> = all.iter().map(Device::name).collect();
    names.sort();
    names.join(" ")
}

#[test]
fn a_list_chooses_among_the_devices_that_can_be_used() {
    if !with_three_devices() {
        return;
    }
    let any = Selector::default;
    assert_eq!(opened(any()), "rxe0 rxe1 rxe10");
    assert_eq!(opened(any().device("rxe1:1,rxe0,mlx5_0")), "rxe0 rxe1");
    assert_eq!(opened(any().device("^rxe1")), "rxe0 rxe10");
    assert_eq!(opened(any().nccl_ib_hca("^rxe1")), "rxe0");
    assert_eq!(opened(any().ucx_net_devices("rxe[1-10]:1,extra1")), "rxe1 rxe10");
    assert_eq!(opened(any().device("rxe").interface("extra10")), "rxe10");
    assert_eq!(Device::open("^rxe0,rxe1:1").unwrap().name(), "rxe10");
    assert_eq!(Device::open_any_state("^rxe0,rxe1:1").unwrap().name(), "rxe10");

    sh("ip link set extra1 down");
    eventually(|| Device::open("rxe1").is_err());
    assert_eq!(opened(any().device("rxe")), "rxe0 rxe10");
    assert_eq!(Device::open("rxe1,rxe10").unwrap().name(), "rxe10");
    assert_eq!(Device::open_all(&any().device("rxe1")).unwrap_err().kind(), ErrorKind::PortDown);

    let mut opens = 0;
    let _shortage = interpose::on_call(move |name| {
        opens += usize::from(name == "ibv_query_device");
        (name == "ibv_query_device" && opens == 2).then_some(libc::EMFILE)
    });
    let shorter = Device::open_all(&any().device("rxe0,rxe10")).unwrap_err();
    assert_eq!(shorter.kind(), ErrorKind::OutOfResources);
}

#[cfg(feature = "cm")]
#[test]
fn the_missing_file_of_one_device_is_named_by_every_way_to_that_device() {
    use qpair::cm::{Listener, Pending, Route};
    if !with_three_devices() {
        return;
    }
    let file = format!("/dev/infiniband/{}", file_of_rxe1());
    sh(&format!("mv {file} /dev/hidden"));
    let ip = std::net::IpAddr::from([198, 51, 100, 1]);
    for error in [
        Listener::<Rc>::bind((ip, 0).into()).unwrap_err(),
        Route::<Rc>::resolve((ip, 1).into(), PATIENCE).and_then(Pending::wait).unwrap_err(),
        cm::join([239, 1, 2, 3].into(), ip, PATIENCE).unwrap_err(),
        Device::open("mlx5_0,rxe1").unwrap_err(),
        Device::open_with(&Selector::default().address(ip)).unwrap_err(),
        Device::open_with(&Selector::default().interface("extra1")).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
        assert_mentions(&error, &["rxe1", &file, "--device"]);
        assert!(!error.to_string().contains("on no RDMA device"), "{error}");
    }
    assert_eq!(opened(Selector::default()), "rxe0 rxe10");
    let loopback = Listener::<Rc>::bind(([127, 0, 0, 1], 0).into()).unwrap_err();
    assert_mentions(&loopback, &["on no RDMA device"]);

    // The client has the file, in a directory of its own.
    let mut listener = Listener::<Rc>::bind(([0; 4], 7474).into()).unwrap();
    let call = format!(
        "cp -a /dev/infiniband /run/files; cp -a /dev/hidden /run/files/$(basename {file})
        mount --bind /run/files /dev/infiniband; exec rping -c -a {ip} -p 7474 -C 1"
    );
    let mut client = Command::new("unshare");
    let _client = process::Process::spawn(client.args(["-m", "sh", "-ec", &call]), b"");
    assert_mentions(&listener.wait(PATIENCE).unwrap_err(), &["take a connection request", &file]);
}

#[cfg(feature = "cm")]
#[test]
fn a_call_to_a_closed_device_does_not_end_a_listener_that_has_others() {
    if !with_three_devices() {
        return;
    }
    let file = file_of_rxe1();
    sh(&format!("cd /dev/infiniband; chmod 666 *; chmod 600 {file}"));
    let calls = "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.2; done
        rping -c -a 198.51.100.1 -p 7475 -C 1; exec rping -c -a 192.0.2.1 -p 7475 -C 1";
    let _client = process::Process::spawn(Command::new("sh").args(["-c", calls]), b"");
    // SAFETY: it changes only the credentials of this process, which is the test's own child.
    unsafe { libc::seteuid(65534) };
    let mut listener = qpair::cm::Listener::<Rc>::bind(([0; 4], 7475).into()).unwrap();
    let error = listener.wait(2 * PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
    assert_mentions(&error, &["take a connection request", &file]);
    assert_eq!(listener.wait(2 * PATIENCE).unwrap().device_name(), "rxe0");
}
