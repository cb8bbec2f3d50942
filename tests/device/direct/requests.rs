//! Seeded random requests of every kind.

use std::sync::LazyLock;

use proptest::prelude::RngCore;
use proptest::test_runner::{RngAlgorithm, TestRng};
use qpair::*;

use crate::support::*;

pub const MEMORY: usize = 4096;
/// No message is longer, so that it fits a datagram.
const LONGEST: usize = 1000;

pub struct Dice(TestRng);

impl Dice {
    pub fn new(stream: u64) -> Self {
        let key = [setting("QPAIR_SEED", 1), stream, 0, 0].map(u64::to_le_bytes);
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, key.as_flattened()))
    }

    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn word(&mut self) -> u32 {
        self.0.next_u32()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }
}

pub enum Poster<'q, T: Transport> {
    Singly(&'q mut Qp<Rts, T>),
    Batch(SendBatch<'q, T>),
}

/// A queue pair's windows, other than those in flight.
#[derive(Default)]
pub struct Windows {
    pub idle: Vec<Window>,
    /// A send will invalidate these.
    pub ending: Vec<Window>,
}

/// What requests are drawn from.
pub struct Stock {
    pub dice: Dice,
    /// Every request's local and remote memory is in here.
    pub memory: Region<Exposed>,
    pub info: QpInfo,
    pub may_fail: bool,
    pub tag: u64,
    pub inline_len: usize,
}

pub type Posted = Result<(), PostError>;

impl Stock {
    pub fn next_tag(&mut self) -> u64 {
        self.tag += 1;
        self.tag
    }

    fn piece(&mut self, len: usize) -> Region<Exposed> {
        let start = self.dice.below(MEMORY - len);
        self.memory.slice(start..start + len).unwrap()
    }

    fn word(&mut self) -> Region<Exposed> {
        let start = 8 * self.dice.below(MEMORY / 8);
        self.memory.slice(start..start + 8).unwrap()
    }

    /// Now and then a list has an empty piece, or one too many.
    fn pieces(&mut self, most: u32, len: impl Fn(&mut Dice) -> usize) -> Memory {
        if self.dice.one_in(2) {
            let len = len(&mut self.dice);
            return self.piece(len).into();
        }
        let mut list = SgList::new();
        for index in 0..1 + self.dice.below(most as usize + 1) {
            let len = if index > 0 && self.dice.one_in(8) { 0 } else { len(&mut self.dice) };
            list = list.with(self.piece(len));
        }
        list.into()
    }

    fn message(&mut self) -> Memory {
        let most = self.info.max_send_sge;
        self.pieces(most, |dice| dice.below(LONGEST / (most as usize + 1)))
    }

    pub fn room(&mut self, most_pieces: u32) -> Memory {
        match self.may_fail && self.dice.one_in(60) {
            true => self.pieces(most_pieces, |dice| dice.below(3)),
            false => self.pieces(most_pieces, |dice| LONGEST + dice.below(50)),
        }
    }

    /// Now and then the peer will refuse it.
    fn remote(&mut self) -> RemoteSlice {
        let real = self.piece(LONGEST).remote();
        let key = real.key() ^ u32::from(self.may_fail && self.dice.one_in(100));
        RemoteSlice::new(real.address(), real.len(), key, real.access()).unwrap()
    }

    fn post<T: Subject, M: Postable + 'static>(
        &mut self,
        poster: &mut Poster<T>,
        mut request: Request<T, M>,
    ) -> Posted {
        if self.dice.one_in(4) {
            request = request.solicited();
        }
        if self.dice.one_in(6) {
            request = request.signaled();
        }
        if self.dice.one_in(4) {
            request = T::fenced(request);
        }
        let posted = match poster {
            Poster::Singly(qp) => qp.post(self.next_tag(), request),
            Poster::Batch(batch) => batch.push(self.next_tag(), request),
        };
        posted.map_err(|refused| *refused.reason())
    }

    fn post_copied<T: Subject, M: Readable + Postable<Returned = ()> + 'static>(
        &mut self,
        poster: &mut Poster<T>,
        way: &T::Way,
        memory: M,
    ) -> Posted {
        let request = T::outgoing(self, way, memory);
        let request = if self.dice.one_in(2) { request.unsignaled() } else { request };
        self.post(poster, request)
    }

    pub fn post_any<T: Subject>(
        &mut self,
        poster: &mut Poster<T>,
        way: &T::Way,
        windows: &mut Windows,
    ) -> Posted {
        static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(2 * LONGEST));
        match self.dice.below(10) {
            0 => self.post_copied(poster, way, ()),
            // Each length in turn, and then one that is too long.
            1..=4 => {
                self.inline_len = (self.inline_len + 1) % (self.info.max_inline as usize + 2);
                let bytes = &BYTES[self.dice.below(LONGEST)..][..self.inline_len];
                self.post_copied(poster, way, bytes)
            }
            5..=7 if T::KIND != TransportKind::Ud => T::post_other(self, poster, windows),
            _ => {
                let message = self.message();
                let request = T::outgoing(self, way, message);
                self.post(poster, request)
            }
        }
    }

    fn send_or_write<T: Connected, M: Readable>(&mut self, memory: M) -> Request<T, M> {
        match self.dice.below(4) {
            0 => Request::send(memory),
            1 => Request::send_with_imm(memory, self.dice.word()),
            2 => Request::write(memory, self.remote()),
            _ => Request::write_with_imm(memory, self.remote(), self.dice.word()),
        }
    }

    fn post_window<T: Subject + Connected>(
        &mut self,
        poster: &mut Poster<T>,
        window: Window,
    ) -> Posted {
        if window.remote().is_some() {
            return self.post(poster, Request::invalidate(window));
        }
        let len = 1 + self.dice.below(LONGEST);
        let access = Access::from_bits_truncate(self.dice.word());
        let request = Request::bind(window, self.piece(len), access);
        self.post(poster, request)
    }

    fn pages(&mut self) -> Vec<Page> {
        let dice = &mut self.dice;
        let count = dice.below(6);
        let page = |_| Page::new(dice.below(3000), dice.below(900) as u64, dice.below(8) * 13);
        (0..count).map(page).collect()
    }

    fn page_write<'p, T: Connected>(&mut self, pages: &'p [Page]) -> PageList<'p, T, Exposed> {
        let region = self.memory.clone();
        match self.dice.below(3) {
            0 => PageList::write(region, self.remote(), pages),
            1 => PageList::write_with_imm(region, self.remote(), pages, self.dice.word()),
            _ => PageList::write_with_imm(region, self.remote(), pages, self.dice.word())
                .with_imm_on_each_page(self.dice.word()),
        }
    }

    fn post_pages<T: Transport>(
        &mut self,
        qp: &mut Qp<Rts, T>,
        list: PageList<T, Exposed>,
    ) -> Posted {
        // See `differences`.
        if self.may_fail {
            _ = qp.signal_sends();
        }
        qp.post_pages(self.next_tag(), list).map_err(|refused| *refused.reason())
    }
}

/// A transport, with the requests that it has.
pub trait Subject: Link {
    /// A request that takes `memory` to the peer.
    fn outgoing<M: Readable>(stock: &mut Stock, way: &Self::Way, memory: M) -> Request<Self, M>;

    fn post_other(_: &mut Stock, _: &mut Poster<Self>, _: &mut Windows) -> Posted {
        Ok(())
    }

    fn fenced<M: Postable>(request: Request<Self, M>) -> Request<Self, M> {
        request
    }

    fn window(_: &mut Qp<Rts, Self>) -> Option<Window> {
        None
    }

    fn start(qp: Qp<Init, Self>) -> Qp<Rts, Self> {
        super::looped(qp)
    }
}

impl Subject for Ud {
    fn outgoing<M: Readable>(stock: &mut Stock, to: &AddressHandle, memory: M) -> Request<Ud, M> {
        match stock.dice.one_in(2) {
            true => Request::send_to(memory, to),
            false => Request::send_to_with_imm(memory, to, stock.dice.word()),
        }
    }
}

impl Subject for Uc {
    fn outgoing<M: Readable>(stock: &mut Stock, _: &Self::Way, memory: M) -> Request<Uc, M> {
        stock.send_or_write(memory)
    }

    fn post_other(stock: &mut Stock, poster: &mut Poster<Uc>, windows: &mut Windows) -> Posted {
        if let (true, Poster::Singly(qp)) = (stock.dice.one_in(2), &mut *poster) {
            let pages = stock.pages();
            let list = stock.page_write(&pages);
            return stock.post_pages(qp, list);
        }
        windows.idle.pop().map_or(Ok(()), |window| stock.post_window(poster, window))
    }

    fn window(qp: &mut Qp<Rts, Uc>) -> Option<Window> {
        Some(qp.alloc_window().unwrap())
    }
}

impl Subject for Rc {
    fn outgoing<M: Readable>(stock: &mut Stock, _: &Self::Way, memory: M) -> Request<Rc, M> {
        stock.send_or_write(memory)
    }

    fn post_other(stock: &mut Stock, poster: &mut Poster<Rc>, windows: &mut Windows) -> Posted {
        let word = stock.word().remote();
        let request = match (stock.dice.below(8), &mut *poster) {
            (0, _) => Request::read(stock.message(), stock.remote()),
            (1, _) => Request::fetch_add(stock.word().into(), word, stock.dice.bits()),
            (2, _) => {
                let old = stock.word().into();
                Request::compare_swap(old, word, stock.dice.bits(), stock.dice.bits())
            }
            (3 | 4, Poster::Singly(qp)) => {
                let pages = stock.pages();
                let list = match stock.dice.one_in(4) {
                    true => PageList::read(stock.memory.clone(), stock.remote(), &pages),
                    false => stock.page_write(&pages),
                };
                return stock.post_pages(qp, list);
            }
            _ => {
                let Some(window) = windows.idle.pop() else { return Ok(()) };
                let Some(lent) = window.remote().filter(|_| stock.dice.one_in(2)) else {
                    return stock.post_window(poster, window);
                };
                windows.ending.push(window);
                Request::send_with_invalidate(stock.message(), lent)
            }
        };
        stock.post(poster, request)
    }

    fn fenced<M: Postable>(request: Request<Rc, M>) -> Request<Rc, M> {
        request.fenced()
    }

    fn window(qp: &mut Qp<Rts>) -> Option<Window> {
        Some(qp.alloc_window().unwrap())
    }

    /// With no retries, the clock plays no part.
    fn start(qp: Qp<Init>) -> Qp<Rts> {
        let itself = qp.endpoint();
        let attrs = Attrs::new().rnr_retry(RnrRetry::new(0).unwrap());
        qp.into_rtr(&itself).unwrap().into_rts_with(attrs).unwrap()
    }
}
