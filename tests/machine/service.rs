//! A stream's listener, when the machine changes under it.

use qpair::service::{Config, Connector, Listener, Stream};
use qpair::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::limits::become_nobody;
use crate::*;
use support::*;

fn run(work: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(4 * PATIENCE, work).await }).unwrap();
}

async fn assert_gets_in(listener: &mut Listener) {
    let mut client = Stream::connect((local_ip(), listener.local_addr().port())).await.unwrap();
    client.write_u8(7).await.unwrap();
    assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 7);
}

#[test]
fn a_listener_on_all_devices_serves_one_that_has_gone_and_returned() {
    if !is_child() {
        let _turn = own_the_machine();
        let _undo = Undo(
            "ip link delete returned; ip address add 192.0.2.1/24 dev rxelink
             for try in $(seq 100); do rdma link add rxe0 type rxe netdev rxelink && break; sleep 0.1; done",
        );
        return run_child(|_| ());
    }
    run(async {
        let mut listener = Listener::bind("0.0.0.0:0").await.unwrap();
        assert_gets_in(&mut listener).await;
        // rxe cannot take a device from its users, so the command waits until this process ends,
        // and its name and its interface stay taken.
        sh("rdma link delete rxe0 >/dev/null 2>&1 &");
        while Device::open_default().is_ok() {
            tokio::time::sleep(BRIEFLY).await;
        }
        sh("ip address delete 192.0.2.1/24 dev rxelink; ip link add returned up type dummy
            ip address add 192.0.2.1/24 dev returned; rdma link add rxe1 type rxe netdev returned");
        eventually(|| {
            Device::open_default().is_ok_and(|device| device.gids(1).unwrap().len() == 2)
        });
        assert_gets_in(&mut listener).await;
    });
}

#[test]
fn a_listener_that_is_out_of_locked_memory_says_so_and_goes_on() {
    if !in_child(|_| ()) {
        return;
    }
    let limit = libc::rlimit { rlim_cur: 4 << 20, rlim_max: 4 << 20 };
    // SAFETY: the struct is valid, and only this process's limit changes.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
    become_nobody();
    run(async {
        let mut listener = Listener::bind((local_ip(), 0)).await.unwrap();
        let address = listener.local_addr();
        let connector = Connector::rdma_cm(&Config::default().message_size(64));
        let mut pairs = Vec::new();
        let refused = loop {
            match connector.connect(address).await {
                Ok(client) => pairs.push((client, listener.accept().await.unwrap())),
                Err(error) => break error,
            }
        };
        assert_mentions(&refused, &["out of locked memory (its `ulimit -l`). Try again later"]);
        assert_eq!(listener.snapshot().last_failure.unwrap().kind(), ErrorKind::MemoryLockLimit);

        pairs.clear();
        while !listener.snapshot().drivers[0].connections.is_empty() {
            tokio::time::sleep(BRIEFLY).await;
        }
        assert_gets_in(&mut listener).await;
    });
}
