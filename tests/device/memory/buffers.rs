//! A buffer's length, and building a message in it.

use std::io::{self, Write};

use crate::support::*;

#[test]
fn appending_stops_at_the_capacity() {
    let pool = Rig::new().pd.alloc_pool(1, 8).unwrap();
    let mut buffer = pool.take().unwrap();
    assert_eq!((pool.buffer_size(), buffer.capacity()), (8, 8));
    assert_mentions(&write!(buffer, "x").unwrap_err(), &["full length", "`clear`"]);
    buffer.clear();
    buffer.extend_from_slice(b"ab").unwrap();
    write!(buffer, "{:03}", 7).unwrap();
    assert_mentions(&buffer.extend_from_slice(b"four").unwrap_err(), &["4 bytes", "holds 5"]);
    assert_eq!(buffer.write_all(b"four").unwrap_err().kind(), io::ErrorKind::WriteZero);
    assert_eq!(&buffer[..], b"ab007");
    assert_eq!([buffer.write(b"four").unwrap(), buffer.write(b"r").unwrap()], [3, 0]);
    assert_eq!(&buffer[..], b"ab007fou");
}

#[test]
fn a_received_buffer_sized_for_a_read_fetches_all_of_it() {
    needs!(Rc);
    let mut rig = Rig::new();
    let ((mut a, mut b), far) = (rig.pair(), rig.exposed(65));
    far.write(0, &pattern(65)).unwrap();
    a.post_recv(1, rig.pd.alloc(64).unwrap()).unwrap();
    b.post_send(2, b"go").unwrap();
    let [received, _] = rig.succeed();

    let refused = received.into_buffer().unwrap().sized_for(far.remote()).unwrap_err();
    assert_mentions(&refused, &["65 bytes", "capacity of 64"]);
    let buffer = refused.into_inner();
    let value = far.remote().slice(..50).unwrap();
    assert_eq!(&buffer[..], b"go");
    a.post_read(3, buffer.sized_for(value).unwrap(), value).unwrap();
    assert_eq!(bytes(&rig.next()), &pattern(65)[..50]);
}
