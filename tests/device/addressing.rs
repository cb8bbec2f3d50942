//! Choosing addresses, agreeing with a peer, and saying why not.

mod retries;
mod text;

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc as Shared;

use interpose::c::*;
use qpair::*;

use crate::support::*;

fn config() -> QpConfig {
    QpConfig::default()
}

/// Chooses within the default device, since a machine may have others.
fn open(selector: Selector) -> qpair::Result<Device> {
    Device::open_with(&selector.device(Device::open_default()?.name()))
}

#[track_caller]
fn assert_refused(qp: Qp<Init>, peer: Endpoint, words: &[&str]) {
    let (_spy, calls) = interpose::record();
    let failed = qp.into_rtr(&peer).unwrap_err();
    assert_eq!(
        (failed.cause(), failed.kind(), failed.state()),
        (Cause::LibraryRefused, ErrorKind::IncompatiblePeer, QpState::Init)
    );
    assert_mentions(&failed, words);
    assert!(!calls.borrow().contains(&"ibv_modify_qp"));
}

/// Keeps the attributes of this thread's last step to RTR.
pub fn record_path() -> (interpose::Guard, Shared<Cell<ibv_qp_attr>>) {
    let asked = Shared::new(Cell::new(ibv_qp_attr::default()));
    let log = asked.clone();
    let spy = interpose::on_modify(move |attr, mask, real| {
        if attr.qp_state == IBV_QPS_RTR {
            log.set(*attr);
        }
        real(attr, mask)
    });
    (spy, asked)
}

fn link_local(device: &Device) -> GidEntry {
    device
        .gids(device.port())
        .unwrap()
        .into_iter()
        .find(|entry| entry.gid.is_link_local() && entry.gid_type == GidType::RoceV2)
        .unwrap()
}

#[test]
fn the_default_is_a_routable_roce_v2_gid() {
    needs!(DualStack);
    let source = Device::open_default().unwrap().source_gid().unwrap();
    assert!(source.gid.to_ip().is_ipv4() && source.index != 0);
    assert_eq!(source.gid_type, GidType::RoceV2);
}

#[test]
fn an_endpoint_has_the_address_of_its_port() {
    let rig = Rig::new();
    let source = rig.device.source_gid().unwrap();
    let endpoint = rig.init::<Ud>(config()).endpoint();
    assert_eq!((endpoint.gid(), endpoint.lid()), (source.gid, facts().port.lid));
    assert_eq!(endpoint.mtu().bytes() as usize, facts().mtu());
    let is_roce = matches!(endpoint.gid_type(), GidType::RoceV1 | GidType::RoceV2);
    assert_eq!(is_roce, facts().is_roce());
}

#[test]
fn a_source_can_be_chosen_in_every_way() {
    needs!(DualStack);
    let device = Device::open_default().unwrap();
    let default = device.source_gid().unwrap();
    let other = link_local(&device);
    let source = |selector| open(selector).unwrap().source_gid().unwrap();
    assert_eq!(source(Selector::default().port(device.port())), default);
    assert_eq!(source(Selector::default().interface(default.interface.clone().unwrap())), default);
    assert_eq!(source(Selector::default().gid_index(other.index)), other);
    assert_eq!(source(Selector::default().address(other.gid.to_ip())), other);

    let rig = Rig::on(device, 64);
    let qp = rig.pd.create_qp::<Ud>(&rig.cq, config()).unwrap();
    assert_eq!(
        qp.into_init_with(Attrs::new().gid_index(other.index)).unwrap().endpoint().gid(),
        other.gid
    );
}

#[test]
fn a_choice_that_fits_nothing_lists_what_there_is() {
    let source = Device::open_default().unwrap().source_gid().unwrap();
    let ours = source.gid.to_string();
    let other = if source.interface.as_deref() == Some("lo") { "eth9" } else { "lo" };
    for (selector, what) in [
        (Selector::default().gid_index(77), "at index 77"),
        (Selector::default().interface(other), &format!("on interface {other:?}")),
        (Selector::default().address([198, 51, 100, 1].into()), "for address 198.51.100.1"),
    ] {
        let error = open(selector).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoGid);
        assert_mentions(&error, &[what, "Usable entries", &ours]);
    }
    assert_mentions(&open(Selector::default().port(9)).unwrap_err(), &["no port 9"]);
    assert_mentions(
        &Device::open("mlx9_9").unwrap_err(),
        &["mlx9_9", &Device::names().unwrap()[0]],
    );
}

#[test]
fn each_way_of_having_no_device_has_its_own_remedy() {
    let error_with = |_fake: interpose::Guard| Device::open_default().unwrap_err();
    let no_kernel = error_with(interpose::fail("ibv_get_device_list", libc::ENOSYS));
    assert_eq!(no_kernel.kind(), ErrorKind::NoKernelSupport);
    assert_mentions(&no_kernel, &["modprobe"]);

    if has(Need::KernelDevice) {
        let no_provider = error_with(interpose::on_device_list(|| None));
        assert_eq!(no_provider.kind(), ErrorKind::NoDevice);
        assert_mentions(&no_provider, &["ibverbs-providers"]);
    }

    let no_manager =
        error_with(interpose::on_port(|port| (port.state, port.link_layer) = (IBV_PORT_INIT, 1)));
    assert_eq!(no_manager.kind(), ErrorKind::PortDown);
    assert_mentions(&no_manager, &["opensm"]);

    let iwarp = error_with(interpose::on_device_list(|| Some(IBV_TRANSPORT_IWARP)));
    assert_eq!(iwarp.kind(), ErrorKind::Unsupported);
    assert_mentions(&iwarp, &["iWARP"]);
}

#[test]
fn infiniband_is_addressed_by_lid() {
    needs!(Rc, Roce);
    let _port = interpose::on_port(|port| (port.link_layer, port.lid, port.flags) = (1, 7, 0));
    let _gids = interpose::on_gids(|table| {
        table.retain(|entry| entry.gid_index == 0);
        table[0].gid_type = IBV_GID_TYPE_IB;
    });
    let rig = Rig::new();
    let qp = rig.init::<Rc>(config());
    let peer = rig.init::<Rc>(config()).endpoint();
    assert_eq!((peer.lid(), peer.gid_type()), (7, GidType::InfiniBand));
    assert_refused(rig.init(config()), peer.with_lid(0), &["`lid`"]);

    let alternate = Attrs::new().alternate_path(AlternatePath::new(1, peer.with_lid(11)));
    let failed = rig.init::<Rc>(config()).into_rtr_with(&peer, alternate).unwrap_err();
    assert_mentions(&failed, &["alt_ah_attr=LID 11"]);

    // A RoCE driver refuses a path without a GRH, so the message shows what it was given.
    assert_mentions(&qp.into_rtr(&peer.with_lid(9)).unwrap_err(), &["ah_attr=LID 9"]);
}

#[test]
fn unequal_mtus_work_at_the_smaller() {
    needs!(Rc);
    let mut rig = Rig::new();
    let narrow = interpose::on_port(|port| port.active_mtu = IBV_MTU_512);
    let b = rig.init::<Rc>(config());
    drop(narrow);
    let a = rig.init::<Rc>(config());
    assert_eq!(
        (a.endpoint().mtu().bytes() as usize, b.endpoint().mtu()),
        (facts().mtu(), Mtu::B512)
    );
    let (mut a, b) = connect(a, b);
    assert_eq!((a.info().mtu, b.info().mtu), (Mtu::B512, Mtu::B512));

    let target = rig.exposed(8192);
    a.post_write(1, rig.buffer(&pattern(8192)), target.remote()).unwrap();
    rig.succeed::<1>();
    assert_eq!(target.to_vec(), pattern(8192));
}

#[test]
fn a_read_depth_beyond_the_peers_device_works_at_the_smaller() {
    needs!(Rc);
    let small =
        interpose::on_device(|device| (device.max_qp_rd_atom, device.max_qp_init_rd_atom) = (2, 2));
    let server = Rig::new();
    let () = drop(small);
    let mut client = Rig::new();
    let deepest = facts().device.max_qp_init_rd_atom.min(64) as u8;
    let (mut a, b) =
        connect(client.init::<Rc>(config().initiator_depth(deepest)), server.init(config()));
    assert_eq!((a.info().initiator_depth, b.info().responder_depth), (2, 2));

    let source = server.exposed(64);
    for tag in 0..16 {
        a.post_read(tag, client.pd.alloc(64).unwrap(), source.remote()).unwrap();
    }
    client.succeed::<16>();
}

#[test]
fn roce_v2_is_chosen_over_v1_and_a_v1_peer_is_refused() {
    needs!(Rc, DualStack);
    let default = Device::open_default().unwrap().source_gid().unwrap().index;
    let _table = interpose::on_gids(move |table| {
        let v2 = *table.iter().find(|entry| entry.gid_index == default).unwrap();
        table[0] = ibv_gid_entry { gid_type: IBV_GID_TYPE_ROCE_V1, gid_index: 0, ..v2 };
    });
    let mut rig = Rig::new();
    assert_eq!(rig.device.gids(rig.device.port()).unwrap()[0].gid_type, GidType::RoceV1);
    let (mut a, mut b) = rig.pair();
    assert_eq!(a.endpoint().gid_type(), GidType::RoceV2);
    rig.assert_delivers(&mut a, &mut b);

    let v1_only = b.endpoint().with_gid(b.endpoint().gid(), GidType::RoceV1);
    assert_refused(rig.init(config()), v1_only, &["`gid_type`", "RoCE v1", "RoCE v2"]);
}

#[test]
fn a_chosen_ipv6_source_is_refused_for_an_ipv4_peer() {
    needs!(Rc, DualStack);
    let ipv6 = link_local(&Device::open_default().unwrap());
    let chose = |ip: IpAddr| Rig::on(open(Selector::default().address(ip)).unwrap(), 64);
    let peer = chose(local_ip()).init::<Rc>(config()).endpoint();
    let words = ["`gid`", "IPv4", "IPv6", &ipv6.gid.to_string(), &local_ip().to_string()];
    assert_refused(chose(ipv6.gid.to_ip()).init(config()), peer, &words);
}

#[test]
fn peers_that_cannot_work_are_refused_by_field() {
    needs!(Rc);
    let rig = Rig::new();
    let good = rig.init::<Rc>(config()).endpoint();
    let refused = |peer, words: &[&str]| assert_refused(rig.init(config()), peer, words);
    refused(
        good.with_pkey(PKey::new(0x8001).unwrap()),
        &["`pkey`", "0x8001", &good.pkey().to_string()],
    );
    if has(Need::Uc) {
        refused(rig.init::<Uc>(config()).endpoint(), &["`transport`", "UC", "RC"]);
    }
    if facts().is_roce() {
        refused(good.with_gid(Gid::default(), GidType::RoceV2), &["`gid`", "empty"]);
        refused(good.with_gid(good.gid(), GidType::InfiniBand), &["`gid_type`"]);
    } else {
        refused(good.with_lid(0), &["`lid`"]);
        refused(good.with_gid(good.gid(), GidType::RoceV2), &["`gid_type`"]);
    }
}

#[test]
fn an_unreachable_peer_is_named_and_rtr_can_be_tried_again() {
    needs!(Rc, DualStack);
    let mut rig = Rig::new();
    let source = rig.device.source_gid().unwrap();
    let mtu = format!("path_mtu={}", facts().mtu());
    for errno in [libc::ETIMEDOUT, libc::ENETUNREACH, libc::ENODEV] {
        let a = rig.init::<Rc>(config());
        let b = rig.init::<Rc>(config());
        let fault = interpose::fail("ibv_modify_qp", errno);
        let failed = a
            .into_rtr(&b.endpoint().with_gid("192.0.2.77".parse().unwrap(), GidType::RoceV2))
            .unwrap_err();
        drop(fault);
        assert_eq!((failed.kind(), failed.error().os_error()), (ErrorKind::NoRoute, Some(errno)));
        let interface = source.interface.as_deref().unwrap();
        assert_mentions(
            &failed,
            &[&source.gid.to_string(), "192.0.2.77", interface, "INIT→RTR", &mtu],
        );

        let AnyQp::Init(a) = failed.into_qp() else { panic!("it is still in INIT") };
        let (mut a, mut b) = connect(a, b);
        rig.assert_delivers(&mut a, &mut b);
    }
}

#[test]
fn a_pkey_is_chosen_by_value() {
    needs!(Rc);
    let _port = interpose::on_port(|port| port.pkey_tbl_len = 4);
    let _table = interpose::on_pkey(|index| [0xffff, 0, 0x8005, 0x0006][index as usize]);
    let _driver = interpose::on_modify(|attr, mask, real| {
        assert_eq!(attr.pkey_index, 3);
        attr.pkey_index = 0;
        real(attr, mask)
    });
    let rig = Rig::new();
    let with = |key| {
        rig.pd
            .create_qp::<Rc>(&rig.cq, config())
            .unwrap()
            .into_init_with(Attrs::new().pkey(PKey::new(key).unwrap()))
    };
    assert_mentions(&with(0x8009).unwrap_err(), &["no P_Key 0x8009", "0x8005 (index 2)"]);

    let limited = with(0x0006).unwrap();
    let itself = limited.endpoint();
    assert_eq!(itself.pkey().get(), 6);
    assert_refused(limited, itself, &["both are limited members"]);
}

#[test]
fn roce_has_no_alternate_path() {
    needs!(Rc, Roce);
    let qp = Rig::new().init::<Rc>(config());
    let itself = qp.endpoint();
    let failed = qp
        .into_rtr_with(&itself, Attrs::new().alternate_path(AlternatePath::new(1, itself)))
        .unwrap_err();
    assert_eq!((failed.cause(), failed.kind()), (Cause::LibraryRefused, ErrorKind::Unsupported));
}

#[test]
fn a_privileged_qkey_is_refused() {
    let error = QKey::new(0x8001_0000).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert_mentions(&error, &["privileged", "0x80010000"]);
}
