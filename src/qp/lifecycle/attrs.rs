//! The attributes of each step. The table at the end mirrors the kernel's.

use std::fmt;
use std::marker::PhantomData;

use crate::device::route::PKeyChoice;
use crate::kinds::Connectionless;
use crate::kinds::{Access, Connected, Init, Rc, Reset, Rtr, Rts, Sqd, Sqe, State, Transport, Uc};
use crate::values::{AckTimeout, AlternatePath, Endpoint, Mtu, PKey, PathOptions, Psn, QKey};
use crate::values::{RetryCount, RnrRetry, RnrTimer};

/// Attributes for the step `From` → `To` of a queue pair of transport `T`. What is not set has a
/// default, or comes from the peer's endpoint.
///
/// The three types are inferred from the call, and an attribute that the step does not take fails
/// to compile. `docs/states.md` has the table.
///
/// ```
/// # use qpair::*;
/// # use std::time::Duration;
/// # let device = Device::open_default()?;
/// # let pd = device.alloc_pd()?;
/// # let cq = device.create_cq(64)?;
/// # let qp = pd.create_qp::<Rc>(&cq, QpConfig::default())?;
/// let qp = qp.into_init_with(Attrs::new().access(Access::READ))?;
/// # let peer = qp.endpoint();
/// let qp = qp.into_rtr_with(&peer, Attrs::new().path(PathOptions::default().traffic_class(106)))?;
/// let timeout = AckTimeout::at_least(Duration::from_secs(1))?;
/// let qp = qp.into_rts_with(Attrs::new().timeout(timeout).retry_count(RetryCount::new(3)?))?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("ibv_qp_attr", "ibv_qp_attr_mask"))]
#[must_use]
pub struct Attrs<From: State, To: State, T: Transport = Rc> {
    pub(crate) settings: Settings,
    step: PhantomData<(From, To, T)>,
}

/// What a connection should do with its alternate path; see [`Attrs::migration`].
#[doc(alias = "ibv_mig_state")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Migration {
    /// Move to the alternate path now.
    Migrated,
    /// Get ready to move there when the path fails.
    Rearm,
}

/// The values of an `Attrs`, without its types. `None` means that the user did not set one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub port: Option<u8>,
    pub gid_index: Option<u32>,
    pub pkey: Option<PKeyChoice>,
    pub access: Option<Access>,
    pub qkey: Option<QKey>,
    pub path_mtu: Option<Mtu>,
    pub rq_psn: Option<Psn>,
    pub sq_psn: Option<Psn>,
    pub path: Option<PathOptions>,
    pub peer: Option<Endpoint>,
    pub alternate_path: Option<AlternatePath>,
    pub migration: Option<Migration>,
    pub responder_depth: Option<u8>,
    pub initiator_depth: Option<u8>,
    pub min_rnr_timer: Option<RnrTimer>,
    pub timeout: Option<AckTimeout>,
    pub retry_count: Option<RetryCount>,
    pub rnr_retry: Option<RnrRetry>,
    pub drained_event: Option<bool>,
}

impl<From: State, To: State, T: Transport> Attrs<From, To, T> {
    /// Creates an empty set, with which the step uses all its defaults.
    pub fn new() -> Self {
        Self { settings: Settings::default(), step: PhantomData }
    }
}

impl<From: State, To: State, T: Transport> Default for Attrs<From, To, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<From: State, To: State, T: Transport> Clone for Attrs<From, To, T> {
    fn clone(&self) -> Self {
        Self { settings: self.settings, step: PhantomData }
    }
}

impl<From: State, To: State, T: Transport> fmt::Debug for Attrs<From, To, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}→{} of {}: {:?}", From::VALUE, To::VALUE, T::KIND, self.settings)
    }
}

/// Implemented for the `Attrs` of each step that takes `Attribute`.
#[diagnostic::on_unimplemented(
    message = "`{Attribute}` is not an attribute of the step `{Self}`",
    label = "not for this step or this transport",
    note = "`Attrs<From, To, Transport>` names the step; the method's documentation lists those that take it"
)]
pub trait Takes<Attribute> {}

macro_rules! takes {
    ($name:ident, any, $from:ty, $to:ty) => {
        impl<T: Transport> Takes<attribute::$name> for Attrs<$from, $to, T> {}
    };
    ($name:ident, connected, $from:ty, $to:ty) => {
        #[diagnostic::do_not_recommend]
        impl<T: Connected> Takes<attribute::$name> for Attrs<$from, $to, T> {}
    };
    ($name:ident, connectionless, $from:ty, $to:ty) => {
        #[diagnostic::do_not_recommend]
        impl<T: Connectionless> Takes<attribute::$name> for Attrs<$from, $to, T> {}
    };
    ($name:ident, Srd, $from:ty, $to:ty) => {
        #[cfg(feature = "efa")]
        impl Takes<attribute::$name> for Attrs<$from, $to, crate::kinds::Srd> {}
    };
    ($name:ident, $transport:ident, $from:ty, $to:ty) => {
        impl Takes<attribute::$name> for Attrs<$from, $to, $transport> {}
    };
}

macro_rules! attributes {
    ($(
        $(#[$doc:meta])*
        $name:ident($type:ty) $(as $field:ident = $wrap:path)?:
            $($transport:ident $($from:ident -> $to:ident),*);*.
    )*) => {
        /// One type for each attribute, named as its method is, for the compiler's message.
        #[allow(non_camel_case_types, missing_debug_implementations)]
        pub mod attribute {
            $(pub enum $name {})*
        }

        $($($(takes!($name, $transport, $from, $to);)*)*)*

        impl<From: State, To: State, T: Transport> Attrs<From, To, T> {$(
            $(#[$doc])*
            ///
            $(#[doc = concat!(
                "- On ", stringify!($transport), " transport:",
                $(" `", stringify!($from), "→", stringify!($to), "`",)*
            )])*
            pub fn $name(mut self, value: $type) -> Self
            where
                Self: Takes<attribute::$name>,
            {
                attributes!(@store self, value, $name $(, $field, $wrap)?);
                self
            }
        )*}
    };
    (@store $self:ident, $value:ident, $name:ident) => {
        $self.settings.$name = Some($value)
    };
    (@store $self:ident, $value:ident, $name:ident, $field:ident, $wrap:path) => {
        $self.settings.$field = Some($wrap($value))
    };
}

attributes! {
    /// The port. The default is [`Device::port`](crate::Device::port).
    port(u8): any Reset -> Init, Init -> Init; Rc Sqd -> Sqd.

    /// The source GID. The default is [`Device::source_gid`](crate::Device::source_gid).
    #[doc(alias = "sgid_index")]
    gid_index(u32): any Reset -> Init, Init -> Init.

    /// The partition, by its key. The default is the one at index 0.
    pkey(PKey) as pkey = PKeyChoice::Value: any Reset -> Init, Init -> Init, Init -> Rtr, Sqd -> Sqd.

    /// The partition, by its index in the port's table.
    pkey_index(u16) as pkey = PKeyChoice::Index:
        any Reset -> Init, Init -> Init, Init -> Rtr, Sqd -> Sqd.

    /// The RDMA operations that this queue pair accepts from its peer. The region that an operation
    /// names must allow it too. The default is all that the transport and the device have.
    ///
    /// Avoid taking a right back later. irdma ignores that. And a peer that saw [`Access::WRITE`]
    /// in your endpoint may send a write of no bytes, to complete its unsignaled sends.
    #[doc(alias = "qp_access_flags")]
    access(Access):
        connected Reset -> Init, Init -> Init, Init -> Rtr, Rtr -> Rts, Rts -> Rts, Sqd -> Rts, Sqd -> Sqd;
        Uc Sqe -> Rts.

    /// The key that incoming datagrams must carry.
    ///
    /// On SRD the default is [random](QKey::random), and new after each RESET. So nothing that was
    /// addressed to an earlier queue pair with this number arrives here.
    ///
    /// On UD the default is [`QKey::DEFAULT`], since replies, multicast groups and rdma_cm need a
    /// key that all share. A datagram for an earlier queue pair with this number therefore does
    /// arrive. If your peers learn the key from your endpoint, set a random one to prevent that.
    qkey(QKey):
        connectionless Reset -> Init, Init -> Init, Init -> Rtr, Rtr -> Rts, Rts -> Rts,
            Sqd -> Rts, Sqd -> Sqd, Sqe -> Rts.

    /// The connection's MTU. The default, and the limit, is the smaller of the two endpoints' MTUs.
    ///
    /// The peer must set the same value. Prefer [`QpConfig::max_mtu`](crate::QpConfig::max_mtu),
    /// which lowers the MTU in your endpoint, so that the peer follows by itself.
    path_mtu(Mtu): connected Init -> Rtr.

    /// The first sequence number to expect, in place of the one in the peer's endpoint.
    rq_psn(Psn): connected Init -> Rtr.

    /// The first sequence number to send, in place of the one in our endpoint. A connected peer
    /// must expect it.
    sq_psn(Psn): any Rtr -> Rts.

    /// Options for the packets to the peer, such as their traffic class.
    #[doc(alias = "ah_attr")]
    path(PathOptions): connected Init -> Rtr, Sqd -> Sqd.

    /// A new address for the same peer, such as after its port has changed. Only the path is
    /// updated: the connection keeps its remote queue pair number and its sequence numbers.
    peer(Endpoint): connected Sqd -> Sqd.

    /// A second way to the peer, for automatic path migration on InfiniBand.
    #[doc(alias = "alt_ah_attr")]
    alternate_path(AlternatePath): connected Init -> Rtr, Rtr -> Rts, Rts -> Rts, Sqd -> Rts, Sqd -> Sqd.

    /// Arms or forces the move to the alternate path.
    #[doc(alias = "path_mig_state")]
    migration(Migration): connected Rtr -> Rts, Rts -> Rts, Sqd -> Rts, Sqd -> Sqd.

    /// How many of the peer's reads and atomics to serve at once. The default is the smaller of our
    /// responder depth and the peer's initiator depth. If you set less, the peer must lower its
    /// `initiator_depth` to match.
    #[doc(alias = "max_dest_rd_atomic")]
    responder_depth(u8): Rc Init -> Rtr, Sqd -> Sqd.

    /// The most reads and atomics to have outstanding. The default, and the limit, is the smaller
    /// of our initiator depth and the peer's responder depth.
    #[doc(alias = "max_rd_atomic")]
    initiator_depth(u8): Rc Rtr -> Rts, Sqd -> Sqd.

    /// How long the peer waits before it sends again, when its message found no receive posted
    /// here ("receiver not ready", RNR). The default is 640 µs.
    min_rnr_timer(RnrTimer): Rc Init -> Rtr, Rtr -> Rts, Rts -> Rts, Sqd -> Rts, Sqd -> Sqd.

    /// How long to wait for an acknowledgement. The default is 537 ms.
    timeout(AckTimeout): Rc Rtr -> Rts, Sqd -> Sqd.

    /// How many times to send again after a timeout. The default is 6 and not the largest value, 7,
    /// with which rxe would retry for ever.
    #[doc(alias = "retry_cnt")]
    retry_count(RetryCount): Rc Rtr -> Rts, Sqd -> Sqd.

    /// How many times to send again when the peer has no receive posted. The default is unlimited.
    rnr_retry(RnrRetry): Rc Rtr -> Rts, Sqd -> Sqd; Srd Rtr -> Rts.

    /// Asks for [`Event::SendQueueDrained`](crate::Event::SendQueueDrained).
    #[doc(alias = "en_sqd_async_notify")]
    drained_event(bool): any Rts -> Sqd.
}
