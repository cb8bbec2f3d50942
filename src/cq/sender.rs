//! A datagram's sender, read from its completion and its routing header.

use std::net::IpAddr;

use crate::backend::Arrival;
use crate::memory::{GRH_LEN, RoutingHeader};
use crate::values::Gid;

/// Who sent a datagram. [`Qp::reply_handle`](crate::Qp::reply_handle) makes an address handle
/// for answering.
///
/// Making an address handle is slow, so keep them in a map with this as the key.
#[doc(alias("ibv_grh", "src_qp"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    qp_num: u32,
    lid: u16,
    pub(crate) service_level: u8,
    pub(crate) route: Option<GlobalRoute>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GlobalRoute {
    pub from: Gid,
    pub to: Gid,
    /// RoCE v2, and not v1 or InfiniBand.
    pub over_udp: bool,
    /// Without IP's two ECN bits, which switches change.
    pub traffic_class: u8,
}

impl Sender {
    pub(super) fn new(arrival: &Arrival, header: &RoutingHeader) -> Self {
        let route = arrival.has_routing_header().then(|| GlobalRoute::parse(&header.bytes()));
        // On RoCE v2 drivers leave these two undefined, which would spoil this as a map's key.
        let is_over_udp = route.is_some_and(|route| route.over_udp);
        let (lid, service_level) =
            if is_over_udp { (0, 0) } else { (arrival.source_lid, arrival.service_level()) };
        Self { qp_num: arrival.source_qp(), lid, service_level, route }
    }

    /// The number of the sending queue pair.
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    /// The sender's LID. It means something on InfiniBand only.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The sender's GID, unless the datagram stayed in an InfiniBand subnet and carried none.
    pub fn gid(&self) -> Option<Gid> {
        self.route.map(|route| route.from)
    }
}

impl GlobalRoute {
    /// The header is an IPv6 one, or an IPv4 one in the last 20 bytes with anything before it.
    fn parse(header: &[u8; GRH_LEN]) -> Self {
        const UDP: u8 = 17;
        const ECN: u8 = 0b11;
        let ipv4 = &header[20..];
        if ipv4[0] == 0x45 && (header[0] >> 4 != 6 || has_ipv4_checksum(ipv4)) {
            let gid =
                |at: usize| IpAddr::from([ipv4[at], ipv4[at + 1], ipv4[at + 2], ipv4[at + 3]]);
            let traffic_class = ipv4[1] & !ECN;
            return Self {
                from: gid(12).into(),
                to: gid(16).into(),
                over_udp: true,
                traffic_class,
            };
        }
        let gid = |at: usize| Gid::from(std::array::from_fn(|index| header[at + index]));
        let over_udp = header[6] == UDP;
        let class = header[0] << 4 | header[1] >> 4;
        let traffic_class = if over_udp { class & !ECN } else { class };
        Self { from: gid(8), to: gid(24), over_udp, traffic_class }
    }
}

fn has_ipv4_checksum(header: &[u8]) -> bool {
    let words =
        header.chunks_exact(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]])));
    // A right ones' complement sum folds to all ones.
    words.sum::<u32>() % 0xffff == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leftovers_that_look_like_ipv6_do_not_hide_an_ipv4_header() {
        let mut header = [0x60; GRH_LEN];
        header[20..].copy_from_slice(&[
            0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0,
            199,
        ]);
        assert_eq!(GlobalRoute::parse(&header).from.to_string(), "192.168.0.1");
    }

    #[test]
    fn the_traffic_class_loses_its_ecn_bits_only_over_udp() {
        let class_of = |bytes: &[(usize, u8)]| {
            let mut header = [0; GRH_LEN];
            bytes.iter().for_each(|&(at, byte)| header[at] = byte);
            GlobalRoute::parse(&header).traffic_class
        };
        assert_eq!(class_of(&[(20, 0x45), (21, 0xa7)]), 0xa4);
        assert_eq!(class_of(&[(0, 0x6a), (1, 0x7f), (6, 17)]), 0xa4);
        assert_eq!(class_of(&[(0, 0x6a), (1, 0x7f), (6, 0x1b)]), 0xa7);
    }

    #[test]
    fn an_ipv6_address_that_looks_like_ipv4_stays_ipv6() {
        let from: Gid = "2001:db8::4500:1".parse().unwrap();
        let mut header = [0; GRH_LEN];
        (header[0], header[6]) = (0x60, 0x1b);
        header[8..24].copy_from_slice(&from.octets());
        let route = GlobalRoute::parse(&header);
        assert_eq!((route.from, route.over_udp), (from, false));
    }
}
