//! Deleting the device under a live connection.

use qpair::*;

use crate::*;
use support::*;

#[test]
fn a_deleted_device_gives_errors_and_every_buffer() {
    if is_child() {
        return use_the_device_while_it_is_deleted();
    }
    let _turn = own_the_machine();
    let _undo = Undo("rdma link add rxe0 type rxe netdev rxelink");
    run_child(|_| ());
    eventually(|| !std::path::Path::new("/sys/class/infiniband/rxe0").exists());
    let error = Device::open_default().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoDevice);
    assert_mentions(&error, &["there is no RDMA device", "rdma link add"]);
}

fn use_the_device_while_it_is_deleted() {
    let mut rig = Rig::new();
    let pool = rig.pd.alloc_pool(8, 64).unwrap();
    let region = rig.exposed(64);
    let (mut a, mut b) = rig.pair();
    #[cfg(feature = "cm")]
    let mut listener = cm::Listener::<Rc>::bind((local_ip(), 0).into()).unwrap();
    (0..4).for_each(|tag| b.post_recv(tag, pool.take().unwrap()).unwrap());

    // rxe cannot take a device from its users, so the command waits until they let go.
    sh("rdma link delete rxe0 >/dev/null 2>&1 &");
    eventually(|| Device::open_default().is_err());
    #[cfg(feature = "cm")]
    for _ in 0..2 {
        assert_eq!(listener.wait(PATIENCE).unwrap_err().kind(), ErrorKind::DeviceGone);
    }

    // The connection may go on until then, as it does on rxe; if not, it must say so.
    if a.post_write(9, pool.take().unwrap(), region.remote()).is_ok() {
        assert!(rig.next().into_buffer().is_some());
    }
    drop((a, b));
    while rig.cq.poll().is_ok_and(|done| done.is_some()) {}
    assert_eq!(pool.available(), 8);
}
