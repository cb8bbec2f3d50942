//! Choosing a device, a port and a source GID.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::filter::{DeviceFilter, Dialect};
use super::gid::{self, GidEntry};
use super::{Device, LinkLayer, PortInfo, PortState, absent, unlisted};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::values::Gid;
use crate::values::text::Quoted;

/// Which device, port and source address to use. What is not named is chosen.
///
/// The library chooses an active port. On Ethernet it also chooses the port's best GID among the
/// addresses that our own network interfaces have: RoCE v2 before v1, routable before link-local,
/// and IPv4 before IPv6. Among equals, the first device wins. In a pod, the GIDs of the host and of
/// other pods are used only if you name one by its index or its address.
///
/// ```
/// use qpair::{Device, Selector};
///
/// let name = Device::names()?.remove(0);
/// let device = Device::open_with(&Selector::default().device(name).port(1))?;
/// println!("sending from {}", device.source_gid()?);
/// # Ok::<(), qpair::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selector {
    devices: Option<(String, Dialect)>,
    port: Option<u8>,
    gid: GidChoice,
}

impl Selector {
    /// The device with this name, such as `mlx5_0`, or one of a list in the syntax of
    /// `NCCL_IB_HCA` or `UCX_NET_DEVICES`.
    ///
    /// | Text | Stands for |
    /// |---|---|
    /// | `mlx5_0:1`, `mlx5_0/1` | One port. |
    /// | `mlx5_0,mlx5_1:1` | Each of these that exists. Their order does not count. |
    /// | `mlx5` | Every device whose name starts so, unless one has exactly that name. |
    /// | `=mlx5_0,mlx5_1` | Only devices with exactly these names. |
    /// | `^mlx5_1`, `^=mlx5_1` | All but those that the rest of the text stands for. |
    /// | `mlx5_[0-3]` | `mlx5_0` to `mlx5_3`. |
    /// | `all` | Every device. |
    ///
    /// `mlx5_1` never stands for `mlx5_10` here, though it does to NCCL. To choose just as one of
    /// those programs would, use [`nccl_ib_hca`](Self::nccl_ib_hca) or
    /// [`ucx_net_devices`](Self::ucx_net_devices). Blanks and quotes around an entry are ignored.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.devices = Some((name.into(), Dialect::Either));
        self
    }

    /// Like [`device`](Self::device), by NCCL's rules: without a leading `=`, `mlx5_1` also stands
    /// for `mlx5_10`, and an empty list stands for every device.
    ///
    /// ```
    /// use qpair::{Device, Selector};
    ///
    /// let list = std::env::var("NCCL_IB_HCA").unwrap_or_default();
    /// for nic in Device::open_all(&Selector::default().nccl_ib_hca(list))? {
    ///     println!("{} port {}", nic.name(), nic.port());
    /// }
    /// # Ok::<(), qpair::Error>(())
    /// ```
    #[doc(alias = "NCCL_IB_HCA")]
    pub fn nccl_ib_hca(mut self, list: impl Into<String>) -> Self {
        self.devices = Some((list.into(), Dialect::Nccl));
        self
    }

    /// Like [`device`](Self::device), by UCX's rules: every entry is a whole name.
    #[doc(alias = "UCX_NET_DEVICES")]
    pub fn ucx_net_devices(mut self, list: impl Into<String>) -> Self {
        self.devices = Some((list.into(), Dialect::Ucx));
        self
    }

    /// This port. Ports count from 1.
    pub fn port(mut self, port: u8) -> Self {
        self.port = Some(port);
        self
    }

    /// The GID at this index. An address or an interface survives renumbering; an index does not.
    pub fn gid_index(mut self, index: u32) -> Self {
        self.gid.index = Some(index);
        self
    }

    /// A GID of this network interface, on RoCE.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.gid.interface = Some(name.into());
        self
    }

    /// The GID of this local IP address, on RoCE.
    pub fn address(mut self, address: IpAddr) -> Self {
        self.gid.address = Some(address.into());
        self
    }

    /// The GID of `local` if the port has it, and otherwise the best one.
    #[cfg(feature = "cm")]
    pub(crate) fn prefer(mut self, local: SocketAddr) -> Self {
        self.gid.preferred = Some(local);
        self
    }

    fn filter(&self, listed: &[String]) -> Result<DeviceFilter> {
        let parse = |(text, dialect): &(String, _)| DeviceFilter::parse(text, *dialect, listed);
        self.devices.as_ref().map_or(Ok(DeviceFilter::ALL), parse)
    }

    /// Why no port was found, given the `failures` of those that were tried.
    fn explain(&self, listed: &[String], filter: &DeviceFilter, failures: Vec<Error>) -> Error {
        let GidChoice { interface, address, .. } = &self.gid;
        let has_source = |name: &str| {
            address.is_some_and(|address| unlisted::has_address(name, address.to_ip()))
                || interface.as_ref().is_some_and(|it| unlisted::has_interface(name, it))
        };
        // If the source is on a device that is closed to us, the others' lack of it is no news.
        let closed = unlisted::explain(listed, |name| filter.may_take(name) && has_source(name));
        if let Some(error) = closed.or_else(|| failures.into_iter().reduce(Error::and)) {
            return error;
        }
        match (&self.devices, self.port) {
            (Some((text, _)), Some(port)) if listed.iter().any(|name| filter.may_take(name)) => {
                let text = Quoted(text);
                Error::invalid(format!(
                    "the device is given as {text}, and the port is set to {port}"
                ))
            }
            _ => absent::no_device(listed, filter),
        }
    }
}

/// The user's conditions on the source GID. They are applied to a fresh table at each use.
#[derive(Clone, Debug, Default)]
pub(crate) struct GidChoice {
    pub index: Option<u32>,
    pub interface: Option<String>,
    pub address: Option<Gid>,
    /// Not a condition: an address that is known to reach the peer, such as that of a TCP stream.
    pub preferred: Option<SocketAddr>,
}

impl GidChoice {
    /// The entries that meet the conditions, best first.
    pub fn candidates<'t>(&self, table: &'t [GidEntry]) -> Vec<&'t GidEntry> {
        let is_named = self.index.is_some() || self.address.is_some();
        let mut found: Vec<&GidEntry> = table
            .iter()
            // A path has 8 bits for its source's index.
            .filter(|entry| entry.index <= u8::MAX.into())
            .filter(|entry| self.index.is_none_or(|index| index == entry.index))
            .filter(|entry| self.address.is_none_or(|address| address == entry.gid))
            .filter(|entry| self.interface.is_none() || self.interface == entry.interface)
            .filter(|entry| is_named || entry.can_be_default())
            .collect();
        // The second address of an endpoint should be on the same network as the first.
        let home = found.iter().find(|e| self.prefers(e)).map(|entry| entry.interface_index);
        found.sort_by_key(|entry| {
            let is_away = home.is_some_and(|home| home != entry.interface_index);
            (!self.prefers(entry), is_away, entry.rank(), entry.index)
        });
        found
    }

    fn prefers(&self, entry: &GidEntry) -> bool {
        // A VLAN has the same link-local address as its parent, and only the scope tells them apart.
        let is_in_scope = |address: SocketAddr| match address {
            SocketAddr::V6(v6) => [0, entry.interface_index].contains(&v6.scope_id()),
            SocketAddr::V4(_) => true,
        };
        self.preferred.is_some_and(|local| entry.gid == local.ip().into() && is_in_scope(local))
    }

    /// `place` names the device and port.
    pub fn best(&self, table: &[GidEntry], place: impl fmt::Display) -> Result<GidEntry> {
        self.candidates(table).first().map(|&entry| entry.clone()).ok_or_else(|| {
            let message = format!("{place} has no GID{self}. Usable entries: {}", gid::list(table));
            Error::new(ErrorKind::NoGid, message)
        })
    }
}

impl fmt::Display for GidChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.index.iter().try_for_each(|index| write!(f, " at index {index}"))?;
        self.address.iter().try_for_each(|address| write!(f, " for address {address}"))?;
        self.interface.iter().try_for_each(|name| write!(f, " on interface {}", Quoted(name)))
    }
}

impl Device {
    /// Opens the device that `selector` describes.
    ///
    /// # Errors
    /// Each with its remedy: [`NoKernelSupport`](ErrorKind::NoKernelSupport),
    /// [`NoDevice`](ErrorKind::NoDevice), [`PermissionDenied`](ErrorKind::PermissionDenied),
    /// [`PortDown`](ErrorKind::PortDown), [`NoGid`](ErrorKind::NoGid), and
    /// [`Unsupported`](ErrorKind::Unsupported) for iWARP.
    #[doc(alias = "ibv_open_device")]
    pub fn open_with(selector: &Selector) -> Result<Self> {
        let mut best = None;
        Self::search(selector, |found| best = better(best.take(), found))?;
        Ok(best.expect("a search that succeeds has found a port").0)
    }

    /// Opens every usable port that `selector` describes, in the order of [`names`](Self::names),
    /// for a program that uses several NICs. A device with two such ports comes twice.
    ///
    /// Like NCCL, it passes over ports that are down and devices that are closed to this process.
    ///
    /// # Errors
    /// As [`open_with`](Self::open_with), so the list is never empty. It also fails if a limit of
    /// the host, such as that on open files, would have made the list shorter.
    pub fn open_all(selector: &Selector) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let failures = Self::search(selector, |(device, _)| all.push(device))?;
        let is_shortage = |error: &Error| {
            matches!(error.kind(), ErrorKind::OutOfResources | ErrorKind::MemoryLockLimit)
        };
        failures.into_iter().find(is_shortage).map_or(Ok(all), Err)
    }

    /// Gives each usable port to `take`, and returns why the others are not. Fails if none is.
    fn search(selector: &Selector, mut take: impl FnMut((Self, GidEntry))) -> Result<Vec<Error>> {
        let list = absent::device_list()?;
        let listed = names_of(&list);
        let filter = selector.filter(&listed)?;
        let mut has_found = false;
        let mut failures = Vec::new();
        for opened in Self::open_each(&list, &filter) {
            let Ok(device) = opened.map_err(|error| failures.push(error)) else { continue };
            let ports = match selector.port {
                Some(port) if filter.takes(device.name(), port) => vec![port],
                Some(_) => Vec::new(),
                None => filter.ports(device.name(), device.info().ports),
            };
            for port in ports {
                match device.on_port(port, &selector.gid) {
                    Ok(found) => {
                        has_found = true;
                        take(found);
                    }
                    Err(error) => failures.push(error),
                }
            }
        }
        if has_found { Ok(failures) } else { Err(selector.explain(&listed, &filter, failures)) }
    }

    /// Opens a device whatever the state of its ports, to look at it or to wait for its events. Of
    /// a [list](Selector::device), it opens the first that the machine has.
    ///
    /// Its default port is the one in `name`, as in `mlx5_0:2`. Without that, it is the one that
    /// [`open`](Self::open) would choose, or else port 1.
    pub fn open_any_state(name: &str) -> Result<Self> {
        let list = absent::device_list()?;
        let listed = names_of(&list);
        let filter = DeviceFilter::parse(name, Dialect::Either, &listed)?;
        for opened in Self::open_each(&list, &filter) {
            let device = opened?;
            let ports = filter.ports(device.name(), device.info().ports);
            if let Some(&port) = ports.first() {
                let unusable = || device.check_port(port).map(|()| Self { port, ..device.clone() });
                return device.best_of(ports).map_or_else(unusable, Ok);
            }
        }
        Err(absent::no_device(&listed, &filter))
    }

    pub(crate) fn with_best_port(self) -> Self {
        self.best_of(1..=self.info().ports).unwrap_or(self)
    }

    fn best_of(&self, ports: impl IntoIterator<Item = u8>) -> Option<Self> {
        let usable = |port| self.on_port(port, &GidChoice::default()).ok();
        Some(ports.into_iter().filter_map(usable).fold(None, better)?.0)
    }

    fn open_each(
        list: &sys::DeviceList,
        filter: &DeviceFilter,
    ) -> impl Iterator<Item = Result<Self>> {
        let taken =
            list.entries().into_iter().enumerate().filter(|(_, it)| filter.may_take(&it.name));
        taken.map(|(position, entry)| Self::open_entry(list, position, entry))
    }

    fn open_entry(
        list: &sys::DeviceList,
        position: usize,
        entry: sys::DeviceEntry,
    ) -> Result<Self> {
        refuse_iwarp(&entry)?;
        let context = list.open(position).map_err(|errno| absent::cannot_open(&entry, errno))?;
        let info = Self::examine(&context, &entry.name)?;
        Ok(Self::new(context, entry.name, info))
    }

    /// This device with `port` as its default, and the source that `gid` chooses there.
    fn on_port(&self, port: u8, gid: &GidChoice) -> Result<(Self, GidEntry)> {
        self.active_port(port)?;
        let device = Self { port, gid: gid.clone(), ..self.clone() };
        let source = device.source_gid()?;
        Ok((device, source))
    }

    pub(crate) fn active_port(&self, number: u8) -> Result<PortInfo> {
        let port = self.port_info(number)?;
        if port.max_message == 0 {
            let message = format!(
                "{} port {number} reports a largest message of 0 bytes, as Azure's mana driver \
                 does. qpair does not support that driver, which cannot confirm a queue pair's \
                 state. Choose another device",
                self.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let remedy = match (port.state, port.link_layer) {
            (PortState::Active, _) => return Ok(port),
            (PortState::Init | PortState::Armed, LinkLayer::InfiniBand) => {
                "The link is up but not configured: start a subnet manager (opensm) on the fabric"
            }
            (_, LinkLayer::InfiniBand) => "Check the cable and the switch (`ibstat`)",
            (_, LinkLayer::Unspecified) => "Check `rdma link` and `dmesg`",
            (_, LinkLayer::Ethernet) => {
                "Check the cable, and bring its interface up: `rdma link` names it, then \
                 `ip link set INTERFACE up`"
            }
        };
        let message = format!("{} port {number} is {}, not active", self.name(), port.state);
        Err(Error::new(ErrorKind::PortDown, message).and(remedy))
    }
}

pub(crate) fn refuse_iwarp(entry: &sys::DeviceEntry) -> Result<()> {
    if entry.transport != sys::IBV_TRANSPORT_IWARP {
        return Ok(());
    }
    let message = format!(
        "{} is an iWARP device, which qpair does not support: its queue pairs follow another \
         state machine. Switch the adapter to RoCE, or choose another device",
        entry.name
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn better(best: Option<(Device, GidEntry)>, new: (Device, GidEntry)) -> Option<(Device, GidEntry)> {
    best.into_iter().chain([new]).min_by_key(|(_, source)| source.rank())
}

fn names_of(list: &sys::DeviceList) -> Vec<String> {
    list.entries().into_iter().map(|entry| entry.name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::gid::Assignment;
    use crate::values::GidType::{RoceV1, RoceV2};

    fn order(selector: Selector, table: &[GidEntry]) -> Vec<u32> {
        selector.gid.candidates(table).iter().map(|entry| entry.index).collect()
    }

    #[test]
    fn the_choice_is_roce_v2_then_routable_then_ipv4_within_the_users_conditions() {
        let table = [
            GidEntry::assigned(0, "192.0.2.1", RoceV1, 1),
            GidEntry::assigned(1, "fe80::1", RoceV2, 1),
            GidEntry::assigned(2, "2001:db8::1", RoceV2, 1),
            GidEntry::assigned(3, "192.0.2.2", RoceV2, 7),
        ];
        assert_eq!(order(Selector::default(), &table), [3, 2, 1, 0]);
        assert_eq!(order(Selector::default().interface("test1"), &table), [2, 1, 0]);
        assert_eq!(order(Selector::default().interface("test1").gid_index(3), &table), [0; 0]);
    }

    #[test]
    fn an_address_that_is_not_ours_is_taken_only_by_name_or_for_roce_v1() {
        let with = |assignment, entry| GidEntry { assignment, ..entry };
        let table = [
            with(Assignment::Unassigned, GidEntry::assigned(0, "fe80::1", RoceV1, 1)),
            with(Assignment::Unassigned, GidEntry::assigned(1, "fe80::1", RoceV2, 1)),
            with(Assignment::Foreign, GidEntry::assigned(2, "192.0.2.1", RoceV2, 0)),
            GidEntry::assigned(3, "fe80::2", RoceV2, 1),
        ];
        assert_eq!(order(Selector::default(), &table), [3, 0]);
        assert_eq!(order(Selector::default().gid_index(1), &table), [1]);
        assert_eq!(order(Selector::default().address([192, 0, 2, 1].into()), &table), [2]);
    }

    #[test]
    fn a_preferred_address_comes_first_and_its_interface_next() {
        let table = [
            GidEntry::assigned(0, "fe80::1", RoceV2, 1),
            GidEntry::assigned(1, "192.0.2.1", RoceV2, 1),
            GidEntry::assigned(2, "fe80::1", RoceV2, 7),
            GidEntry::assigned(3, "198.51.100.1", RoceV2, 7),
        ];
        let preferring = |local: &str| {
            let mut selector = Selector::default();
            selector.gid.preferred = local.parse().ok();
            selector
        };
        assert_eq!(order(preferring("198.51.100.1:1"), &table), [3, 2, 1, 0]);
        assert_eq!(order(preferring("[::ffff:198.51.100.1]:1"), &table), [3, 2, 1, 0]);
        assert_eq!(order(preferring("[fe80::1%7]:1"), &table), [2, 3, 1, 0]);
        assert_eq!(order(preferring("127.0.0.1:1"), &table), [1, 3, 0, 2]);
        assert_eq!(order(preferring("198.51.100.1:1").interface("test1"), &table), [1, 0]);
    }
}
