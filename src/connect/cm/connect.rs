//! Taking an RC queue pair from INIT to RTS, on either side.

use std::net::SocketAddr;
use std::time::Duration;

use super::failure::{of_answer, of_interruption, vanished};
use super::identifier::{check_private_data, mtu_limit};
use super::pending::{Exchange, Pending, broken};
use super::request::Unsent;
use super::{Connection, Incoming, Route};
use crate::device::GidEntry;
use crate::device::route::PKeyChoice;
use crate::error::{Error, ErrorKind};
use crate::kinds::{Access, Init, Managed, Mode, QpState, Rc, Rtr, Rts};
use crate::qp::TransitionError;
use crate::qp::{Attrs, Core, DEFAULT_RETRIES, Failure, Link, OwnedCore, Qp, Settings, Step};
use crate::sys::cm::{Event, Id, Offer};
use crate::sys::{self, Errno};
use crate::values::{AckTimeout, GidType, Mtu, Psn, RnrRetry};
use crate::wait::Deadline;

/// A connection under way. It ends with the queue pair in RTS, or with an error that gives the
/// queue pair back.
pub type Connecting<M = Managed> = Pending<(Qp<Rts, Rc, M>, Connection), TransitionError<Rc, M>>;

impl Route<Rc> {
    /// Asks the server for a connection, with up to 56 bytes of `private_data`. When the server
    /// accepts, the [`Pending`] takes `qp` to RTS.
    ///
    /// The connection's MTU is the smaller of the path's and [`QpConfig::max_mtu`]. rdma_cm does not
    /// negotiate it: a qpair server that has a smaller one refuses, and names its own.
    ///
    /// # Errors
    /// The [`Pending`] can give [`NobodyListening`](crate::ErrorKind::NobodyListening),
    /// [`Rejected`](crate::ErrorKind::Rejected), [`PeerVanished`](crate::ErrorKind::PeerVanished)
    /// or [`TimedOut`](crate::ErrorKind::TimedOut). The error has the queue pair, still in INIT.
    ///
    /// [`QpConfig::max_mtu`]: crate::QpConfig::max_mtu
    #[doc(alias("rdma_connect", "rdma_establish", "rdma_init_qp_attr"))]
    pub fn connect<M: Mode>(
        self,
        qp: Qp<Init, Rc, M>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connecting<M>, TransitionError<Rc, M>> {
        self.connect_with(qp, private_data, timeout, Attrs::new(), Attrs::new())
    }

    /// [`connect`](Self::connect) with attributes for both steps. Leave `path_mtu` and the PSNs
    /// unset, since rdma_cm tells those to the peer.
    ///
    /// The traffic class, service level and flow label of [`Attrs::path`] go to the server with the
    /// request, so that they hold in both directions.
    ///
    /// For those, and for a `max_mtu` below the path's, the route is first resolved again on a new
    /// identifier. That one has a new source port, unless you chose the port, and none of the options
    /// that you set through [`as_raw`](Self::as_raw). The kernel normally answers from its cache, and
    /// this call waits for that. After a second, it leaves the rest to the [`Pending`].
    pub fn connect_with<M: Mode>(
        self,
        qp: Qp<Init, Rc, M>,
        private_data: &[u8],
        timeout: Duration,
        to_rtr: Attrs<Init, Rtr>,
        to_rts: Attrs<Rtr, Rts>,
    ) -> Result<Connecting<M>, TransitionError<Rc, M>> {
        let mut id = self.id;
        let side = Side::Active;
        let mut exchange = Handshake::new(&id, qp.core, side, to_rtr.settings, to_rts.settings);
        let options = exchange.to_rtr.path.unwrap_or_default();
        let deadline = Deadline::after(timeout);
        let started =
            exchange.request(&mut id, Unsent::new(self.ends, options, private_data, deadline));
        exchange.start(id, started, deadline)
    }
}

impl Incoming<Rc> {
    /// Takes `qp` to RTS and accepts, with up to 196 bytes of `private_data`. The [`Pending`] is
    /// complete when the peer can receive too.
    ///
    /// # Errors
    /// If the client asks for a larger MTU than the port or `max_mtu` allows, this fails, and the
    /// client is told our MTU. The [`Pending`] can give
    /// [`PeerVanished`](crate::ErrorKind::PeerVanished) or [`TimedOut`](crate::ErrorKind::TimedOut).
    /// Each error has the queue pair.
    #[doc(alias = "rdma_accept")]
    pub fn accept<M: Mode>(
        self,
        qp: Qp<Init, Rc, M>,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<Connecting<M>, TransitionError<Rc, M>> {
        self.accept_with(qp, private_data, timeout, Attrs::new(), Attrs::new())
    }

    /// [`accept`](Self::accept) with attributes, as for [`Route::connect_with`].
    ///
    /// The path is the client's. Options in [`Attrs::path`] change only what this side sends.
    pub fn accept_with<M: Mode>(
        self,
        qp: Qp<Init, Rc, M>,
        private_data: &[u8],
        timeout: Duration,
        to_rtr: Attrs<Init, Rtr>,
        to_rts: Attrs<Rtr, Rts>,
    ) -> Result<Connecting<M>, TransitionError<Rc, M>> {
        let mut id = self.id;
        let side = Side::Passive;
        let mut exchange = Handshake::new(&id, qp.core, side, to_rtr.settings, to_rts.settings);
        exchange.peer_data = self.private_data;
        let started = exchange.reply(&mut id, self.depths, private_data);
        exchange.start(id, started, Deadline::after(timeout))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Active,
    Passive,
}

struct Handshake {
    qp: OwnedCore,
    side: Side,
    peer: SocketAddr,
    to_rtr: Settings,
    to_rts: Settings,
    peer_data: Vec<u8>,
    unsent: Option<Unsent>,
}

impl Handshake {
    fn new(id: &Id, qp: OwnedCore, side: Side, to_rtr: Settings, to_rts: Settings) -> Self {
        Self { qp, side, peer: id.peer_addr(), to_rtr, to_rts, peer_data: Vec::new(), unsent: None }
    }

    fn start<M: Mode>(
        self,
        id: Id,
        started: Step,
        deadline: Deadline,
    ) -> Result<Connecting<M>, TransitionError<Rc, M>> {
        match started {
            Ok(()) => Ok(Pending::new(id, self, deadline)),
            Err(failure) => Err(TransitionError::new(failure, self.qp)),
        }
    }

    fn check(&self, id: &Id) -> crate::error::Result<()> {
        id.check_serves(&self.qp)?;
        if self.to_rtr.path_mtu.is_some()
            || self.to_rtr.rq_psn.is_some()
            || self.to_rts.sq_psn.is_some()
        {
            return Err(Error::invalid(
                "rdma_cm tells the peer its own MTU and PSNs; leave those unset. For a smaller MTU, \
                 set `QpConfig::max_mtu` on the client",
            ));
        }
        let access = [self.to_rts.access, self.to_rtr.access].into_iter().flatten().next();
        if !access.unwrap_or(self.qp.addressing.endpoint().access).contains(Access::WRITE) {
            return Err(Error::invalid(
                "peers of rdma_cm count on `Access::WRITE` for the queue pair; keep it, since each \
                 region still grants its own rights",
            ));
        }
        Ok(())
    }

    fn offer<'d>(&self, private_data: &'d [u8]) -> Offer<'d> {
        let agreed = self.qp.lifecycle.agreed();
        let initiator = self.to_rts.initiator_depth.unwrap_or(agreed.initiator_depth);
        Offer {
            private_data,
            qp_num: self.qp.qp_num(),
            srq: self.qp.queues.has_srq(),
            depths: (initiator, self.to_rtr.responder_depth.unwrap_or(agreed.responder_depth)),
            retry_count: self.to_rts.retry_count.unwrap_or(DEFAULT_RETRIES).get(),
            rnr_retry_count: RnrRetry::UNLIMITED.get(),
        }
    }

    fn request(&mut self, id: &mut Id, mut request: Unsent) -> Step {
        check_private_data(&request.private_data, 56, "a connection request")?;
        self.check(id)?;
        if request.prepare(id, &self.qp)? {
            return self.send(id, &request);
        }
        self.unsent = Some(request);
        Ok(())
    }

    fn send(&self, id: &mut Id, request: &Unsent) -> Step {
        id.connect(&self.offer(&request.private_data))
            .map_err(|errno| broken(Error::os(format_args!("connect to {}", self.peer), errno)))
    }

    fn reply(&mut self, id: &mut Id, depths: (u8, u8), private_data: &[u8]) -> Step {
        check_private_data(private_data, 196, "an acceptance")?;
        self.check(id)?;
        self.make_ready(id, depths)?;
        id.accept(&self.offer(private_data)).map_err(|errno| self.call_failed("accept", errno))
    }

    /// Once the peer has withdrawn, every call on the identifier is invalid.
    fn call_failed(&self, what: &str, errno: Errno) -> Failure {
        broken(match errno.0 {
            libc::EINVAL => vanished(self.peer, "it withdrew").with_errno(errno),
            _ => Error::os(format_args!("{what} {}", self.peer), errno),
        })
    }

    /// librdmacm goes to INIT a second time here, for the access flags and the P_Key that it has
    /// learnt since. INIT→RTR takes both as options.
    fn make_ready(&mut self, id: &mut Id, depths: (u8, u8)) -> Step {
        let mut attr =
            |state| id.qp_attr(state).map_err(|e| self.call_failed("read the attributes for", e));
        let init = attr(sys::IBV_QPS_INIT)?;
        let rtr = attr(sys::IBV_QPS_RTR)?;
        let rts = attr(sys::IBV_QPS_RTS)?;
        let mut to_rtr = self.to_rtr;
        let mut to_rts = self.to_rts;

        to_rtr.access.get_or_insert(
            self.qp.addressing.endpoint().access & Access::from_bits_truncate(init.qp_access_flags),
        );
        to_rtr.pkey.get_or_insert(PKeyChoice::Index(init.pkey_index));
        self.qp.attempt(QpState::Rtr, |qp: &mut Core| {
            let mtu = Mtu::from_code(rtr.path_mtu).unwrap_or(Mtu::B256);
            let route = Id::resolved_path(qp, rtr.ah_attr)?;
            check_mtu(id, qp, &route.source, mtu)?;
            let link = Link {
                route,
                mtu,
                qp_num: rtr.dest_qp_num,
                psn: Psn(rtr.rq_psn & 0xff_ffff),
                initiator_depth: depths.1,
                responder_depth: depths.0,
                accepts_writes: true,
                accepts_reads: true,
                extra_access: init.qp_access_flags & !Access::all().bits(),
            };
            qp.connect_to(link, to_rtr)
        })?;

        to_rts.sq_psn = Some(Psn(rts.sq_psn & 0xff_ffff));
        if self.qp.addressing.endpoint().gid_type == GidType::InfiniBand {
            // There the subnet manager knows the path's lifetime; on RoCE it is a constant.
            to_rts.timeout.get_or_insert(AckTimeout(rts.timeout.min(31)));
        }
        self.qp.attempt(QpState::Rts, |qp| qp.enter_rts(QpState::Rtr, to_rts))
    }
}

/// The client alone chooses the MTU, and the kernel does not compare it with the server's port. With
/// one that is too large, short messages pass and long ones are lost.
fn check_mtu(id: &mut Id, qp: &Core, source: &GidEntry, asked: Mtu) -> crate::error::Result<()> {
    let limit = mtu_limit(qp, &qp.addressing.port_view()?, Some(source));
    if asked <= limit {
        return Ok(());
    }
    let remedy =
        format!("Set `QpConfig::max_mtu` to {limit} on the client, or lower its interface's MTU");
    let reason = format!("MTU {asked} is over my {limit}. {remedy}");
    // If this fails, destroying the identifier rejects the peer without a reason.
    let _ = id.reject(reason.as_bytes());
    let (kind, ours) = match &source.interface {
        _ if limit == qp.addressing.max_mtu() => {
            (ErrorKind::InvalidArgument, "`max_mtu` is".into())
        }
        Some(interface) => {
            (ErrorKind::IncompatiblePeer, format!("the port on {interface} has only"))
        }
        None => (ErrorKind::IncompatiblePeer, "the port has only".into()),
    };
    let peer = id.peer_addr();
    let message = format!("rdma_cm's path to {peer} has an MTU of {asked}, and {ours} {limit}");
    Err(Error::new(kind, message).and(remedy))
}

impl<M: Mode> Exchange<(Qp<Rts, Rc, M>, Connection), TransitionError<Rc, M>> for Handshake {
    fn on_event(&mut self, id: &mut Id, event: Event) -> Step<bool> {
        if let Some(request) = &mut self.unsent {
            let is_ready = request.on_event(id, &self.qp, &event).map_err(broken)?;
            let request = self.unsent.take_if(|_| is_ready);
            return request.map_or(Ok(()), |request| self.send(id, &request)).map(|()| false);
        }
        let failure = match (self.side, event.kind) {
            (Side::Active, sys::RDMA_CM_EVENT_CONNECT_RESPONSE) => {
                self.peer_data = event.private_data;
                self.make_ready(id, event.depths)?;
                return id
                    .establish()
                    .map(|()| true)
                    .map_err(|e| self.call_failed("confirm to", e));
            }
            (Side::Passive, sys::RDMA_CM_EVENT_ESTABLISHED) => return Ok(true),
            (Side::Active, _) => of_answer(self.peer, event),
            (Side::Passive, _) => of_interruption(self.peer, &event),
        };
        failure.map_or(Ok(false), |error| Err(broken(error)))
    }

    fn timed_out(&self, deadline: &Deadline) -> Error {
        if let Some(unresolved) = self.unsent.as_ref().and_then(Unsent::timed_out) {
            return unresolved;
        }
        let advice = match self.side {
            Side::Active => {
                "Check that its program accepts requests, that its interface has RDMA, and that UDP port 4791 is open"
            }
            Side::Passive => "It may have died, or lost its link",
        };
        deadline.missed(format_args!("{} did not answer", self.peer)).and(advice)
    }

    fn finish(
        self: Box<Self>,
        id: Id,
        outcome: Step,
    ) -> Result<(Qp<Rts, Rc, M>, Connection), TransitionError<Rc, M>> {
        let Self { qp, peer_data, .. } = *self;
        match outcome {
            Ok(()) => {
                let connection = Connection::new(id, peer_data);
                Ok((Qp::wrap(qp), connection))
            }
            Err(failure) => Err(TransitionError::new(failure, qp)),
        }
    }
}
