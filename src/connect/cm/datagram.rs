//! rdma_cm for UD: finding a server's queue pair, and multicast groups.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::address;
use super::failure::{of_answer, of_interruption};
use super::identifier::{self, check_private_data};
use super::pending::{Exchange, Pending, broken};
use super::{Incoming, Route};
use crate::device::route::{PKeyChoice, find_pkey, incompatible};
use crate::device::{AddressHandle, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::kinds::{Initialized, Mode, Ud};
use crate::qp::{Core, Qp, Step};
use crate::sys::cm::{Event, Id, Offer};
use crate::sys::{self, Errno, ibv_ah_attr};
use crate::values::{Gid, Mtu, QKey};
use crate::wait::Deadline;

/// Where rdma_cm says that datagrams go.
#[derive(Clone, Copy, Default)]
struct DatagramTarget {
    path: ibv_ah_attr,
    qp_num: u32,
    qkey: u32,
    /// The index of the partition's key in our port's table.
    pkey_index: u16,
}

impl DatagramTarget {
    fn of(id: &mut Id, event: &Event) -> Step<Self> {
        let (path, qp_num, qkey) = event.destination;
        Ok(Self { path, qp_num, qkey, pkey_index: pkey_index(id).map_err(broken)? })
    }

    fn handle(&self, id: &Id, qp: &Core) -> Result<AddressHandle> {
        id.check_serves(qp)?;
        require_partition(qp, self.pkey_index)?;
        // rdma_cm does not tell the peer's MTU, so ours is the limit.
        qp.addressing.handle_on(
            &Id::resolved_path(qp, self.path)?,
            self.qp_num,
            QKey::new(self.qkey)?,
            Mtu::B4096,
        )
    }
}

fn pkey_index(id: &mut Id) -> Result<u16> {
    let attr = id.qp_attr(sys::IBV_QPS_INIT);
    Ok(attr.map_err(|errno| Error::os("ask rdma_cm for the partition", errno))?.pkey_index)
}

/// On InfiniBand the partition is that of the IPoIB interface. Datagrams of another one vanish.
fn require_partition(qp: &Core, index: u16) -> Result<()> {
    let device = qp.addressing.device();
    let port = qp.addressing.port();
    let (_, needed) = find_pkey(device, port, PKeyChoice::Index(index))?;
    let ours = qp.addressing.endpoint().pkey;
    if ours.partition() == needed.partition() {
        return Ok(());
    }
    let why = format!(
        "rdma_cm found it in the partition with P_Key {needed}, and {qp} has {ours}. Choose that \
         one with `Attrs::pkey`"
    );
    Err(incompatible("pkey", why))
}

/// rdma_cm tells peers a Q_Key of its own, whatever the QP has.
fn require_qkey(qp: &Core, needed: QKey) -> Result<()> {
    if qp.addressing.endpoint().qkey == needed {
        return Ok(());
    }
    let has = qp.addressing.endpoint().qkey;
    Err(Error::invalid(format!(
        "rdma_cm has peers send Q_Key {needed}, and {qp} has {has}. Leave it at the default"
    )))
}

impl Route<Ud> {
    /// Asks the server for its queue pair, with up to 180 bytes of `private_data`.
    ///
    /// # Errors
    /// The [`Pending`] can give [`NobodyListening`](crate::ErrorKind::NobodyListening),
    /// [`Rejected`](crate::ErrorKind::Rejected) or [`TimedOut`](crate::ErrorKind::TimedOut).
    #[doc(alias = "rdma_connect")]
    pub fn lookup(self, private_data: &[u8], timeout: Duration) -> Result<Pending<UdPeer>> {
        check_private_data(private_data, 180, "a lookup")?;
        let peer = self.id.peer_addr();
        let mut id = self.id;
        id.connect(&Offer { private_data, ..Offer::default() })
            .map_err(|errno| Error::os(format_args!("look up {peer}"), errno))?;
        let lookup =
            Lookup { peer, destination: DatagramTarget::default(), private_data: Vec::new() };
        Ok(Pending::new(id, lookup, Deadline::after(timeout)))
    }
}

impl Incoming<Ud> {
    /// Answers with the number of `qp` and up to 136 bytes of `private_data`. The peer may send at
    /// once, so take `qp` to RTR and post its receives first.
    #[doc(alias = "rdma_accept")]
    pub fn accept<S: Initialized, M: Mode>(
        mut self,
        qp: &Qp<S, Ud, M>,
        private_data: &[u8],
    ) -> Result<()> {
        check_private_data(private_data, 136, "an answer")?;
        self.id.check_serves(&qp.core)?;
        require_qkey(&qp.core, QKey::DEFAULT)?;
        require_partition(&qp.core, pkey_index(&mut self.id)?)?;
        self.id
            .accept(&Offer { private_data, qp_num: qp.qp_num(), ..Offer::default() })
            .map_err(|errno| Error::os(format_args!("answer {}", self.peer_addr()), errno))
    }
}

/// A server's answer to [`Route::lookup`].
pub struct UdPeer {
    id: Id,
    destination: DatagramTarget,
    private_data: Vec<u8>,
}

impl UdPeer {
    /// Creates an address handle for sending from `qp` to the server's queue pair. The handle
    /// stays valid after this value is dropped.
    ///
    /// rdma_cm does not tell the server's MTU, so the handle allows datagrams as long as ours does.
    /// If the two can differ, have the server put its MTU into its private data.
    pub fn address_handle<S: Initialized, M: Mode>(
        &self,
        qp: &Qp<S, Ud, M>,
    ) -> Result<AddressHandle> {
        self.destination.handle(&self.id, &qp.core)
    }

    /// The private data of the server's answer. The protocol pads it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }
}

struct Lookup {
    peer: SocketAddr,
    destination: DatagramTarget,
    private_data: Vec<u8>,
}

impl Exchange<UdPeer, Error> for Lookup {
    fn on_event(&mut self, id: &mut Id, event: Event) -> Step<bool> {
        if event.kind != sys::RDMA_CM_EVENT_ESTABLISHED {
            return of_answer(self.peer, event).map_or(Ok(false), |error| Err(broken(error)));
        }
        self.destination = DatagramTarget::of(id, &event)?;
        self.private_data = event.private_data;
        Ok(true)
    }

    fn timed_out(&self, deadline: &Deadline) -> Error {
        deadline
            .missed(format_args!("{} did not answer", self.peer))
            .and("Check that its program answers requests")
    }

    fn finish(self: Box<Self>, id: Id, outcome: Step) -> Result<UdPeer> {
        outcome.map_err(|failure| failure.error)?;
        Ok(UdPeer { id, destination: self.destination, private_data: self.private_data })
    }
}

/// Joins the multicast `group` on the interface that has the address `local`.
///
/// ```no_run
/// # use qpair::*;
/// # use std::time::Duration;
/// let member = cm::join([239, 1, 2, 3].into(), [192, 0, 2, 1].into(), Duration::from_secs(5))?.wait()?;
/// let device = member.open_device()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// let mut qp = pd.create_qp::<Ud>(&cq, QpConfig::default())?.into_init()?.into_rtr()?.into_rts()?;
/// member.attach(&mut qp)?;
/// qp.post_send_to(1, b"hello, all", &member.address_handle(&qp)?)?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// [`NoDevice`](crate::ErrorKind::NoDevice) if `local` is on no RDMA device. Linux has no IPv6
/// groups for RoCE v2.
#[doc(alias = "rdma_join_multicast")]
pub fn join(group: IpAddr, local: IpAddr, timeout: Duration) -> Result<Pending<Membership>> {
    let group = group.to_canonical();
    if !group.is_multicast() {
        return Err(Error::invalid(format!("{group} is no multicast address")));
    }
    let mut id = identifier::create::<Ud>()?;
    let local = SocketAddr::new(local, 0);
    let group = SocketAddr::new(group, 0);
    address::bind(&mut id, local)?;
    if local.ip().is_unspecified() {
        let message = format!("cannot join {} on {}", group.ip(), local.ip());
        return Err(
            Error::new(ErrorKind::NoDevice, message).and("Name the address of one interface")
        );
    }
    id.join(group).map_err(|errno| cannot_join(group, errno))?;
    Ok(Pending::new(
        id,
        Joining { group, destination: DatagramTarget::default() },
        Deadline::after(timeout),
    ))
}

fn cannot_join(group: SocketAddr, errno: Errno) -> Error {
    /// The kernel's own ENOTSUPP.
    const NOT_SUPPORTED: i32 = 524;
    let errno = if errno.0 == NOT_SUPPORTED { Errno(libc::EOPNOTSUPP) } else { errno };
    Error::os(format_args!("join {}", group.ip()), errno)
}

/// A port's membership of a multicast group, from [`join`]. Dropping it leaves the group.
pub struct Membership {
    id: Id,
    group: SocketAddr,
    destination: DatagramTarget,
}

impl Membership {
    /// Opens the device and port that joined.
    pub fn open_device(&self) -> Result<Device> {
        self.id.open_device()
    }

    /// Creates an address handle for sending from `qp` to all members.
    pub fn address_handle<S: Initialized, M: Mode>(
        &self,
        qp: &Qp<S, Ud, M>,
    ) -> Result<AddressHandle> {
        self.destination.handle(&self.id, &qp.core)
    }

    /// Attaches `qp` to the group, so that it receives the group's datagrams.
    pub fn attach<S: Initialized, M: Mode>(&self, qp: &mut Qp<S, Ud, M>) -> Result<()> {
        self.id.check_serves(&qp.core)?;
        require_qkey(&qp.core, QKey::new(self.destination.qkey)?)?;
        require_partition(&qp.core, self.destination.pkey_index)?;
        qp.attach_multicast(self.gid(), self.destination.path.dlid)
    }

    /// Undoes [`attach`](Self::attach).
    pub fn detach<S: Initialized, M: Mode>(&self, qp: &mut Qp<S, Ud, M>) -> Result<()> {
        qp.detach_multicast(self.gid(), self.destination.path.dlid)
    }

    /// Leaves the group, and tells if that failed.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(mut self) -> Result<()> {
        self.id.leave().map_err(|e| Error::os(format_args!("leave {}", self.group.ip()), e))
    }

    fn gid(&self) -> Gid {
        self.destination.path.grh.dgid.octets().into()
    }
}

struct Joining {
    group: SocketAddr,
    destination: DatagramTarget,
}

impl Exchange<Membership, Error> for Joining {
    fn on_event(&mut self, id: &mut Id, event: Event) -> Step<bool> {
        match event.kind {
            sys::RDMA_CM_EVENT_MULTICAST_JOIN => {
                self.destination = DatagramTarget::of(id, &event)?;
                Ok(true)
            }
            sys::RDMA_CM_EVENT_MULTICAST_ERROR => {
                Err(broken(cannot_join(self.group, event.errno())))
            }
            _ => of_interruption(self.group, &event).map_or(Ok(false), |error| Err(broken(error))),
        }
    }

    fn timed_out(&self, deadline: &Deadline) -> Error {
        deadline
            .missed(format_args!("{} was not joined", self.group.ip()))
            .and("Check the subnet manager")
    }

    fn finish(self: Box<Self>, id: Id, outcome: Step) -> Result<Membership> {
        outcome.map_err(|failure| failure.error)?;
        Ok(Membership { id, group: self.group, destination: self.destination })
    }
}

impl fmt::Debug for UdPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdPeer(QP {} at {})", self.destination.qp_num, self.id.peer_addr())
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Membership({})", self.group.ip())
    }
}
