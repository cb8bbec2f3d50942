//! Two flows on a wire that delays messages and acknowledgements at random.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

struct TestChunk {
    bytes: Vec<u8>,
    capacity: usize,
}

impl Deref for TestChunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Chunk for TestChunk {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn clear(&mut self) {
        self.bytes.clear();
    }

    fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        assert!(self.bytes.len() <= self.capacity);
    }
}

type Carried = (Option<u32>, Option<TestChunk>);

/// A flow, its queue pair and its program. Byte `n` of each direction is `n % 251`.
struct TestEnd {
    flow: Flow<TestChunk>,
    window: usize,
    send_depth: usize,
    receives: VecDeque<TestChunk>,
    /// Posted, and not yet at the peer.
    on_the_wire: VecDeque<Carried>,
    /// At the peer, and not yet acknowledged.
    delivered: VecDeque<Option<TestChunk>>,
    /// In our CQ.
    arrived: VecDeque<(Option<u32>, TestChunk)>,
    written: usize,
    read: usize,
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Write(usize),
    Read(usize),
    Carry,
    Poll,
    Acknowledge,
}

impl TestEnd {
    fn new((message_size, window, send_depth): (u32, u32, u32)) -> Self {
        let buffers = (0..buffers_needed(window, send_depth))
            .map(|_| TestChunk { bytes: vec![0; 64], capacity: message_size as usize });
        let (flow, receives) = Flow::new(Hello { message_size, window }, send_depth, buffers);
        Self {
            flow,
            window: window as usize,
            send_depth: send_depth as usize,
            receives: receives.into(),
            on_the_wire: VecDeque::new(),
            delivered: VecDeque::new(),
            arrived: VecDeque::new(),
            written: 0,
            read: 0,
        }
    }

    fn in_send_queue(&self) -> usize {
        self.on_the_wire.len() + self.delivered.len()
    }

    fn post(&mut self) {
        while let Some(post) = self.flow.next_post(self.in_send_queue() < self.send_depth) {
            match post {
                Outbound::Receive(buffer) => self.receives.push_back(buffer),
                Outbound::Hello(hello) => self.on_the_wire.push_back((None, Some(hello))),
                Outbound::Message(header, data) => {
                    self.on_the_wire.push_back((Some(header.encode()), data));
                }
            }
            assert!(self.receives.len() + self.arrived.len() <= self.window + RESERVE as usize);
        }
    }

    /// Any breach of version 1's rules fails here, in `received`, or for want of a receive.
    fn make(&mut self, step: Move, peer: &mut Self) {
        match step {
            Move::Write(len) if self.flow.has_greeted() && self.flow.is_open() => {
                let bytes =
                    Vec::from_iter((self.written..self.written + len).map(|n| (n % 251) as u8));
                let was_writable = self.flow.is_writable();
                let taken = self.flow.write(&bytes);
                assert_eq!(taken > 0, was_writable);
                self.written += taken;
            }
            Move::Read(room) if !self.flow.is_abandoned => {
                let peeked = Vec::from_iter(self.flow.unread().flatten().copied().take(room));
                let mut bytes = Vec::new();
                let len = self.flow.read(room, |piece| bytes.extend_from_slice(piece));
                assert!(
                    bytes.iter().copied().eq((self.read..self.read + len).map(|n| (n % 251) as u8))
                );
                assert_eq!(bytes, peeked);
                self.read += len;
            }
            Move::Carry => {
                if let Some((imm, data)) = self.on_the_wire.pop_front() {
                    let mut receive = peer.receives.pop_front().expect("no send meets RNR");
                    receive.clear();
                    receive.append(data.as_deref().unwrap_or_default());
                    peer.arrived.push_back((imm, receive));
                    self.delivered.push_back(data);
                }
            }
            Move::Poll => {
                if let Some((imm, buffer)) = self.arrived.pop_front() {
                    self.flow.received(buffer, imm).unwrap();
                }
            }
            Move::Acknowledge => {
                self.delivered
                    .pop_front()
                    .into_iter()
                    .for_each(|data| self.flow.acknowledged(data));
            }
            _ => {}
        }
        self.post();
    }
}

type Pair = [TestEnd; 2];

fn make(pair: &mut Pair, side: usize, step: Move) {
    let [a, b] = pair;
    if side == 0 { a.make(step, b) } else { b.make(step, a) }
}

/// Runs the wire, and no program, until nothing is under way.
fn quiesce(pair: &mut Pair) {
    pair.iter_mut().for_each(TestEnd::post);
    while pair.iter().any(|end| end.in_send_queue() + end.arrived.len() > 0) {
        for step in [Move::Carry, Move::Poll, Move::Acknowledge] {
            (0..2).for_each(|side| make(pair, side, step));
        }
    }
}

fn read_everything(pair: &mut Pair, side: usize) {
    quiesce(pair);
    while pair[side].flow.unread().next().is_some() {
        make(pair, side, Move::Read(1000));
        quiesce(pair);
    }
}

/// The shapes of both ends, and the moves of each.
type Game = ([(u32, u32, u32); 2], Vec<(usize, Move)>);

fn a_pair_in_any_state() -> impl Strategy<Value = Game> {
    let shape = || (64..100u32, 1..18u32, 1..6u32);
    let step = prop_oneof![
        3 => (1..300usize).prop_map(Move::Write),
        1 => (1..150usize).prop_map(Move::Read),
        4 => Just(Move::Carry),
        4 => Just(Move::Poll),
        4 => Just(Move::Acknowledge),
    ];
    ([shape(), shape()], prop::collection::vec((0..2usize, step), 0..1200))
}

fn play((shapes, steps): Game) -> Pair {
    let mut pair = shapes.map(TestEnd::new);
    steps.into_iter().for_each(|(side, step)| make(&mut pair, side, step));
    quiesce(&mut pair);
    pair
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 40, ..ProptestConfig::default()
    })]

    #[test]
    fn every_byte_arrives_and_then_the_end(state in a_pair_in_any_state()) {
        let mut pair = play(state);
        for (writer, reader) in [(0, 1), (1, 0)] {
            pair[writer].flow.end();
            read_everything(&mut pair, reader);
            assert_eq!(pair[reader].read, pair[writer].written);
            assert!(pair[reader].flow.peer_has_ended() && pair[writer].flow.has_delivered_end());
        }
        assert!(pair.iter().all(|end| end.flow.farewell() == Farewell::Complete));
    }

    #[test]
    fn a_writer_waits_only_while_the_whole_window_is_unread(state in a_pair_in_any_state(), room in 1..200usize) {
        let mut pair = play(state);
        for _ in 0..40 {
            make(&mut pair, 0, Move::Write(150));
            make(&mut pair, 1, Move::Read(room));
            quiesce(&mut pair);
            let [writer, reader] = &pair;
            assert!(writer.flow.is_flushed() || reader.flow.unread().count() >= reader.window);
        }
    }

    #[test]
    fn a_dropped_stream_ends_cleanly_only_if_it_has_read_everything(state in a_pair_in_any_state(), reads: bool) {
        let mut pair = play(state);
        if reads {
            read_everything(&mut pair, 0);
        }
        let has_read_all = pair[0].read == pair[1].written;
        pair[0].flow.abandon();
        pair[0].flow.end();
        read_everything(&mut pair, 1);
        assert_eq!(pair[1].read, pair[0].written);
        assert_eq!(pair[1].flow.peer_has_ended(), has_read_all);
        let expected = if has_read_all { Farewell::AwaitingPeer } else { Farewell::Reset };
        assert_eq!(pair[0].flow.farewell(), expected);
    }

    #[test]
    fn a_dropped_stream_does_not_wait_for_a_peer_that_only_writes(state in a_pair_in_any_state()) {
        let mut pair = play(state);
        pair[0].flow.abandon();
        pair[0].flow.end();
        while pair[1].flow.is_writable() {
            make(&mut pair, 1, Move::Write(300));
            quiesce(&mut pair);
        }
        assert_eq!(pair[0].flow.farewell(), Farewell::Reset);
    }
}
