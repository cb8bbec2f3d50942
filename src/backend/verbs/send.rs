//! A send queue behind `ibv_post_send`.

use super::ProviderHabits;
use super::chain::{Chain, Places};
use crate::backend::{
    Binding, Data, Operation, Remote, RingFailure, SendFlags, SendRequest, Writer,
};
use crate::error::PostError;
use crate::sys::{self, ibv_send_wr, ibv_sge};

pub(crate) struct SendWriter {
    chain: Chain<ibv_send_wr>,
    allowed_flags: SendFlags,
}

impl SendWriter {
    pub fn new(qp: &sys::Qp, max_pieces: u32, habits: ProviderHabits) -> Self {
        let mut allowed_flags = SendFlags::all();
        allowed_flags.set(SendFlags::SOLICITED, !habits.refuses_solicited);
        let post = qp.parents().pd.parents().ops().post_send;
        Self { chain: Chain::new(qp.as_ptr(), post, max_pieces), allowed_flags }
    }
}

// SAFETY: the chain reaches the provider only in `ring`. A provider that fails names the first
// request that it did not take.
unsafe impl Writer for SendWriter {
    type Request<'m> = SendRequest<'m>;

    #[inline(always)]
    unsafe fn write(
        &mut self,
        id: u64,
        request: SendRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError> {
        let allowed = self.allowed_flags;
        self.chain.extend(
            1,
            #[inline(always)]
            |places| push(places, id, request, allowed),
        )?;
        keep(0);
        Ok(())
    }

    #[inline(always)]
    unsafe fn write_each<'m, I>(
        &mut self,
        items: &[I],
        mut make: impl FnMut(usize, &I) -> Result<(u64, Self::Request<'m>), PostError>,
    ) -> Result<(), PostError> {
        let allowed = self.allowed_flags;
        self.chain.extend(
            items.len(),
            #[inline(always)]
            |places| {
                for (index, item) in items.iter().enumerate() {
                    let (id, request) = make(index, item)?;
                    push(places, id, request, allowed)?;
                }
                Ok(())
            },
        )
    }

    #[inline(always)]
    unsafe fn signal_newest(&mut self) {
        // SAFETY: there is a request.
        unsafe { self.chain.newest() }.send_flags |= sys::IBV_SEND_SIGNALED;
    }

    unsafe fn withdraw(&mut self) {
        self.chain.clear();
    }

    #[inline(always)]
    unsafe fn ring(&mut self) -> Result<(), RingFailure> {
        // SAFETY: passed on from the caller.
        unsafe { self.chain.post() }
    }
}

#[inline(always)]
fn push(
    places: &mut Places<ibv_send_wr>,
    id: u64,
    request: SendRequest<'_>,
    allowed_flags: SendFlags,
) -> Result<(), PostError> {
    let SendRequest { operation, flags, destination, data } = request;
    if matches!(operation, Operation::Bind) != matches!(data, Data::Window(_)) {
        return Err(PostError::NotData);
    }
    places.push(
        data.pieces(),
        #[inline(always)]
        |wr, elements| {
            wr.wr_id = id;
            wr.send_flags = (flags & (allowed_flags | !SendFlags::SOLICITED)).bits();
            write_operation(wr, operation);
            if let Some(to) = destination {
                wr.wr.ud.ah = to.path.as_raw();
                wr.wr.ud.remote_qpn = to.qp_num;
                wr.wr.ud.remote_qkey = to.qkey;
            }
            write_data(wr, elements, data);
        },
    )
}

#[inline(always)]
fn write_operation(wr: &mut ibv_send_wr, operation: Operation) {
    use Operation::*;
    // An immediate is in network order, and a key in the host's.
    (wr.opcode, wr.__bindgen_anon_1.imm_data) = match operation {
        Send => (sys::IBV_WR_SEND, 0),
        SendWithImm(imm) => (sys::IBV_WR_SEND_WITH_IMM, imm.to_be()),
        SendWithInvalidate(key) => (sys::IBV_WR_SEND_WITH_INV, key),
        Write(_) => (sys::IBV_WR_RDMA_WRITE, 0),
        WriteWithImm(_, imm) => (sys::IBV_WR_RDMA_WRITE_WITH_IMM, imm.to_be()),
        Read(_) => (sys::IBV_WR_RDMA_READ, 0),
        CompareSwap { .. } => (sys::IBV_WR_ATOMIC_CMP_AND_SWP, 0),
        FetchAdd { .. } => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, 0),
        Bind => (sys::IBV_WR_BIND_MW, 0),
        Invalidate(key) => (sys::IBV_WR_LOCAL_INV, key),
    };
    match operation {
        Write(remote) | WriteWithImm(remote, _) | Read(remote) => {
            wr.wr.rdma.remote_addr = remote.address;
            wr.wr.rdma.rkey = remote.key;
        }
        CompareSwap { word, expected, new } => write_atomic(wr, word, expected, new),
        FetchAdd { word, add } => write_atomic(wr, word, add, 0),
        Send | SendWithImm(_) | SendWithInvalidate(_) | Bind | Invalidate(_) => {}
    }
}

#[inline(always)]
fn write_atomic(wr: &mut ibv_send_wr, word: Remote, compare_add: u64, swap: u64) {
    wr.wr.atomic.remote_addr = word.address;
    wr.wr.atomic.rkey = word.key;
    wr.wr.atomic.compare_add = compare_add;
    wr.wr.atomic.swap = swap;
}

#[inline(always)]
fn write_data(wr: &mut ibv_send_wr, elements: &mut [ibv_sge], data: Data<'_>) {
    match data {
        Data::One(piece) => elements[0] = piece.into(),
        Data::List(pieces) => {
            elements.iter_mut().zip(pieces).for_each(|(element, piece)| *element = (*piece).into());
        }
        Data::Inline(bytes) => {
            let addr = bytes.as_ptr().expose_provenance() as u64;
            elements[0] = ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
            wr.send_flags |= sys::IBV_SEND_INLINE;
        }
        Data::Window(Binding { window, next_key, region, address, len, access, .. }) => {
            wr.__bindgen_anon_2.bind_mw.mw = window;
            wr.__bindgen_anon_2.bind_mw.rkey = next_key;
            wr.__bindgen_anon_2.bind_mw.bind_info = sys::ibv_mw_bind_info {
                mr: region,
                addr: address,
                length: len,
                mw_access_flags: access.bits(),
            };
        }
    }
}
