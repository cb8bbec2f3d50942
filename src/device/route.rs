//! A queue pair's own address, and the way from it to a peer.

use std::fmt::Display;

use crate::device::{Device, GidChoice, GidEntry, LinkLayer, PortInfo, gid};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Errno, ibv_ah_attr, ibv_gid};
use crate::values::{Endpoint, Gid, GidType, Mtu, PKey};

const HOP_LIMIT: u8 = 64;

/// A port's state and GID table at one moment. GID indices shift, so it is never kept.
pub(crate) struct PortView {
    /// Names the device and the port.
    place: String,
    pub port: PortInfo,
    table: Vec<GidEntry>,
    choice: GidChoice,
}

/// A path in C's form, and the source that its index stands for.
#[derive(Clone)]
pub(crate) struct ResolvedPath {
    pub path: ibv_ah_attr,
    pub source: GidEntry,
}

pub(crate) fn incompatible(field: &str, why: impl Display) -> Error {
    Error::new(ErrorKind::IncompatiblePeer, format!("the peer's `{field}` cannot work: {why}"))
}

/// Refuses what is wrong with a peer whatever the way to it.
pub(crate) fn check_peer(ours: &Endpoint, peer: &Endpoint) -> Result<()> {
    if peer.transport != ours.transport {
        let why = format!("it is {}, and this queue pair is {}", peer.transport, ours.transport);
        return Err(incompatible("transport", why));
    }
    ours.pkey.conflict(peer.pkey).map_or(Ok(()), |conflict| {
        let theirs = peer.pkey;
        let ours = ours.pkey;
        let why =
            format!("its P_Key is {theirs} and ours {ours}; {conflict}. Choose with `Attrs::pkey`");
        Err(incompatible("pkey", why))
    })
}

impl PortView {
    pub fn new(device: &Device, port: u8, choice: GidChoice) -> Result<Self> {
        let place = format!("{} port {port}", device.name());
        Ok(Self { place, port: device.active_port(port)?, table: device.gids(port)?, choice })
    }

    fn is_ethernet(&self) -> bool {
        self.port.link_layer == LinkLayer::Ethernet
    }

    /// Writes the port's addresses into `endpoint`, and gives the entry of the first one.
    pub fn address(&self, endpoint: &mut Endpoint) -> Result<GidEntry> {
        let best = self.choice.best(&self.table, &self.place)?;
        let other_family = |entry: &&GidEntry| {
            entry.gid_type == best.gid_type && entry.gid.is_ipv4() != best.gid.is_ipv4()
        };
        let other = self.choice.candidates(&self.table).into_iter().find(other_family);
        endpoint.other_gid = other.filter(|_| self.is_ethernet()).map(|entry| entry.gid);
        endpoint.gid = best.gid;
        endpoint.gid_type = best.gid_type;
        endpoint.lid = self.port.lid;
        Ok(best)
    }

    /// The largest MTU that both the port and the interface of `source` can carry.
    pub fn mtu_from(&self, source: &GidEntry) -> Mtu {
        source.interface_mtu().map_or(self.port.mtu, |mtu| mtu.min(self.port.mtu))
    }

    /// The way from the addresses in `ours` to those in `peer`. The peer finds the same pair.
    pub fn route(&self, ours: &Endpoint, peer: &Endpoint) -> Result<ResolvedPath> {
        // EFA has no subnet manager, and gives that number to users.
        if peer.qp_num == 0 && self.port.link_layer != LinkLayer::Unspecified {
            return Err(incompatible("qp_num", "0 is the subnet manager's"));
        }
        let (from, to) =
            if self.is_ethernet() { self.pair(ours, peer)? } else { (ours.gid, peer.gid) };
        if !self.is_ethernet() && peer.gid_type != GidType::InfiniBand {
            return Err(self.wrong_protocol(ours, peer));
        }
        let source = self.find(from, ours.gid_type).ok_or_else(|| {
            let message = format!(
                "our address {from} has left {} since the endpoint was made. Exchange endpoints \
                 again. Usable entries: {}",
                self.place,
                gid::list(&self.table)
            );
            Error::new(ErrorKind::NoGid, message)
        })?;
        self.toward(source, to, peer.lid)
    }

    /// An entry by its value, since its index may have changed.
    pub fn find(&self, gid: Gid, gid_type: GidType) -> Option<GidEntry> {
        let by_value = GidChoice { index: None, address: Some(gid), ..self.choice.clone() };
        by_value.candidates(&self.table).into_iter().find(|e| e.gid_type == gid_type).cloned()
    }

    /// The best source for a datagram to `to`, of the protocol `gid_type`.
    pub fn source_for(&self, to: Gid, gid_type: GidType) -> Result<GidEntry> {
        let fits = |entry: &&GidEntry| {
            !self.is_ethernet()
                || (entry.gid_type == gid_type && entry.gid.is_ipv4() == to.is_ipv4())
        };
        self.choice.candidates(&self.table).into_iter().find(fits).cloned().ok_or_else(|| {
            let place = &self.place;
            let family = to.family();
            let usable = gid::list(&self.table);
            let message = format!(
                "{place} has no {gid_type} {family} GID{} to reach {to} from. Usable entries: {usable}",
                self.choice
            );
            Error::new(ErrorKind::NoGid, message)
        })
    }

    pub fn toward(&self, source: GidEntry, to: Gid, lid: u16) -> Result<ResolvedPath> {
        let other_subnet = !to.is_zero() && to.octets()[..8] != source.gid.octets()[..8];
        let global = self.port.needs_grh || other_subnet || to.octets()[0] == 0xff;
        if self.port.needs_grh && to.is_zero() {
            return Err(incompatible("gid", format!("it is empty, and {} needs one", self.place)));
        }
        if !self.port.needs_grh && lid == 0 {
            return Err(incompatible("lid", "it is 0. Is a subnet manager running on its side?"));
        }
        let mut path = ibv_ah_attr { dlid: lid, port_num: self.port.number, ..Default::default() };
        if global {
            path.is_global = 1;
            path.grh.dgid = ibv_gid { raw: to.octets() };
            path.grh.sgid_index = source.index as u8;
            path.grh.hop_limit = HOP_LIMIT;
        }
        Ok(ResolvedPath { path, source })
    }

    /// The first addresses if they are of one family, or else a common family, IPv4 first.
    fn pair(&self, ours: &Endpoint, peer: &Endpoint) -> Result<(Gid, Gid)> {
        if peer.gid.is_zero() {
            let why = format!("it is empty, and {} is RoCE, which needs one", self.place);
            return Err(incompatible("gid", why));
        }
        if peer.gid_type != ours.gid_type {
            return Err(self.wrong_protocol(ours, peer));
        }
        let of_family = |end: &Endpoint, ipv4: bool| {
            [Some(end.gid), end.other_gid].into_iter().flatten().find(|gid| gid.is_ipv4() == ipv4)
        };
        let both = |ipv4: bool| of_family(ours, ipv4).zip(of_family(peer, ipv4));
        let agreed = Some(ours.gid.is_ipv4()).filter(|&ipv4| ipv4 == peer.gid.is_ipv4());
        agreed.into_iter().chain([true, false]).find_map(both).ok_or_else(|| {
            let theirs = peer.gid;
            let source = ours.gid;
            let why = format!(
                "{theirs} is {} and our source {source} is {}. Choose a source of that family, or \
                 none. Usable entries: {}",
                theirs.family(),
                source.family(),
                gid::list(&self.table)
            );
            incompatible("gid", why)
        })
    }

    fn wrong_protocol(&self, ours: &Endpoint, peer: &Endpoint) -> Error {
        let why = format!(
            "it speaks {} at {}, and we speak {} at {}. Choose GIDs of one type on both sides. \
             Ours are: {}",
            peer.gid_type,
            peer.gid,
            ours.gid_type,
            ours.gid,
            gid::list(&self.table)
        );
        incompatible("gid_type", why)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PKeyChoice {
    Value(PKey),
    Index(u16),
}

/// The index and the value of a P_Key of `port`.
pub(crate) fn find_pkey(device: &Device, port: u8, choice: PKeyChoice) -> Result<(u16, PKey)> {
    let (found, wanted) = match choice {
        PKeyChoice::Index(index) => {
            let in_table = index == 0 || index < device.port_info(port)?.pkey_table_len;
            let key = if in_table { device.pkey(port, index)? } else { None };
            (key.map(|key| (index, key)), format!("at index {index}"))
        }
        PKeyChoice::Value(key) => {
            (device.pkeys(port)?.into_iter().find(|(_, known)| *known == key), key.to_string())
        }
    };
    if let Some(found) = found {
        return Ok(found);
    }
    let table: Vec<String> =
        device.pkeys(port)?.iter().map(|(index, key)| format!("{key} (index {index})")).collect();
    let name = device.name();
    let table = table.join(", ");
    Err(Error::invalid(format!("{name} port {port} has no P_Key {wanted}. It has: {table}")))
}

/// Setting a path makes the kernel look up the peer's MAC address, and that is what fails.
pub(crate) fn path_failure(
    source: &GidEntry,
    path: &ibv_ah_attr,
    errno: Errno,
) -> Option<(ErrorKind, String)> {
    let (kind, cause) = match errno.0 {
        libc::ETIMEDOUT => (
            ErrorKind::NoRoute,
            "nobody answered for that address. Check that the peer is up on that network (`ping -I`)",
        ),
        libc::ENETUNREACH | libc::EHOSTUNREACH => (
            ErrorKind::NoRoute,
            "no route leads there. Add one (`ip route get`), or choose a source on the peer's network",
        ),
        libc::ENODEV => (
            ErrorKind::NoRoute,
            "the route there leaves by another interface, or this one is gone. Check `ip route get`",
        ),
        libc::ENODATA | libc::EADDRNOTAVAIL => {
            (ErrorKind::NoGid, "the source address has just been removed. Try again")
        }
        _ => return None,
    };
    let to = Gid::from(path.grh.dgid.octets());
    Some((kind, format!("From GID {source} to GID {to}: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::PortState;
    use crate::kinds::TransportKind;
    use crate::values::Psn;

    /// A port with these addresses, and the endpoint of a queue pair on it.
    fn host(link_layer: LinkLayer, lid: u16, gids: &[&str]) -> (PortView, Endpoint) {
        let is_roce = link_layer == LinkLayer::Ethernet;
        let gid_type = if is_roce { GidType::RoceV2 } else { GidType::InfiniBand };
        let entry = |(index, gid): (u32, &&str)| GidEntry::assigned(index, gid, gid_type, 0);
        let port = PortInfo {
            number: 1,
            state: PortState::Active,
            link_layer,
            mtu: Mtu::B1024,
            lid,
            max_message: 1 << 30,
            pkey_table_len: 1,
            needs_grh: link_layer != LinkLayer::InfiniBand,
        };
        let table = (0..).zip(gids).map(entry).collect();
        let view = PortView { place: "the port".into(), port, table, choice: GidChoice::default() };
        let mut endpoint = Endpoint::unaddressed(TransportKind::Ud, 5, Psn(0));
        view.address(&mut endpoint).unwrap();
        (view, endpoint)
    }

    fn ends(from: &(PortView, Endpoint), to: &(PortView, Endpoint)) -> Result<[String; 2]> {
        let ResolvedPath { path, source } = from.0.route(&from.1, &to.1)?;
        Ok([source.gid, path.grh.dgid.octets().into()].map(|gid| gid.to_string()))
    }

    #[test]
    fn both_ends_agree_on_the_family_that_they_have_in_common() {
        let both = host(LinkLayer::Ethernet, 0, &["2001:db8::1", "192.0.2.1"]);
        let only_ipv6 = host(LinkLayer::Ethernet, 0, &["2001:db8::2"]);
        let only_ipv4 = host(LinkLayer::Ethernet, 0, &["192.0.2.3"]);
        assert_eq!(ends(&both, &only_ipv6).unwrap(), ["2001:db8::1", "2001:db8::2"]);
        assert_eq!(ends(&only_ipv6, &both).unwrap(), ["2001:db8::2", "2001:db8::1"]);
        assert_eq!(ends(&both, &only_ipv4).unwrap(), ["192.0.2.1", "192.0.2.3"]);
        assert_eq!(ends(&only_ipv4, &only_ipv6).unwrap_err().kind(), ErrorKind::IncompatiblePeer);
    }

    #[test]
    fn infiniband_needs_a_lid_and_a_routing_header_only_between_subnets() {
        let (view, ours) = host(LinkLayer::InfiniBand, 1, &["fe80::1"]);
        let path_to = |lid, gid| view.route(&ours, &host(LinkLayer::InfiniBand, lid, &[gid]).1);
        assert_eq!(path_to(2, "fe80::2").unwrap().path.is_global, 0);
        assert_eq!(path_to(2, "fec0::2").unwrap().path.is_global, 1);
        assert!(path_to(0, "fe80::2").is_err());
    }

    #[test]
    fn only_a_port_without_a_link_layer_takes_queue_pair_0() {
        for link_layer in [LinkLayer::Unspecified, LinkLayer::Ethernet] {
            let (view, ours) = host(link_layer, 0, &["fe80::1"]);
            let path = view.route(&ours, &Endpoint { qp_num: 0, ..ours });
            assert_eq!(path.is_ok(), link_layer == LinkLayer::Unspecified);
        }
    }
}
