//! The entries of a port's GID table, and the network interfaces that they belong to.
//!
//! The table is the whole host's. In a pod it also has the GIDs of the host and of other pods, with
//! interface indices that mean something only in their own network namespaces. So an entry counts as
//! ours only if our interface of that index has its address.

use std::fmt;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use super::ipv6;
use crate::error::{Error, Result};
use crate::sys::interfaces::{self, Interface};
use crate::sys::{self, Errno, ibv_gid_entry};
use crate::values::{Gid, GidType, Mtu};
use crate::wait::{Deadline, lock};

/// A filled entry of a port's GID table. Indices shift when addresses come and go.
#[doc(alias = "ibv_gid_entry")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The position in the table.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub gid_type: GidType,
    /// The network interface that the entry belongs to, on RoCE. It is `None` for an interface of
    /// another network namespace, such as the host's seen from a pod.
    pub interface: Option<String>,
    pub(crate) interface_index: u32,
    pub(crate) assignment: Assignment,
    /// The interface's MTU when it was last listed.
    pub(crate) listed_mtu: Option<u32>,
}

/// Whether the address of an entry is ours. The order is from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Assignment {
    /// Its interface has the address, or it is no IP address.
    Assigned,
    /// Its interface has the address, and is down. A VLAN keeps its GIDs then.
    Down,
    /// The kernel makes one GID from an interface's MAC, whether or not the interface has it. It
    /// also keeps the GID of an IPv6 address that has turned out to be another host's.
    Unassigned,
    /// It is in another network namespace.
    Foreign,
}

impl GidEntry {
    /// `None` for an empty entry, or one of a type that this release does not know. Without a list
    /// of `interfaces`, the entry's index is believed.
    fn from_c(entry: &ibv_gid_entry, interfaces: Option<&[Listed]>) -> Option<Self> {
        let gid_type = match entry.gid_type {
            sys::IBV_GID_TYPE_IB => GidType::InfiniBand,
            sys::IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
            _ => return None,
        };
        let gid = Gid::from(entry.gid.octets());
        let interface_index = entry.ndev_ifindex;
        let interfaces = interfaces.filter(|_| interface_index != 0);
        let listed = interfaces.into_iter().flatten().find(|it| it.link.index == interface_index);
        let (interface, assignment) = match interfaces {
            Some(_) => identify(gid, listed),
            None => (sys::os::interface_name(interface_index), Assignment::Assigned),
        };
        let index = entry.gid_index;
        (!gid.is_zero()).then_some(Self {
            index,
            gid,
            gid_type,
            interface,
            interface_index,
            assignment,
            listed_mtu: listed.and_then(|listed| listed.mtu),
        })
    }

    /// Whether it may be chosen for a user who did not name it. RoCE v1 needs no IP address.
    pub(crate) fn can_be_default(&self) -> bool {
        match self.assignment {
            Assignment::Assigned | Assignment::Down => true,
            Assignment::Unassigned => self.gid_type == GidType::RoceV1,
            Assignment::Foreign => false,
        }
    }

    /// Lower is better: our own addresses, RoCE v2 before v1, routable before link-local, IPv4
    /// before IPv6.
    pub(crate) fn rank(&self) -> (Assignment, [bool; 3]) {
        let flaws = match self.gid_type {
            GidType::InfiniBand => [false; 3],
            roce => [roce == GidType::RoceV1, self.gid.is_link_local(), !self.gid.is_ipv4()],
        };
        (self.assignment, flaws)
    }

    /// The largest path MTU whose packets fit the entry's interface. For a VLAN or a macvlan, that
    /// can be less than the port's.
    pub(crate) fn interface_mtu(&self) -> Option<Mtu> {
        /// What the kernel allows for the IP, UDP and RoCE headers.
        const HEADERS: u32 = 96;
        // Asking takes a file descriptor, and a server may just have accepted with its last one.
        let frame = interfaces::mtu_of(self.interface.as_deref()?).ok().or(self.listed_mtu)?;
        Mtu::at_most(frame.saturating_sub(HEADERS))
    }
}

/// One of our interfaces.
struct Listed {
    link: Interface,
    mtu: Option<u32>,
    /// Those of its addresses that another host has.
    duplicates: Vec<IpAddr>,
}

impl Listed {
    /// Those that have one of these `indices`.
    fn all(indices: &[u32]) -> Result<Vec<Self>, Errno> {
        let links = interfaces::list()?;
        let unconfirmed = ipv6::unconfirmed();
        let examine = |link: Interface| {
            let own = unconfirmed.iter().filter(|it| it.interface_index == link.index);
            let duplicates = own.filter(|it| it.is_duplicate).map(|it| it.address).collect();
            Self { mtu: interfaces::mtu_of(&link.name).ok(), duplicates, link }
        };
        Ok(links.into_iter().filter(|link| indices.contains(&link.index)).map(examine).collect())
    }
}

/// `listed` is our interface of the index that the entry of `gid` names.
fn identify(gid: Gid, listed: Option<&Listed>) -> (Option<String>, Assignment) {
    let Some(Listed { link, duplicates, .. }) = listed else {
        return (None, Assignment::Foreign);
    };
    let Interface { name, is_up, is_loopback, mac, addresses, .. } = link;
    let from_mac = [mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]];
    let assignment = if duplicates.contains(&gid.to_ip()) {
        Assignment::Unassigned
    } else if *is_loopback || addresses.contains(&gid.to_ip()) {
        // Loopback has the same index in every namespace, and answers for more than it lists.
        if *is_up { Assignment::Assigned } else { Assignment::Down }
    } else if gid.is_link_local() && gid.octets()[8..] == from_mac {
        Assignment::Unassigned
    } else {
        return (None, Assignment::Foreign);
    };
    (Some(name.clone()), assignment)
}

/// Turns a device's raw entries into [`GidEntry`]s.
///
/// Listing the interfaces is slow on a host with hundreds, and every step of a queue pair reads the
/// table. So the list is used again for a moment, provided that the table has not changed.
#[derive(Default)]
pub(crate) struct GidReader(Mutex<Option<InterfaceCache>>);

struct InterfaceCache {
    /// The GIDs and interface indices that the table had.
    table: Vec<([u8; 16], u32)>,
    interfaces: Vec<Listed>,
    fresh: Deadline,
}

impl GidReader {
    pub fn entries(&self, raw: &[ibv_gid_entry], port: u8) -> Result<Vec<GidEntry>> {
        const FRESH_FOR: Duration = Duration::from_millis(500);
        let table: Vec<_> = raw.iter().map(|at| (at.gid.octets(), at.ndev_ifindex)).collect();
        let mut listing = lock(&self.0);
        listing.take_if(|listing| listing.table != table);
        let is_roce = table.iter().any(|&(_, interface_index)| interface_index != 0);
        if is_roce && listing.as_ref().is_none_or(|listing| listing.fresh.passed()) {
            match Listed::all(&table.iter().map(|&(_, index)| index).collect::<Vec<_>>()) {
                Ok(interfaces) => {
                    *listing = Some(InterfaceCache {
                        table,
                        interfaces,
                        fresh: Deadline::after(FRESH_FOR),
                    })
                }
                Err(errno @ Errno(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
                    if listing.is_none() =>
                {
                    return Err(Error::os("list the network interfaces", errno));
                }
                // The older list will do, or a sandbox forbids netlink, which verbs do not need.
                Err(_) => {}
            }
        }
        let interfaces = listing.as_ref().map(|listing| &listing.interfaces[..]);
        let of_port = raw.iter().filter(|entry| entry.port_num == u32::from(port));
        let entries: Vec<_> = of_port.filter_map(|at| GidEntry::from_c(at, interfaces)).collect();
        // A link that comes up can bring its address back without a change to the table.
        listing.take_if(|_| !entries.iter().any(|entry| entry.assignment == Assignment::Assigned));
        Ok(entries)
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (index {}, {}", self.gid, self.index, self.gid_type)?;
        self.interface.iter().try_for_each(|interface| write!(f, ", on {interface}"))?;
        f.write_str(match self.assignment {
            Assignment::Assigned => ")",
            Assignment::Down => ", which is down)",
            Assignment::Unassigned => ", which does not have that address)",
            Assignment::Foreign => ", not an address of this network namespace)",
        })
    }
}

/// A table as part of a message.
pub(crate) fn list(table: &[GidEntry]) -> String {
    let join = |usable: bool| {
        let part = table.iter().filter(|entry| entry.can_be_default() == usable);
        part.map(GidEntry::to_string).collect::<Vec<_>>().join(", ")
    };
    let mut text = join(true);
    let others = join(false);
    if text.is_empty() {
        text = "none; give the interface an IP address and bring it up".into();
    }
    if !others.is_empty() {
        text += &format!(". Used only when chosen by index or address: {others}");
    }
    text
}

#[cfg(test)]
impl GidEntry {
    pub(crate) fn assigned(index: u32, gid: &str, gid_type: GidType, interface: u32) -> Self {
        Self {
            index,
            gid: gid.parse().unwrap(),
            gid_type,
            interface: (interface != 0).then(|| format!("test{interface}")),
            interface_index: interface,
            assignment: Assignment::Assigned,
            listed_mtu: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An ipvlan has its parent's MAC, and here its parent's index too.
    #[test]
    fn a_pod_on_an_ipvlan_takes_none_of_the_hosts_addresses() {
        let own = ["192.0.2.50", "2001:db8::50", "fe80::5254:0:100:1"];
        let link = Interface {
            index: 2,
            name: "net1".into(),
            is_up: true,
            is_loopback: false,
            mac: [0x52, 0x54, 0, 0, 0, 1],
            addresses: own.map(|address| address.parse().unwrap()).into(),
        };
        let pod = Listed { link, mtu: None, duplicates: Vec::new() };
        let is_default = |gid: &str| {
            let entry = GidEntry::assigned(0, gid, GidType::RoceV2, 2);
            GidEntry { assignment: identify(entry.gid, Some(&pod)).1, ..entry }.can_be_default()
        };
        assert_eq!(own.map(is_default), [true; 3]);
        assert_eq!(
            ["192.0.2.1", "2001:db8::1", "fe80::5054:ff:fe00:1"].map(is_default),
            [false; 3]
        );
    }
}
