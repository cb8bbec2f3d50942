//! The transports, and the two ways to post.

use std::fmt;

use super::state::Sealed;
use crate::sys;

/// A transport as a value.
#[doc(alias = "ibv_qp_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// See [`Rc`].
    Rc,
    /// See [`Uc`].
    Uc,
    /// See [`Ud`].
    Ud,
    /// EFA's scalable reliable datagram. Its type `Srd` needs the feature `efa`.
    Srd,
}

impl TransportKind {
    pub(crate) fn code(self) -> sys::ibv_qp_type {
        match self {
            Self::Rc => sys::IBV_QPT_RC,
            Self::Uc => sys::IBV_QPT_UC,
            Self::Ud => sys::IBV_QPT_UD,
            Self::Srd => sys::IBV_QPT_DRIVER,
        }
    }

    /// Whether each request names its peer, so that the queue pair has a Q_Key and no path.
    pub(crate) fn is_connectionless(self) -> bool {
        matches!(self, Self::Ud | Self::Srd)
    }

    /// The elements that a receive needs beside the user's: one for a datagram's routing header.
    pub(crate) fn header_sges(self) -> u32 {
        (self == Self::Ud).into()
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// A transport as a type. Sealed.
pub trait Transport: Sealed + Send + Sync + 'static {
    /// The same transport as a value.
    const KIND: TransportKind;
}

/// The transports with one fixed peer: [`Rc`] and [`Uc`]. Sealed.
#[diagnostic::on_unimplemented(
    message = "this needs a connected transport, `Rc` or `Uc`, and `{Self}` is none",
    note = "UD and SRD have no fixed peer: send with post_send_to() and an AddressHandle. UD has no RDMA operations, and SRD's are Request::write_to() and Request::read_from()"
)]
pub trait Connected: Transport {}

/// The transports whose requests each name their peer: [`Ud`], and `Srd` with the feature `efa`.
/// Sealed.
#[diagnostic::on_unimplemented(
    message = "`post_send_to`, `send_to` and address handles need the transport `Ud` or `Srd`, not `{Self}`",
    note = "a connected queue pair has one peer: send with post_send()"
)]
pub trait Connectionless: Transport {}

/// The transport with reads and atomics: [`Rc`]. Sealed.
#[diagnostic::on_unimplemented(
    message = "reads, atomics, fences and remote invalidation need the transport `Rc`, not `{Self}`",
    note = "on SRD, read with Request::read_from()"
)]
pub trait Reliable: Connected {}

/// Who keeps track of a queue pair's requests. Sealed.
pub trait Mode: Sealed + Send + Sync + 'static {
    #[doc(hidden)]
    const RAW: bool;
}

macro_rules! markers {
    ($($(#[$doc:meta])* $name:ident: $trait:ident { $($body:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Sealed for $name {}

        impl $trait for $name {
            $($body)*
        }
    )*};
}

markers! {
    /// Reliable connection: ordered, acknowledged, with every operation.
    #[doc(alias = "IBV_QPT_RC")]
    Rc: Transport { const KIND: TransportKind = TransportKind::Rc; }
    /// Unreliable connection: sends and writes, which may be lost.
    #[doc(alias = "IBV_QPT_UC")]
    Uc: Transport { const KIND: TransportKind = TransportKind::Uc; }
    /// Unreliable datagram: sends of one packet, to any peer.
    #[doc(alias = "IBV_QPT_UD")]
    Ud: Transport { const KIND: TransportKind = TransportKind::Ud; }
    /// The default [`Mode`]: the library owns what is in flight, and posting is safe.
    Managed: Mode { const RAW: bool = false; }
    /// The [`Mode`] of [`Pd::create_raw_qp`](crate::Pd::create_raw_qp): you keep track, and
    /// posting is `unsafe`.
    Raw: Mode { const RAW: bool = true; }
}

impl Connected for Rc {}
impl Connected for Uc {}
impl Reliable for Rc {}
impl Connectionless for Ud {}

#[cfg(feature = "efa")]
markers! {
    /// Scalable reliable datagram, the transport of AWS's EFA: sends, writes and reads to any peer,
    /// acknowledged, and in no order.
    ///
    /// It takes the steps of [`Ud`], and each request names its peer by an
    /// [`AddressHandle`](crate::AddressHandle).
    ///
    /// - **Nothing is ordered**, not even within a batch. To tell a peer of a write, put an
    ///   immediate on that write, or wait for its result before you send.
    /// - **Reads and writes need an address handle at both ends.** The target must keep one for the
    ///   requester, although it posts nothing with it.
    /// - **A peer's failure does not stop the queue pair.** That request fails, and the others go on.
    /// - A receive does not tell its [sender](crate::Completion::sender). Put that in the message
    ///   or in the immediate.
    /// - Not every device has reads and writes: ask [`Qp::rdma_operations`](crate::Qp::rdma_operations).
    ///
    /// ```no_run
    /// # use qpair::*;
    /// # use std::time::Duration;
    /// # let device = Device::open_default()?;
    /// # let pd = device.alloc_pd()?;
    /// # let mut cq = device.create_cq(64)?;
    /// let qp = pd.create_qp::<Srd>(&cq, QpConfig::default())?;
    /// let mut qp = qp.into_init()?.into_rtr()?.into_rts()?;
    /// let itself = qp.address_handle(&qp.endpoint())?;
    /// let target = pd.expose(Allocation::new(4096)?, Access::WRITE)?;
    ///
    /// qp.post_recv(1, ())?;
    /// let page = pd.alloc_from(&[7; 4096])?;
    /// qp.post(2, Request::write_to_with_imm(page, target.remote(), &itself, 42))?;
    /// for _ in 0..2 {
    ///     cq.wait(Duration::from_secs(1))?.result()?;
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("EFA", "EFADV_QP_DRIVER_TYPE_SRD"))]
    Srd: Transport { const KIND: TransportKind = TransportKind::Srd; }
}

#[cfg(feature = "efa")]
impl Connectionless for Srd {}
