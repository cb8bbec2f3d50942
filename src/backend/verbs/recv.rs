//! A receive queue behind `ibv_post_recv` or `ibv_post_srq_recv`.

use super::ProviderHabits;
use super::chain::Chain;
use crate::backend::{Data, Piece, RecvRequest, RingFailure, Writer};
use crate::error::PostError;
use crate::sys::{self, ibv_recv_wr, ibv_sge};

pub(crate) struct RecvWriter {
    chain: Chain<ibv_recv_wr>,
    /// Longer pieces are cut to this. No message of such a device is nearly as long.
    longest_piece: u32,
    /// What a receive without bytes names, on a device that would lose one without pieces.
    stand_in: Option<Piece>,
}

impl RecvWriter {
    pub fn of_qp(
        qp: &sys::Qp,
        max_pieces: u32,
        habits: ProviderHabits,
        stand_in: Option<Piece>,
    ) -> Self {
        let post = qp.parents().pd.parents().ops().post_recv;
        let longest_piece =
            if habits.truncates_receive_lengths { u16::MAX.into() } else { u32::MAX };
        Self { chain: Chain::new(qp.as_ptr(), post, max_pieces), longest_piece, stand_in }
    }

    pub fn of_srq(srq: &sys::Srq, max_pieces: u32) -> Self {
        let post = srq.parents().0.parents().ops().post_srq_recv;
        let chain = Chain::new(srq.as_ptr(), post, max_pieces);
        Self { chain, longest_piece: u32::MAX, stand_in: None }
    }

    #[inline(always)]
    fn push(&mut self, id: u64, header: Option<Piece>, pieces: &[Piece]) -> Result<(), PostError> {
        let longest = self.longest_piece;
        let first = usize::from(header.is_some());
        self.chain.extend(
            1,
            #[inline(always)]
            |places| {
                places.push(
                    first + pieces.len(),
                    #[inline(always)]
                    |wr, elements| {
                        wr.wr_id = id;
                        if let Some(header) = header {
                            elements[0] = header.into();
                        }
                        for (element, piece) in elements[first..].iter_mut().zip(pieces) {
                            *element =
                                ibv_sge { length: piece.len.min(longest), ..(*piece).into() };
                        }
                    },
                )
            },
        )
    }
}

// SAFETY: as for `SendWriter`.
unsafe impl Writer for RecvWriter {
    type Request<'m> = RecvRequest<'m>;

    #[inline(always)]
    unsafe fn write(
        &mut self,
        id: u64,
        request: RecvRequest<'_>,
        keep: impl FnOnce(u16),
    ) -> Result<(), PostError> {
        match (request.header, request.data) {
            (header, Data::One(Piece { len: 0, .. }) | Data::List([])) => {
                self.push(id, header.or(self.stand_in), &[])
            }
            // Apart, so that each has a count that the compiler knows.
            (None, Data::One(piece)) => self.push(id, None, &[piece]),
            (Some(header), Data::One(piece)) => self.push(id, Some(header), &[piece]),
            (header, Data::List(pieces)) => self.push(id, header, pieces),
            (_, Data::Inline(_) | Data::Window(_)) => Err(PostError::NotData),
        }?;
        keep(0);
        Ok(())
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
