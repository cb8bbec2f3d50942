//! One back end's run of random steps, and the transcript of all that could be seen of it.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use qpair::*;

use super::card::{self, BLOCK, Doorbell, QpRings, SrqRing, entry_len, word_at};
use super::differences::{self, OwnNumbers};
use super::drain;
use super::requests::{Dice, MEMORY, Poster, Stock, Subject, Windows};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub depth: u32,
    pub pieces: u32,
    pub inline: u32,
    pub has_srq: bool,
    /// Each is connected to itself. With an SRQ each has a CQ, so that entries come back in any order.
    pub queue_pairs: usize,
}

#[derive(Debug, PartialEq)]
pub enum Seen {
    Post(Result<(), PostError>),
    Records([u32; 2]),
    SrqRecord(u32),
    SendEntry(Vec<u8>),
    ReceiveEntry(Vec<u8>),
    Doorbell { changes_half: bool, len: usize, bytes: Vec<u8> },
    Arming(Vec<u8>),
    Result(String),
    Memory(Vec<u8>),
}

#[derive(Default)]
pub struct Transcript {
    pub seen: Vec<Seen>,
    /// The cases that came up, so that a test can tell that it is not idle.
    pub cases: BTreeSet<String>,
    pub inline_lengths: BTreeSet<usize>,
}

struct Lane<T: Subject> {
    windows: Windows,
    /// `None` only during a RESET.
    qp: Option<Qp<Rts, T>>,
    way: T::Way,
    rings: QpRings,
    own: OwnNumbers,
    /// The doorbell records when they were last read.
    records: [u32; 2],
    has_sent: bool,
    has_failed: bool,
}

pub struct Trial<T: Subject> {
    lanes: Vec<Lane<T>>,
    srq: Option<(Srq, SrqRing, u32)>,
    cqs: Vec<Cq>,
    shape: Shape,
    pub stock: Stock,
    /// Where each register was last written.
    last_offsets: HashMap<(u32, u32), u32>,
    transcript: Transcript,
}

impl<T: Subject> Trial<T> {
    pub fn new(pd: &Pd, memory: &Region<Exposed>, shape: Shape, dice: Dice) -> Self {
        let Shape { depth, pieces, inline, has_srq, queue_pairs } = shape;
        memory.write(0, &pattern(MEMORY)).unwrap();
        while Doorbell::take().is_some() {}
        let cq = |_| pd.device().create_cq(4 * depth * queue_pairs as u32).unwrap();
        let cqs: Vec<Cq> = (0..if has_srq { queue_pairs } else { 1 }).map(cq).collect();
        let srq =
            has_srq.then(|| pd.create_srq::<T>(SrqConfig::new(depth).max_sge(pieces)).unwrap());
        let config = QpConfig::default().send_depth(depth).max_send_sge(pieces).max_inline(inline);
        let config = match &srq {
            Some(srq) => config.srq(srq),
            None => config.recv_depth(depth).max_recv_sge(pieces),
        };
        let lane = |index: usize| {
            let qp = pd.create_qp::<T>(&cqs[index % cqs.len()], config.clone()).unwrap();
            let qp = T::start(qp.into_init().unwrap());
            let is_datagram = T::KIND == TransportKind::Ud;
            Lane {
                windows: Windows::default(),
                way: way(&qp, &qp),
                rings: QpRings::of(&qp),
                own: OwnNumbers { qp_num: qp.qp_num(), is_datagram, first_keys: Vec::new() },
                qp: Some(qp),
                records: [0; 2],
                has_sent: false,
                has_failed: false,
            }
        };
        let lanes: Vec<Lane<T>> = (0..queue_pairs).map(lane).collect();
        let info = lanes[0].qp.as_ref().unwrap().info();
        let memory = memory.clone();
        let stock = Stock { dice, memory, info, may_fail: true, tag: 0, inline_len: 0 };
        let srq = srq.map(|srq| (SrqRing::of(&srq), srq)).map(|(ring, srq)| (srq, ring, 0));
        let transcript = Transcript::default();
        Self { lanes, srq, cqs, shape, stock, last_offsets: HashMap::new(), transcript }
    }

    fn see(&mut self, seen: Seen) {
        self.transcript.seen.push(seen);
    }

    fn note(&mut self, case: impl Into<String>) {
        self.transcript.cases.insert(case.into());
    }

    fn qp(&mut self, lane: usize) -> &mut Qp<Rts, T> {
        self.lanes[lane].qp.as_mut().unwrap()
    }

    pub fn random_step(&mut self) {
        let lane = self.stock.dice.below(self.lanes.len());
        let cq = lane % self.cqs.len();
        let may_fail = self.stock.may_fail;
        match self.stock.dice.below(20) {
            0..=6 => self.post_sends(lane, None),
            7..=9 => {
                let count = self.stock.dice.below(6);
                self.post_sends(lane, Some(count));
            }
            10 | 11 => self.post_receives(lane),
            12..=14 => {
                if !(may_fail && self.stock.dice.one_in(10)) {
                    self.make_room_for_messages();
                }
                card::step();
            }
            15 | 16 => {
                let count = self.stock.dice.below(2 * self.shape.depth as usize);
                self.poll(cq, count);
            }
            17 => {
                self.poll(cq, usize::MAX);
                let is_solicited = self.stock.dice.one_in(3);
                let cq = &mut self.cqs[cq];
                if is_solicited { cq.arm_solicited() } else { cq.arm() }.unwrap();
            }
            _ if self.lanes[lane].has_failed || may_fail && self.stock.dice.one_in(20) => {
                self.reset(lane);
            }
            _ => _ = self.qp(lane).signal_sends(),
        }
        self.look();
    }

    /// A refused request does not end its batch.
    fn post_sends(&mut self, lane: usize, batch_len: Option<usize>) {
        let Lane { qp, way, windows, own, .. } = &mut self.lanes[lane];
        let qp = qp.as_mut().unwrap();
        if let Some(window) = windows.idle.is_empty().then(|| T::window(qp)).flatten() {
            // SAFETY: the window is alive, and its key follows two pointers in `struct ibv_mw`.
            own.first_keys
                .push(unsafe { window.as_raw().cast::<usize>().add(2).cast::<u32>().read() });
            windows.idle.push(window);
        }
        let mut poster =
            if batch_len.is_some() { Poster::Batch(qp.send_batch()) } else { Poster::Singly(qp) };
        for _ in 0..batch_len.unwrap_or(1) {
            self.transcript.seen.push(Seen::Post(self.stock.post_any(&mut poster, way, windows)));
        }
        if let (Poster::Batch(batch), false) = (poster, self.stock.dice.one_in(5)) {
            batch.submit().unwrap();
        }
    }

    fn post_receives(&mut self, lane: usize) {
        let Self { lanes, srq, stock, transcript, shape, .. } = self;
        let qp = lanes[lane].qp.as_mut().unwrap();
        let mut see = |posted: Result<(), Refused<Memory>>| {
            transcript.seen.push(Seen::Post(posted.map_err(|refused| *refused.reason())));
        };
        if stock.dice.one_in(2) {
            let room = stock.room(shape.pieces);
            return see(match srq {
                Some((srq, ..)) => srq.post_recv(stock.next_tag(), room),
                None => qp.post_recv(stock.next_tag(), room),
            });
        }
        let mut batch = srq.as_mut().map_or_else(|| qp.recv_batch(), |(srq, ..)| srq.recv_batch());
        for _ in 0..stock.dice.below(5) {
            see(batch.push(stock.next_tag(), stock.room(shape.pieces)));
        }
        if !stock.dice.one_in(5) {
            batch.submit().unwrap();
        }
    }

    /// Posts a receive for each send that is waiting, as far as the queues have room.
    fn make_room_for_messages(&mut self) {
        if !self.stock.may_fail {
            (0..self.cqs.len()).for_each(|cq| self.poll(cq, usize::MAX));
        }
        let sends = (0..self.lanes.len()).map(|lane| self.qp(lane).pending_sends());
        let sends: Vec<usize> = sends.collect();
        for lane in 0..self.lanes.len() {
            let wanted = if self.srq.is_some() { sends.iter().sum() } else { sends[lane] };
            while self.pending_receives(lane) < wanted.min(self.shape.depth as usize) {
                self.post_receives(lane);
            }
        }
        self.look();
    }

    fn pending_receives(&mut self, lane: usize) -> usize {
        self.qp(lane).pending_receives() + self.srq.as_ref().map_or(0, |(srq, ..)| srq.pending())
    }

    fn poll(&mut self, cq: usize, most: usize) {
        for _ in 0..most {
            let Some(done) = self.cqs[cq].poll().unwrap() else { return };
            let lane = self.lanes.iter_mut().find(|lane| lane.own.qp_num == done.qp_num()).unwrap();
            let result = lane.own.result(&done);
            let Windows { idle, ending } = &mut lane.windows;
            idle.extend(
                (ending.iter_mut().position(|window| window.take_back(&done).is_some()))
                    .map(|index| ending.remove(index)),
            );
            lane.has_failed |= done.result().is_err();
            if let (true, Memory::Window(window)) = (done.result().is_ok(), done.into_memory()) {
                idle.push(window);
            }
            self.note(result.split(' ').next().unwrap());
            self.see(Seen::Result(result));
        }
    }

    /// Its requests are flushed first, or else discarded.
    fn reset(&mut self, lane: usize) {
        let cq = lane % self.cqs.len();
        let mut qp = AnyQp::from(self.lanes[lane].qp.take().unwrap());
        if self.srq.is_some() || self.stock.dice.one_in(2) {
            qp.fail().unwrap();
            self.look();
            card::step();
        }
        // With an SRQ, RESET is refused until another thread has read "last WQE reached".
        let started = Instant::now();
        let qp = loop {
            self.poll(cq, usize::MAX);
            qp = match qp.into_reset() {
                Ok(qp) => break qp,
                Err(refused) if started.elapsed() < PATIENCE => refused.into_qp(),
                Err(refused) => panic!("{refused}"),
            };
            std::thread::yield_now();
        };
        self.poll(cq, usize::MAX);
        let lane = &mut self.lanes[lane];
        lane.windows = Windows::default();
        lane.qp = Some(T::start(qp.into_init().unwrap()));
        lane.records = [0; 2];
        lane.has_sent = false;
        lane.has_failed = false;
        self.see(Seen::Memory(self.stock.memory.to_vec()));
    }

    /// Records all that the card was told since the last look.
    fn look(&mut self) {
        let were_first: Vec<bool> = self.lanes.iter().map(|lane| !lane.has_sent).collect();
        (0..self.lanes.len()).for_each(|lane| self.look_at_queues(lane));
        if let Some((_, ring, record)) = &mut self.srq {
            let before = std::mem::replace(record, ring.record());
            for _ in 0..record.wrapping_sub(before) as u16 {
                let entry = self.lanes[0].own.srq_entry(ring.next_entry());
                self.transcript.seen.push(Seen::ReceiveEntry(entry));
            }
            self.transcript.seen.push(Seen::SrqRecord(*record));
            if *record < before {
                self.note("the receive counter wraps");
            }
        }
        while let Some(doorbell) = Doorbell::take() {
            self.look_at_doorbell(&doorbell, &were_first);
        }
    }

    fn look_at_queues(&mut self, lane: usize) {
        let Lane { rings, own, records, has_sent, .. } = &mut self.lanes[lane];
        let Transcript { seen, cases, inline_lengths } = &mut self.transcript;
        let mut note = |holds: bool, case: &str| _ = holds && cases.insert(case.into());
        let before = std::mem::replace(records, rings.records());
        seen.push(Seen::Records(*records));
        note(records[0] < before[0], "the receive counter wraps");
        note(records[1] < before[1], "the send counter wraps");
        for ahead in 0..records[0].wrapping_sub(before[0]) as u16 {
            let entry = rings.receive_entry(ahead.wrapping_add(before[0] as u16));
            seen.push(Seen::ReceiveEntry(own.receive_entry(entry)));
        }
        let mut counter = before[1] as u16;
        while counter != records[1] as u16 {
            let entry = rings.send_entry(counter);
            let room = rings.room_at(counter);
            let inline = own.inline_bytes(&entry);
            note(true, &format!("opcode {:#04x}", entry[3]));
            note(true, &format!("flags {:#04x}", entry[11]));
            note(entry.len() > room && inline.is_none(), "segments wrap");
            note(entry.len() > room && differences::is_bind(&entry), "a bind wraps");
            note(inline.as_ref().is_some_and(|it| it.start < room && room < it.end), "bytes wrap");
            inline_lengths.extend(inline.map(|bytes| bytes.len()));
            counter = counter.wrapping_add(entry.len().div_ceil(BLOCK) as u16);
            seen.push(Seen::SendEntry(own.send_entry(entry, !std::mem::replace(has_sent, true))));
        }
    }

    fn look_at_doorbell(&mut self, doorbell: &Doorbell, were_first: &[bool]) {
        if doorbell.offset == Doorbell::ARMING {
            self.note(format!("arming {:#04x}", doorbell.bytes()[0]));
            return self.see(Seen::Arming(differences::arming(doorbell)));
        }
        let register = (doorbell.page, doorbell.offset & !Doorbell::HALF);
        let changes_half =
            differences::half(doorbell, self.last_offsets.insert(register, doorbell.offset));
        let mut bytes = doorbell.bytes().to_vec();
        let len = bytes.len();
        let lane = self.lanes.iter().position(|lane| lane.own.qp_num == word_at(&bytes, 4) >> 8);
        let lane = lane.expect("a doorbell names its queue pair");
        let own = &self.lanes[lane].own;
        if len == 8 {
            own.remove_qp_num(&mut bytes, 4);
        } else {
            bytes.truncate(entry_len(&bytes));
            bytes = own.send_entry(bytes, were_first[lane]);
        }
        self.note(format!("a doorbell of {len}"));
        self.see(Seen::Doorbell { changes_half, len, bytes });
    }

    /// Three times each, so that they start at many places in the ring.
    pub fn send_each_inline_length(&mut self) {
        let bytes = pattern(self.shape.inline as usize + 3);
        for (len, start) in (1..=bytes.len() - 3).flat_map(|len| [0, 1, 2].map(|at| (len, at))) {
            let room = self.stock.memory.slice(start * bytes.len()..).unwrap();
            let request = T::outgoing(&mut self.stock, &self.lanes[0].way, &bytes[start..][..len]);
            let qp = self.qp(0);
            if qp.pending_receives() == 0 {
                qp.post_recv(1, room).unwrap();
            }
            qp.post(2, request).unwrap();
            self.look();
            card::step();
            self.poll(0, usize::MAX);
        }
    }

    /// Moves the first queue pair's counters on by `count` empty messages, of which only the results
    /// are checked. On RC each takes one block.
    pub fn skip(&mut self, count: u64) {
        let Lane { qp, way, rings, records, has_sent, .. } = &mut self.lanes[0];
        let qp = qp.as_mut().unwrap();
        for first in (0..count).step_by(self.shape.depth as usize) {
            let tags = first..count.min(first + u64::from(self.shape.depth));
            let mut batch = match &mut self.srq {
                Some((srq, ..)) => srq.recv_batch(),
                None => qp.recv_batch(),
            };
            tags.clone().for_each(|tag| batch.push(tag, ()).unwrap());
            batch.submit().unwrap();
            if let Some((_, ring, record)) = &mut self.srq {
                tags.clone().for_each(|_| _ = ring.next_entry());
                *record = ring.record();
            }
            let mut batch = qp.send_batch();
            tags.clone().for_each(|tag| batch.push(tag, way.send(())).unwrap());
            batch.submit().unwrap();
            card::step();
            Doorbell::take().unwrap();
            let results = drain(&mut self.cqs[0]);
            for kind in [RequestKind::Send, RequestKind::Recv] {
                let done =
                    results.iter().filter(|done| done.kind() == kind && done.result().is_ok());
                assert!(done.map(Completion::tag).eq(tags.clone()), "{tags:?}: {results:?}");
            }
        }
        *records = rings.records();
        *has_sent = true;
    }

    pub fn finish(mut self) -> Transcript {
        for lane in 0..self.lanes.len() {
            self.reset(lane);
            self.look();
        }
        self.transcript
    }
}
