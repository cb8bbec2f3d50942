//! Devices, their ports and their events.

pub(crate) mod absent;
mod address_handle;
mod backend;
mod event;
mod events;
mod filter;
pub(crate) mod gid;
mod info;
pub(crate) mod ipv6;
mod location;
mod objects;
mod pd;
mod qp_numbers;
mod quirks;
pub(crate) mod route;
pub(crate) mod select;
pub(crate) mod socket;
pub(crate) mod unlisted;

use std::fmt;
use std::sync::Arc;

pub use address_handle::AddressHandle;
pub(crate) use address_handle::MULTICAST_QP;
pub use event::Event;
pub use events::Events;
pub(crate) use events::Hub;
pub use gid::GidEntry;
pub use info::{DeviceInfo, LinkLayer, PortInfo, PortState};
pub(crate) use objects::Object;
pub use pd::Pd;
pub(crate) use qp_numbers::{NumberHold, QpNumbers};
pub(crate) use quirks::{Hiding, OrphanedCompletion, QueryHabits, Quirks};
pub(crate) use select::GidChoice;
pub use select::Selector;

use crate::backend::{BackendChoice, Provider};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::values::PKey;

/// An open RDMA device, with the port and source address that its queue pairs use by default.
///
/// Clones share the open device, which closes when the last thing made from it is dropped.
///
/// A device, and all that is made from it, belongs to the process that opened it. A forked child
/// may drop its copies, which leaves the parent's alone. Using them gives
/// [`Forked`](ErrorKind::Forked), so the child must open the device again. `docs/fork.md` has more.
///
/// ```
/// let device = qpair::Device::open_default()?;
/// let port = device.port_info(device.port())?;
/// println!("{} port {}: {}, MTU {}", device.name(), port.number, port.link_layer, port.mtu);
/// # Ok::<(), qpair::Error>(())
/// ```
#[doc(alias = "ibv_context")]
#[derive(Clone)]
pub struct Device {
    opened: Arc<Opened>,
    port: u8,
    gid: GidChoice,
    backend: BackendChoice,
}

struct Opened {
    context: Arc<sys::Context>,
    name: String,
    info: DeviceInfo,
    quirks: Quirks,
    hub: Hub,
    gid_reader: gid::GidReader,
    qp_numbers: Arc<QpNumbers>,
    provider: Provider,
}

impl Device {
    /// Opens a device that has an active port and a usable GID; see [`Selector`] for the choice.
    ///
    /// # Errors
    /// As [`open_with`](Self::open_with).
    pub fn open_default() -> Result<Self> {
        Self::open_with(&Selector::default())
    }

    /// Opens the device with this name, or the best one of a [list](Selector::device), and chooses
    /// its port and GID.
    ///
    /// # Errors
    /// As [`open_with`](Self::open_with).
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(&Selector::default().device(name))
    }

    /// The names of the machine's devices. If there are none, the error of
    /// [`open_default`](Self::open_default) says why.
    #[doc(alias = "ibv_get_device_list")]
    pub fn names() -> Result<Vec<String>> {
        Ok(absent::device_list()?.entries().into_iter().map(|entry| entry.name).collect())
    }

    /// The fallible half of making a `Device`, apart so that a failure leaves the context alone.
    pub(crate) fn examine(context: &sys::Context, name: &str) -> Result<DeviceInfo> {
        let info = sys::fd::set_nonblocking(context.async_fd())
            .and_then(|()| context.query_device())
            .map(|attr| DeviceInfo::from_c(&attr, context.completion_vectors()))
            .map_err(|errno| Error::os(format_args!("query {name}"), errno))?;
        if Quirks::of_vendor(info.vendor_id).may_run_without_locks
            && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|on| on == "1")
        {
            let message = "MLX5_SINGLE_THREADED=1 turns off locks that handles need to cross threads safely. Unset it";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(info)
    }

    pub(crate) fn new(context: sys::Context, name: String, mut info: DeviceInfo) -> Self {
        let quirks = Quirks::of_vendor(info.vendor_id);
        info.windows &= !quirks.lacks_advertised_windows;
        let context = Arc::new(context);
        let hub = Hub::new(context.clone());
        let opened = Arc::new(Opened {
            provider: Provider::new(context.clone(), quirks.provider_habits()),
            qp_numbers: Arc::new(QpNumbers::in_table(info.max_qp)),
            context,
            name,
            info,
            quirks,
            hub,
            gid_reader: Default::default(),
        });
        let backend = BackendChoice::from_environment();
        Self { opened, port: 1, gid: GidChoice::default(), backend }
    }

    /// The device's name, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.opened.name
    }

    /// Its identity and limits, as read when it was opened.
    #[doc(alias = "ibv_query_device")]
    pub fn info(&self) -> &DeviceInfo {
        &self.opened.info
    }

    /// The port that queue pairs use unless [`Attrs::port`](crate::Attrs::port) names another.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// The GID that a queue pair would send from now. It is looked up at each call.
    pub fn source_gid(&self) -> Result<GidEntry> {
        let place = format!("{} port {}", self.name(), self.port);
        self.gid.best(&self.gids(self.port)?, place)
    }

    /// Asks for a port's present state.
    #[doc(alias = "ibv_query_port")]
    pub fn port_info(&self, port: u8) -> Result<PortInfo> {
        self.check_port(port)?;
        let attr =
            self.context().query_port(port).map_err(|e| self.query_failed("state", port, e))?;
        Ok(PortInfo::from_c(port, &attr))
    }

    /// The filled entries of a port's GID table.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.check_port(port)?;
        let all =
            self.context().query_gid_table().map_err(|e| self.query_failed("GIDs", port, e))?;
        self.opened.gid_reader.entries(&all, port)
    }

    /// The filled entries of a port's P_Key table, each with its index.
    #[doc(alias = "ibv_query_pkey")]
    pub fn pkeys(&self, port: u8) -> Result<Vec<(u16, PKey)>> {
        (0..self.port_info(port)?.pkey_table_len)
            .filter_map(|index| self.pkey(port, index).map(|key| Some((index, key?))).transpose())
            .collect()
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Result<Option<PKey>> {
        let value = self.context().query_pkey(port, index);
        Ok(PKey::new(value.map_err(|e| self.query_failed("P_Keys", port, e))?).ok())
    }

    /// The C handle, for calls that this library does not offer. The library still owns it, so do
    /// not close it or read its events.
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.context().as_ptr()
    }

    pub(crate) fn context(&self) -> &Arc<sys::Context> {
        &self.opened.context
    }

    pub(crate) fn quirks(&self) -> &Quirks {
        &self.opened.quirks
    }

    pub(crate) fn hiding(&self) -> Hiding {
        let is_old_provider =
            || sys::Efa::of(self.context()).is_none_or(|efa| efa.skips_unused_cqs);
        self.quirks().hiding(self.info().part_id, is_old_provider)
    }

    /// The set of QP numbers for a new CQ.
    pub(crate) fn qp_numbers_for_cq(&self) -> Arc<QpNumbers> {
        match self.quirks().orphaned_completion {
            OrphanedCompletion::FailsThePoll => self.opened.qp_numbers.clone(),
            _ => Arc::default(),
        }
    }

    pub(crate) fn hub(&self) -> &Hub {
        &self.opened.hub
    }

    /// The user's choice of source holds for the port that it was made for.
    pub(crate) fn gid_choice(&self, port: u8) -> GidChoice {
        if port == self.port { self.gid.clone() } else { GidChoice::default() }
    }

    /// Refuses a forked child the use of its parent's device.
    pub(crate) fn require_usable(&self) -> Result<()> {
        let refused = |errno| Error::os(format_args!("use {}", self.name()), errno);
        self.context().usable().map(drop).map_err(refused)
    }

    /// Refuses `what`, which was made on `other`, unless that is this same open and usable device.
    pub(crate) fn require_same(&self, other: &Self, what: &str) -> Result<()> {
        other.require_usable()?;
        self.require_usable()?;
        if Arc::ptr_eq(&self.opened, &other.opened) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} was made on another `Device` ({}) than this one ({}). Open the device \
             once, and clone it",
            other.name(),
            self.name()
        )))
    }

    fn check_port(&self, port: u8) -> Result<()> {
        let name = self.name();
        let ports = self.info().ports;
        if (1..=ports).contains(&port) {
            return Ok(());
        }
        Err(Error::invalid(format!("{name} has no port {port}: its ports are 1 to {ports}")))
    }

    fn query_failed(&self, what: &str, port: u8, errno: sys::Errno) -> Error {
        Error::os(format_args!("query the {what} of {} port {port}", self.name()), errno)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} port {})", self.name(), self.port)
    }
}
