//! What a request is held against before it is written.

use super::binds::BindGuard;
use super::local::Gathered;
use super::request::Task;
use crate::backend::{Data, Piece, SendFlags};
use crate::device::AddressHandle;
use crate::error::PostError;
use crate::kinds::{Access, RequestKind, Transport, TransportKind};
use crate::values::RemoteSlice;

/// What the requests of one send queue may ask for.
#[derive(Clone, Default)]
pub(crate) struct Limits {
    max_send: u32,
    max_rdma: u32,
    /// The longest read or write, where that is not the port's longest message.
    pub own_rdma_limit: Option<u32>,
    pub max_inline: u32,
    pub max_read_sge: u32,
    pub read_depth: u8,
    pub atomics: bool,
    /// What the device needs on every request.
    pub forced_flags: SendFlags,
    pub binds: BindGuard,
}

impl Limits {
    pub fn set_max_message(&mut self, of_the_port: u32) {
        self.max_send = of_the_port;
        self.max_rdma = self.own_rdma_limit.unwrap_or(of_the_port);
    }

    #[inline]
    pub(super) fn max_rdma(&self) -> u32 {
        self.max_rdma
    }

    #[inline(always)]
    pub(super) fn check<T: Transport>(
        &self,
        task: &Task<T>,
        local: &Gathered<'_>,
        destination: Option<&AddressHandle>,
    ) -> Result<(), PostError> {
        let len = local.len;
        if let Data::Inline(_) = local.data {
            let limit = self.max_inline;
            require(len <= limit.into(), PostError::InlineTooLong { len, limit })?;
        }
        if let (TransportKind::Ud, Some(to)) = (T::KIND, destination) {
            let mtu = to.mtu().bytes().min(self.max_send);
            require(len <= mtu.into(), PostError::DatagramTooLong { len, mtu })?;
        } else {
            let limit = if task.kind == RequestKind::Send { self.max_send } else { self.max_rdma };
            require(len <= limit.into(), PostError::MessageTooLong { len, limit })?;
        }
        match task.kind {
            RequestKind::Write => check_remote(task.remote, len, Access::WRITE),
            RequestKind::Read => {
                check_remote(task.remote, len, Access::READ)?;
                require(self.read_depth > 0, PostError::ZeroReadDepth)?;
                let limit = self.max_read_sge;
                let pieces = local.data.pieces();
                require(pieces <= 1 || pieces <= limit as usize, PostError::TooManySges { limit })
            }
            RequestKind::CompareSwap | RequestKind::FetchAdd => {
                self.check_atomic(task.remote, local)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn check_atomic(&self, remote: RemoteSlice, local: &Gathered<'_>) -> Result<(), PostError> {
        require(self.atomics, PostError::NoAtomics)?;
        require(self.read_depth > 0, PostError::ZeroReadDepth)?;
        let (Data::One(word @ Piece { len: 8, .. }) | Data::List(&[word @ Piece { len: 8, .. }])) =
            local.data
        else {
            return Err(PostError::AtomicLength { len: local.len });
        };
        for address in [remote.address(), word.address] {
            require(address % 8 == 0, PostError::UnalignedAtomic { address })?;
        }
        check_remote(remote, 8, Access::ATOMIC)
    }
}

#[inline(always)]
fn require(holds: bool, otherwise: PostError) -> Result<(), PostError> {
    if holds { Ok(()) } else { Err(otherwise) }
}

#[inline(always)]
fn check_remote(remote: RemoteSlice, len: u64, needed: Access) -> Result<(), PostError> {
    let remote_len = remote.len();
    require(len <= remote_len, PostError::RemoteOutOfBounds { len, remote_len })?;
    require(remote.access().contains(needed), PostError::RemoteAccessDenied { needed })
}
