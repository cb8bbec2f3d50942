//! Checking requests against what EFA can do, and gathering them for one session.
//!
//! A session holds libefa's lock of the queue, which a poll takes too. A user's code runs between
//! the requests of a batch, and may poll. So the session begins only when all are there.

use std::sync::Arc;

use super::calls::{self, Bytes, SrdRequest};
use super::held::HeldPages;
use crate::backend::{Data, HeldRequests, Operation, Piece, RingFailure, SendRequest, Writer};
use crate::error::PostError;
use crate::sys::{Errno, SrdFeatures, ibv_sge};

pub(crate) struct SendWriter {
    requests: Vec<SrdRequest>,
    elements: Vec<ibv_sge>,
    /// The one that the next `ring` holds back, with its id there.
    to_hold: Option<(u64, SrdRequest)>,
    held: Arc<HeldPages>,
    features: SrdFeatures,
    empty_piece: Piece,
}

// SAFETY: rdma-core's objects are not tied to a thread, and the pointers are followed only under
// `&mut self`.
unsafe impl Send for SendWriter {}
// SAFETY: as above.
unsafe impl Sync for SendWriter {}

impl SendWriter {
    pub(super) fn new(held: Arc<HeldPages>, features: SrdFeatures, empty_piece: Piece) -> Self {
        let requests = Vec::with_capacity(1);
        Self { requests, elements: Vec::new(), to_hold: None, held, features, empty_piece }
    }

    pub(in crate::backend) fn hold_newest(&mut self, id: u64) {
        self.to_hold = self.requests.pop().map(|request| (id, request));
    }

    /// Not inlined, since every post has a branch that leads here.
    #[inline(never)]
    fn add(&mut self, mut request: SrdRequest, data: Data<'_>) -> Result<(), PostError> {
        if let Some(reason) = obstacle(&self.features, request.operation, data) {
            return Err(PostError::Unsupported { reason });
        }
        request.bytes = match data {
            _ if data.pieces() == 0 => Bytes::One(self.empty_piece.into()),
            Data::One(piece) | Data::List(&[piece]) => Bytes::One(piece.into()),
            Data::List(pieces) => {
                let first = self.elements.len();
                self.elements.extend(pieces.iter().map(|piece| ibv_sge::from(*piece)));
                Bytes::List { first, count: pieces.len() }
            }
            Data::Inline(bytes) => Bytes::Inline { start: bytes.as_ptr(), len: bytes.len() },
            Data::Window(_) => return Err(PostError::NotData),
        };
        self.requests.push(request);
        Ok(())
    }
}

// SAFETY: the requests reach libefa only in `ring`, which posts all of them or none.
unsafe impl Writer for SendWriter {
    type Request<'m> = SendRequest<'m>;

    #[inline(always)]
    unsafe fn write(
        &mut self,
        id: u64,
        request: SendRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError> {
        let SendRequest { operation, destination, data, .. } = request;
        let to = destination.ok_or(PostError::Driver(libc::EINVAL))?;
        let request = SrdRequest {
            id,
            operation,
            path: to.path.as_raw(),
            qp_num: to.qp_num,
            qkey: to.qkey,
            bytes: Bytes::List { first: 0, count: 0 },
        };
        self.add(request, data)?;
        keep(0);
        Ok(())
    }

    unsafe fn withdraw(&mut self) {
        self.requests.clear();
        self.elements.clear();
        self.to_hold = None;
    }

    unsafe fn ring(&mut self) -> Result<(), RingFailure> {
        let to_hold = self.to_hold.take();
        // SAFETY: passed on from the caller, and from that of `hold_newest`. The request is held
        // before the others are posted, since the poller may ask for it at once.
        let posted = self.held.qp().ok_or(Errno::FORKED).and_then(|qp| unsafe {
            if let Some((id, request)) = to_hold {
                self.held.hold(id, request);
            }
            calls::post(qp, &self.requests, &self.elements)
        });
        self.requests.clear();
        self.elements.clear();
        posted.map_err(|errno| {
            to_hold.inspect(|(id, _)| self.held.forget(*id));
            RingFailure { errno, taken: Some(0) }
        })
    }
}

/// Why a request cannot be carried out.
fn obstacle(features: &SrdFeatures, operation: Operation, data: Data<'_>) -> Option<&'static str> {
    let is_write = matches!(operation, Operation::Write(_) | Operation::WriteWithImm(..));
    Some(match operation {
        Operation::Send | Operation::SendWithImm(_) => return None,
        Operation::Read(_) if !features.reads => {
            "this EFA device has no RDMA read: use sends, or an instance type that has it"
        }
        _ if is_write && !features.writes && features.has_old_provider => {
            "libefa offers no RDMA write, which came in rdma-core 46: update rdma-core if it is \
             older, and check that the instance type has RDMA write"
        }
        _ if is_write && !features.writes => {
            "this EFA device, or its kernel driver, has no RDMA write: let the peer read, or use \
             an instance type that has it"
        }
        _ if matches!(data, Data::Inline(_)) => {
            "SRD has no inline RDMA write: write from a `Buffer` or a `Region`"
        }
        _ if data.pieces() > 1 => {
            "an SRD read or write takes one piece of local memory: post a request for each piece"
        }
        _ => return None,
    })
}
