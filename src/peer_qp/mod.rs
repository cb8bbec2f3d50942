//! One code path for RC and SRD, written on the posting methods that users have.

mod setup;

mod posts;

use std::time::Duration;

pub use setup::PeerSetup;

use crate::cq::Cq;
#[cfg(feature = "efa")]
use crate::device::AddressHandle;
use crate::device::Pd;
use crate::error::Result;
#[cfg(feature = "efa")]
use crate::kinds::Srd;
use crate::kinds::{Access, Rts, TransportKind};
use crate::qp::{Qp, QpInfo};

/// A queue pair that is connected to one peer, by the reliable transport that the device has: SRD
/// on EFA, and RC elsewhere. A program on it runs on both unchanged.
///
/// ```
/// use qpair::engines::{Page, PeerQp};
/// use qpair::{Access, Allocation, Device, QpConfig};
/// use std::time::Duration;
///
/// let device = Device::open_default()?;
/// let pd = device.alloc_pd()?;
/// let mut cq = device.create_cq(64)?;
/// let mut setup = pd.create_peer_qp(&cq, QpConfig::default())?;
/// setup.post_recv(1, ())?;
/// let itself = setup.endpoint();
/// let mut qp: PeerQp = setup.connect_to(&itself)?;
///
/// let cache = pd.expose(Allocation::new(1 << 16)?, Access::WRITE)?;
/// let pages = [Page::new(0, 8192, 4096), Page::new(4096, 32768, 4096)];
/// qp.write_pages_with_imm(2, cache.clone(), cache.remote(), &pages, 7)?;
/// for _ in 0..2 {
///     cq.wait(Duration::from_secs(1))?.result()?;
/// }
/// # Ok::<(), qpair::Error>(())
/// ```
///
/// Such a program can count on what both transports promise:
///
/// - **Requests arrive and complete in any order.** Match results by tag. To tell the peer of data,
///   use an immediate on that write or page list.
/// - **A failed request ends the connection** on RC, and on SRD the others go on. After any
///   failure, drop the queue pair: its CQ then gives every request back.
/// - A send has at most the port's [`max_message`](crate::PortInfo::max_message), which is about
///   8 KiB on EFA. A read or a write takes one piece of registered memory, and no `&[u8]`.
///
/// Each peer has a send queue of its own, so one that stalls holds up no other. An EFA device has
/// few queue pairs, though: for hundreds of peers, share one `Qp<Rts, Srd>` among them.
#[derive(Debug)]
pub struct PeerQp(Either);

#[derive(Debug)]
enum Either {
    Rc(Qp<Rts>),
    /// An end that only receives keeps its handle too: EFA takes writes only from known peers.
    #[cfg(feature = "efa")]
    Srd(Qp<Rts, Srd>, AddressHandle),
}

/// Evaluates the same expression for either transport.
macro_rules! either {
    ($either:expr, $qp:ident => $body:expr) => {
        match $either {
            Either::Rc($qp) => $body,
            #[cfg(feature = "efa")]
            Either::Srd($qp, _) => $body,
        }
    };
}
use either;

impl PeerQp {
    /// Which transport it has.
    pub fn transport(&self) -> TransportKind {
        either!(&self.0, qp => qp.endpoint().transport())
    }

    /// Which of [`Access::READ`] and [`Access::WRITE`] it can post. Older EFA devices lack one or
    /// both.
    pub fn rdma_operations(&self) -> Access {
        match &self.0 {
            Either::Rc(qp) if qp.info().initiator_depth == 0 => Access::WRITE,
            Either::Rc(_) => Access::READ | Access::WRITE,
            #[cfg(feature = "efa")]
            Either::Srd(qp, _) => qp.rdma_operations(),
        }
    }

    /// The number that completions and events name it by.
    pub fn qp_num(&self) -> u32 {
        either!(&self.0, qp => qp.qp_num())
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        either!(&self.0, qp => qp.pd())
    }

    /// Its limits.
    pub fn info(&self) -> QpInfo {
        either!(&self.0, qp => qp.info())
    }

    /// As [`Qp::pending_sends`].
    pub fn pending_sends(&self) -> usize {
        either!(&self.0, qp => qp.pending_sends())
    }

    /// As [`Qp::wait_for_sends`].
    pub fn wait_for_sends(&mut self, cq: &mut Cq, timeout: Duration) -> Result<()> {
        either!(&mut self.0, qp => qp.wait_for_sends(cq, timeout))
    }

    /// The queue pair if it is an RC one, for batches, atomics and all else that it has.
    pub fn as_rc(&mut self) -> Option<&mut Qp<Rts>> {
        match &mut self.0 {
            Either::Rc(qp) => Some(qp),
            #[cfg(feature = "efa")]
            Either::Srd(..) => None,
        }
    }

    /// The queue pair if it is an SRD one, with the address handle for the peer.
    #[cfg(feature = "efa")]
    pub fn as_srd(&mut self) -> Option<(&mut Qp<Rts, Srd>, &AddressHandle)> {
        match &mut self.0 {
            Either::Rc(_) => None,
            Either::Srd(qp, peer) => Some((qp, peer)),
        }
    }
}
