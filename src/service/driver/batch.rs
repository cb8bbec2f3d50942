//! The completions of one turn, sorted by connection, so that each connection is locked once.

use super::routes::Routes;
use crate::service::shielded;
use crate::{Completion, Cq, Memory, RequestKind, Result, Success};

/// The most completions in one turn, after which the other tasks run.
pub(super) const BATCH: usize = 64;
const NONE: u8 = u8::MAX;

/// What is needed of a request that succeeded. A whole `Completion` is slow to move.
pub(in crate::service) struct Done {
    pub kind: RequestKind,
    pub success: Success,
    pub memory: Memory,
}

/// Each connection's completions are a list, linked by their positions.
pub(super) struct Sorter {
    items: Box<[Done; BATCH]>,
    len: usize,
    next: [u8; BATCH],
    /// The place of each route that has a list, and where that starts.
    firsts: Vec<(usize, u8)>,
    /// Where the list of each place ends.
    lasts: Vec<u8>,
}

impl Sorter {
    pub fn new() -> Self {
        let empty =
            |_| Done { kind: RequestKind::Send, success: Success::default(), memory: Memory::None };
        let items = Box::new(std::array::from_fn(empty));
        let firsts = Vec::with_capacity(BATCH);
        Self { items, len: 0, next: [NONE; BATCH], firsts, lasts: Vec::new() }
    }

    /// Delivers `first` and what else `cq` has, up to `BATCH` in all. Gives how many that was.
    pub fn run(
        &mut self,
        first: Option<Completion>,
        cq: &mut Cq,
        routes: &Routes,
    ) -> Result<usize> {
        self.lasts.resize(routes.places(), NONE);
        let mut count = usize::from(first.map(|done| self.add(done, routes)).is_some());
        let mut outcome = Ok(());
        while count < BATCH {
            match cq.poll() {
                Ok(Some(done)) => self.add(done, routes),
                Ok(None) => break,
                // What came before the failure is still delivered.
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
            count += 1;
        }
        self.deliver(routes);
        outcome.map(|()| count)
    }

    #[inline(always)]
    fn add(&mut self, done: Completion, routes: &Routes) {
        let Some(place) = routes.place_of(&done) else { return discard(done) };
        let success = match done.result() {
            Ok(success) if success.invalidated_key().is_none() => success,
            _ => return self.deliver_whole(done, place, routes),
        };
        let at = self.len;
        self.len += 1;
        let item = &mut self.items[at];
        item.kind = done.kind();
        item.success = success;
        item.memory = done.into_memory();
        self.next[at] = NONE;
        match std::mem::replace(&mut self.lasts[place], at as u8) {
            NONE => self.firsts.push((place, at as u8)),
            before => self.next[usize::from(before)] = at as u8,
        }
    }

    #[cold]
    fn deliver_whole(&mut self, done: Completion, place: usize, routes: &Routes) {
        self.deliver(routes);
        routes.at(place).deliver_whole(done);
    }

    fn deliver(&mut self, routes: &Routes) {
        let Self { items, len, next, firsts, lasts } = self;
        for (place, at) in firsts.drain(..) {
            lasts[place] = NONE;
            routes.at(place).deliver(Run { items, next, at });
        }
        *len = 0;
    }
}

/// Its connection is gone, and its memory may have an owner.
#[cold]
fn discard(done: Completion) {
    shielded(|| drop(done));
}

/// One connection's completions, in the order of the CQ.
pub(in crate::service) struct Run<'b> {
    items: &'b mut [Done; BATCH],
    next: &'b [u8; BATCH],
    at: u8,
}

impl Run<'_> {
    /// The caller takes the memory of each.
    #[inline]
    pub fn next(&mut self) -> Option<&mut Done> {
        let at = usize::from(self.at);
        self.at = *self.next.get(at)?;
        self.items.get_mut(at)
    }
}
