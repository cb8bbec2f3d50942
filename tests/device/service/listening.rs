//! What a stream's `Listener` does with its clients.

use std::cell::Cell;

use qpair::service::{Admission, Listener};

use super::*;

fn small() -> Config {
    Config::default().message_size(64).send_depth(1).recv_depth(1).timeout(10 * PATIENCE)
}

async fn assert_gets_in(listener: &mut Listener) -> (Stream, Stream) {
    let mut client = soon(Stream::connect(listener.local_addr())).await.unwrap();
    let mut server = soon(listener.accept()).await.unwrap().0;
    client.write_u8(7).await.unwrap();
    assert_eq!(soon(server.read_u8()).await.unwrap(), 7);
    (client, server)
}

#[tokio::test]
async fn dropping_it_resets_the_clients_that_were_not_accepted() {
    needs!(Rc, Cm);
    let listener = Listener::bind((local_ip(), 0)).await.unwrap();
    let mut writer = Stream::connect(listener.local_addr()).await.unwrap();
    let waiter = Stream::connect(listener.local_addr()).await.unwrap();
    writer.write_all(b"lost").await.unwrap();
    writer.shutdown().await.unwrap();
    drop(listener);
    read_until_reset(writer).await;
    read_until_reset(waiter).await;
}

#[tokio::test]
async fn silent_clients_shut_nobody_out() {
    needs!(Rc, Cm);
    let site = Site::new();
    let mut listener = Listener::bind_with((local_ip(), 0), &small()).await.unwrap();
    let mut silent = Vec::new();
    for _ in 0..66 {
        silent.push(
            soon(Connection::connect(&site.driver, listener.local_addr(), b"", &small()))
                .await
                .unwrap(),
        );
    }
    let _pair = assert_gets_in(&mut listener).await;
    assert_eq!(listener.snapshot().connecting, 66);

    // They give way when their memory is needed.
    let is_short = std::rc::Rc::new(Cell::new(true));
    let shortage = is_short.clone();
    let address = listener.local_addr();
    let client = std::thread::spawn(move || runtime().block_on(Stream::connect(address)).map(drop));
    let _hook = interpose::on_call(move |call| {
        (call == "ibv_create_qp" && shortage.get()).then_some(libc::ENOMEM)
    });
    soon(silent[0].closed()).await;
    is_short.set(false);
    until(|| client.is_finished()).await;
    client.join().unwrap().unwrap();
}

#[tokio::test]
async fn a_shortage_turns_one_client_away_and_accept_goes_on() {
    needs!(Rc, Cm);
    let mut listener = Listener::bind((local_ip(), 0)).await.unwrap();
    let address = listener.local_addr();
    {
        let _shortage = interpose::fail("ibv_create_qp", libc::ENOMEM);
        let client = std::thread::spawn(move || runtime().block_on(Stream::connect(address)));
        until(|| client.is_finished()).await;
        let refused = client.join().unwrap().unwrap_err();
        let told = String::from_utf8(refused.rejection_data().unwrap().to_vec()).unwrap();
        let whole = listener.snapshot().last_failure.unwrap().to_string();
        let rest = whole.strip_prefix(told.trim_end_matches(['\0', '.', ' '])).unwrap();
        assert!(rest.starts_with(['.', ' ']) || rest.is_empty(), "{told}");
    }
    assert_gets_in(&mut listener).await;
    assert_eq!(listener.snapshot().passed_over, 1);
}

#[tokio::test]
async fn settings_that_the_device_refuses_come_out_of_accept() {
    needs!(Rc, Cm);
    let absurd = Config::default().send_depth(u32::MAX);
    let mut listener = Listener::bind_with((local_ip(), 0), &absurd).await.unwrap();
    assert_mentions(&Stream::connect(listener.local_addr()).await.unwrap_err(), &["send_depth"]);
    assert_eq!(soon(listener.accept()).await.unwrap_err().kind(), ErrorKind::LimitExceeded);
}

/// A device that was removed fails every call on what had been made from it.
#[tokio::test]
async fn a_driver_whose_device_has_gone_is_replaced() {
    needs!(Rc, Cm);
    let mut listener = Listener::bind((local_ip(), 0)).await.unwrap();
    let _old = assert_gets_in(&mut listener).await;
    let address = listener.local_addr();
    let mut is_gone = true;
    let _hook = interpose::on_call(move |call| {
        is_gone &= call != "ibv_open_device";
        (is_gone && call == "ibv_create_qp").then_some(libc::EIO)
    });
    let client = std::thread::spawn(move || runtime().block_on(Stream::connect(address)).map(drop));
    until(|| client.is_finished()).await;
    client.join().unwrap().unwrap();
}

#[tokio::test]
async fn a_server_chooses_drivers_and_refuses_clients_before_it_spends_memory() {
    needs!(Rc, Cm);
    let sites = [Site::new(), Site::new()];
    let [first, second] = sites.clone().map(|site| Admission::AcceptOn(site.driver));
    let mut decisions = vec![second, first, Admission::Refuse("not today".into())];
    let decide = move |_: &qpair::cm::Incoming| decisions.pop().expect("it panics for the fourth");
    let mut listener = Listener::bind_admitting((local_ip(), 0), &small(), decide).await.unwrap();
    let address = listener.local_addr();

    let refused = Stream::connect(address).await.unwrap_err();
    assert!(refused.rejection_data().unwrap().starts_with(b"not today\0"));
    let _pairs = [assert_gets_in(&mut listener).await, assert_gets_in(&mut listener).await];
    assert_eq!(sites.map(|site| site.driver.snapshot().connections.len()), [1, 1]);
    assert_mentions(&Stream::connect(address).await.unwrap_err(), &["failed to decide"]);
    assert!(listener.snapshot().drivers.is_empty());
}

#[tokio::test]
async fn a_stream_is_accepted_from_a_listener_of_rdma_cm() {
    needs!(Rc, Cm);
    let site = Site::new();
    let mut listener = qpair::cm::Listener::bind((local_ip(), 0).into()).unwrap();
    let connector = qpair::service::Connector::rdma_cm(&small());
    let address = listener.local_addr();
    let mut pairs = Vec::new();
    // The connector's driver starts with room for one.
    for _ in 0..4 {
        let accept =
            async { Ok(Stream::accept(&site.driver, listener.next().await?, &small()).await?) };
        pairs.push(tokio::try_join!(connector.connect(address), accept).unwrap());
    }
    assert_eq!(connector.snapshot()[0].cqs, [6, 12, 24]);
    for (mut client, mut server) in pairs {
        client.write_u8(7).await.unwrap();
        assert_eq!(soon(server.read_u8()).await.unwrap(), 7);
    }
}

#[tokio::test]
async fn a_driver_that_does_not_run_holds_up_only_its_own_client() {
    needs!(Rc, Cm);
    let site = Site::new();
    let idle_runtime = runtime();
    let mut stuck = {
        let _inside = idle_runtime.enter();
        Driver::new(&site.pd).ok()
    };
    let admit =
        move |_: &qpair::cm::Incoming| stuck.take().map_or(Admission::Accept, Admission::AcceptOn);
    let config = Config::default().timeout(Duration::MAX);
    let mut listener = Listener::bind_admitting((local_ip(), 0), &config, admit).await.unwrap();
    let _first = tokio::spawn(Stream::connect(listener.local_addr()));
    until(|| listener.snapshot().connecting == 1).await;
    let second = soon(Stream::connect(listener.local_addr())).await.unwrap();
    assert_eq!(Some(soon(listener.accept()).await.unwrap().1), second.local_addr());
    idle_runtime.shutdown_background();
}
