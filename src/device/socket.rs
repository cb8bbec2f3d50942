//! Finding the device that a connection should perhaps have used, going by its TCP socket.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Device, GidEntry, Selector};
use crate::error::SocketElsewhere;
use crate::values::Gid;
use crate::wait::lock;

/// Connections fail in thousands at once, and one search is enough for those.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);

/// `source` is what the connection sends from.
pub(crate) fn socket_elsewhere(socket: SocketAddr, source: &GidEntry) -> Option<SocketElsewhere> {
    let address = Gid::from(socket.ip());
    (address != source.gid)
        .then(|| SocketElsewhere { address: address.octets().into(), find_device })
}

fn find_device(address: Ipv6Addr) -> Option<String> {
    static LAST: Mutex<Option<(Ipv6Addr, Instant, Option<String>)>> = Mutex::new(None);
    let mut last = lock(&LAST);
    last.take_if(|(asked, when, _)| *asked != address || when.elapsed() > REMEMBERED_FOR);
    let search = || {
        let device = Device::open_with(&Selector::default().address(address.to_canonical())).ok();
        (address, Instant::now(), device.map(|it| format!("{} port {}", it.name(), it.port())))
    };
    last.get_or_insert_with(search).2.clone()
}
