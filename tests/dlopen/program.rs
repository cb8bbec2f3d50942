//! A program on qpair with feature `dlopen`, which `scripts/try-dlopen` builds and runs.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use qpair::{Device, Error, ErrorKind, QpConfig, Rc, Result, Selector, Ud, cm};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("without-rdma-core") => {
            device_calls_fail();
            cm_calls_fail("libibverbs.so.1");
        }
        Some("without-symbols") => {
            assert_not_loaded(Device::open_default().err(), ["ibv_get_device_list", "or newer"]);
        }
        Some("without-librdmacm") => {
            send_on_one_device()?;
            cm_calls_fail("librdmacm.so.1");
        }
        Some("with-both") => {
            let_a_shortage_pass();
            send_on_one_device()?;
            send_through_rdma_cm()?;
        }
        other => panic!("{other:?} is no case"),
    }
    Ok(())
}

#[track_caller]
fn assert_not_loaded(error: Option<Error>, words: [&str; 2]) {
    let error = error.expect("the call succeeded");
    println!("{error}");
    assert_eq!(error.kind(), ErrorKind::NoLibrary);
    assert!(words.iter().all(|word| error.to_string().contains(word)));
}

fn device_calls_fail() {
    for error in [
        Device::names().err(),
        Device::open_default().err(),
        Device::open("mlx5_0").err(),
        Device::open_any_state("mlx5_0").err(),
        Device::open_with(&Selector::default().interface("lo")).err(),
    ] {
        assert_not_loaded(error, ["libibverbs.so.1", "No such file"]);
    }
}

fn cm_calls_fail(first_missing: &str) {
    let here = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    for error in [
        cm::Listener::<Rc>::bind(here).err(),
        cm::Route::<Ud>::resolve(here, PATIENCE).err(),
        cm::join([239, 1, 2, 3].into(), here.ip(), PATIENCE).err(),
    ] {
        assert_not_loaded(error, [first_missing, "No such file"]);
    }
}

/// The calls after this must work, though the first attempt to load the libraries failed.
fn let_a_shortage_pass() {
    let files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    let listener = cm::Listener::<Rc>::bind((Ipv4Addr::LOCALHOST, 0).into());
    let errors = [Device::open_default().unwrap_err(), listener.unwrap_err()];
    drop(files);
    for error in errors {
        assert!(error.to_string().contains("Too many open files"), "{error}");
    }
}

fn send_on_one_device() -> Result<()> {
    let device = Device::open_default()?;
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(256)?;
    let a = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    let mut b = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    b.post_recv(1, pd.alloc(64)?)?;
    let at_a = a.endpoint();
    let at_b = b.endpoint();
    let _b = b.into_rtr(&at_a)?;
    let mut a = a.into_rtr(&at_b)?.into_rts()?;
    a.post_send(2, pd.alloc_from(b"hello")?)?;
    expect_hello(&mut cq, 2)
}

fn send_through_rdma_cm() -> Result<()> {
    let ip = Device::open_default()?.source_gid()?.gid.to_ip();
    let mut listener = cm::Listener::<Rc>::bind((ip, 0).into())?;
    let address = listener.local_addr();
    let client = std::thread::spawn(move || -> Result<_> {
        let route = cm::Route::<Rc>::resolve(address, PATIENCE)?.wait()?;
        let device = route.open_device()?;
        let pd = device.alloc_pd()?;
        let mut cq = device.create_cq(256)?;
        let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
        let (mut qp, connection) = route.connect(qp, b"", PATIENCE)?.wait()?;
        qp.post_send(2, pd.alloc_from(b"hello")?)?;
        cq.wait(PATIENCE)?.result()?;
        Ok((qp, connection))
    });
    let incoming = listener.wait(PATIENCE)?;
    let device = incoming.open_device()?;
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(256)?;
    let mut qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    qp.post_recv(1, pd.alloc(64)?)?;
    let _connected = incoming.accept(qp, b"", PATIENCE)?.wait()?;
    expect_hello(&mut cq, 1)?;
    client.join().unwrap().map(drop)
}

fn expect_hello(cq: &mut qpair::Cq, completions: usize) -> Result<()> {
    for _ in 0..completions {
        let done = cq.wait(PATIENCE)?;
        done.result()?;
        assert_eq!(done.buffer().unwrap()[..], *b"hello");
    }
    println!("hello arrived");
    Ok(())
}
