//! IPv6 addresses that an interface lists, and may not use.
//!
//! The kernel first asks the network whether another host has a new address. The address is listed,
//! and has a GID, while that lasts and even after it has failed.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

pub(crate) struct Unconfirmed {
    pub address: IpAddr,
    pub interface_index: u32,
    /// Another host has it. Otherwise the kernel is still asking, or the interface has no link.
    pub is_duplicate: bool,
}

/// Those of the calling thread's network namespace.
pub(crate) fn unconfirmed() -> Vec<Unconfirmed> {
    let table = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    table.lines().filter_map(parse).collect()
}

/// A line has the address, the interface's index, the prefix length, the scope and the flags.
fn parse(line: &str) -> Option<Unconfirmed> {
    const DAD_FAILED: u128 = 0x08;
    const TENTATIVE: u128 = 0x40;
    let mut fields = line.split_whitespace().map(|field| u128::from_str_radix(field, 16).ok());
    let address = fields.next()??;
    let index = fields.next()??;
    let flags = fields.nth(2)??;
    (flags & (TENTATIVE | DAD_FAILED) != 0).then(|| Unconfirmed {
        address: Ipv6Addr::from(address).into(),
        interface_index: index as u32,
        is_duplicate: flags & DAD_FAILED != 0,
    })
}
