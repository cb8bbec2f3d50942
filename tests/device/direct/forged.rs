//! Completions that the simulated card never writes, put straight into both back ends' CQs.

use qpair::*;

use super::agreement::assert_agree;
use super::card::{self, CqRing, QpRings, SrqRing};
use super::differences::OwnNumbers;
use super::requests::{Dice, Subject};
use super::{STEPPED, drain, rig_of, with_settings};
use crate::support::*;

const REQUEST_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
const PAGE_FAULT: u8 = 0x93;

/// Plays the card for one queue pair.
struct Forger<T: Subject> {
    qp: Qp<Rts, T>,
    srq: Option<(Srq, SrqRing)>,
    rig: Rig,
    rings: QpRings,
    cq_ring: CqRing,
    /// A real completion, for the numbers by which libmlx5 and the back end find the queue pair.
    model: [u8; 64],
    written: u32,
    dice: Dice,
    results: Vec<String>,
}

impl<T: Subject> Forger<T> {
    fn new(backend: Backend, has_srq: bool) -> Self {
        let rig = rig_of(backend, 32);
        let srq = has_srq.then(|| rig.pd.create_srq::<T>(SrqConfig::new(7)).unwrap());
        let config = QpConfig::default().send_depth(16).recv_depth(8);
        let qp = T::start(rig.init(srq.iter().fold(config, |config, srq| config.srq(srq))));
        let mut forger = Self {
            rings: QpRings::of(&qp),
            cq_ring: CqRing::of(&rig.cq),
            srq: srq.map(|srq| (SrqRing::of(&srq), srq)).map(|(ring, srq)| (srq, ring)),
            qp,
            rig,
            model: [0; 64],
            written: 2,
            dice: Dice::new(0),
            results: Vec::new(),
        };
        forger.post_receive(0);
        forger.qp.post(0, way(&forger.qp, &forger.qp).send(())).unwrap();
        card::step();
        forger.rig.succeed::<2>();
        forger.model = forger.cq_ring.completion(0);
        forger
    }

    /// Gives the counter that its completion must have.
    fn post_receive(&mut self, tag: u64) -> u16 {
        let room = self.rig.pd.alloc(64).unwrap();
        let Some((srq, ring)) = &mut self.srq else {
            let counter = self.rings.records()[0] as u16;
            self.qp.post_recv(tag, room).unwrap();
            return counter;
        };
        srq.post_recv(tag, room).unwrap();
        let index = ring.head as u16;
        ring.next_entry();
        index
    }

    fn next_send(&self) -> u16 {
        self.rings.records()[1] as u16
    }

    /// Every byte that neither says whose it is nor is set by `fill` is random.
    fn forge(&mut self, opcode: u8, counter: u16, fill: impl FnOnce(&mut [u8; 64])) {
        let mut completion = [0; 64].map(|_| self.dice.word() as u8);
        for kept in [33..36, 57..60] {
            completion[kept.clone()].copy_from_slice(&self.model[kept]);
        }
        completion[60..62].copy_from_slice(&counter.to_be_bytes());
        completion[63] = opcode << 4;
        fill(&mut completion);
        self.cq_ring.forge(self.written, completion);
        self.written += 1;
    }

    fn fail(&mut self, opcode: u8, counter: u16, syndrome: u8) {
        self.forge(opcode, counter, |completion| {
            completion[54] ^= u8::from(completion[54] == PAGE_FAULT);
            completion[55] = syndrome;
        });
    }

    #[track_caller]
    fn collect(&mut self, count: usize) {
        let is_datagram = T::KIND == TransportKind::Ud;
        let own = OwnNumbers { qp_num: self.qp.qp_num(), is_datagram, first_keys: Vec::new() };
        let results = drain(&mut self.rig.cq);
        assert_eq!(results.len(), count, "{results:?} after {:?}", self.results.last());
        assert_eq!(self.cq_ring.consumer_index(), self.written);
        self.results.extend(results.iter().map(|done| own.result(done)));
    }
}

fn judge<T: Subject>(has_srq: bool, run: impl Fn(&mut Forger<T>)) -> Vec<String> {
    let [of_libmlx5, direct] = [Backend::Verbs, Backend::Mlx5].map(|backend| {
        let mut forger = Forger::new(backend, has_srq);
        run(&mut forger);
        forger.results
    });
    assert_agree(&of_libmlx5, &direct, (T::KIND, has_srq));
    direct
}

fn on_both_sizes(body: impl FnOnce()) {
    with_settings(STEPPED, &["MLX5_CQE_SIZE=64", "MLX5_CQE_SIZE=128"], body);
}

#[test]
fn every_syndrome_of_a_send_behind_unsignaled_ones() {
    needs!(StrictMlx5);
    on_both_sizes(|| {
        let results = judge::<Rc>(false, |forger| {
            for syndrome in 0..=u8::MAX {
                let unsignaled = forger.dice.below(3);
                for _ in 0..unsignaled {
                    forger.qp.post(1, Request::send(&[7; 60]).unsignaled()).unwrap();
                }
                let counter = forger.next_send();
                forger.qp.post_send(2, &pattern(forger.dice.below(60))).unwrap();
                forger.fail(REQUEST_FAILED, counter, syndrome);
                forger.collect(unsignaled + 1);
            }
        });
        let statuses = results.iter().map(|result| result.split(' ').next());
        // Success, the 13 syndromes that have a name, and the general error.
        assert_eq!(std::collections::HashSet::<_>::from_iter(statuses).len(), 15);
    });
}

#[test]
fn every_syndrome_of_a_page() {
    const FLUSHED: u8 = 5;
    needs!(StrictMlx5);
    on_both_sizes(|| {
        judge::<Rc>(false, |forger| {
            let region = forger.rig.exposed(8);
            for syndrome in 0..=u8::MAX {
                let unsignaled = forger.dice.below(3);
                for _ in 0..unsignaled {
                    forger.qp.post(2, Request::send(&[7; 60]).unsignaled()).unwrap();
                }
                let first = forger.next_send();
                let pages = [Page::new(0, 0, 8); 5];
                let list = PageList::write(region.clone(), region.remote(), &pages);
                forger.qp.post_pages(1, list).unwrap();
                let bad = forger.dice.below(5) as u16;
                forger.fail(REQUEST_FAILED, first + bad, syndrome);
                (bad + 1..5).for_each(|page| forger.fail(REQUEST_FAILED, first + page, FLUSHED));
                forger.collect(unsignaled + 1);
            }
        });
    });
}

#[test]
fn every_syndrome_of_a_receive() {
    fn check<T: Subject>(has_srq: bool) {
        judge::<T>(has_srq, |forger| {
            for syndromes in Vec::from_iter(0..=u8::MAX).chunks(4) {
                let mut counters: Vec<u16> = (0..4).map(|tag| forger.post_receive(tag)).collect();
                if has_srq {
                    counters.swap(0, forger.dice.below(4));
                }
                for (&counter, &syndrome) in counters.iter().zip(syndromes) {
                    forger.fail(RECEIVE_FAILED, counter, syndrome);
                }
                forger.collect(4);
            }
        });
    }
    needs!(StrictMlx5);
    on_both_sizes(|| {
        for has_srq in [false, true] {
            check::<Rc>(has_srq);
            check::<Ud>(has_srq);
        }
    });
}

/// No version of libmlx5 reads more of a receive's counter than that, so a card need not write it.
#[test]
fn a_receive_whose_counter_is_only_its_index_in_the_ring() {
    needs!(StrictMlx5);
    on_both_sizes(|| {
        judge::<Rc>(false, |forger| {
            for tag in 0..40 {
                let counter = forger.post_receive(tag);
                forger.fail(RECEIVE_FAILED, forger.rings.receive_index(counter), 5);
                forger.collect(1);
            }
        });
    });
}

#[test]
fn arrivals_with_any_sender_flags_and_immediate() {
    fn check<T: Subject>(opcodes: &[u8], header_len: usize) {
        judge::<T>(false, |forger| {
            for tag in 0..300 {
                let counter = forger.post_receive(tag);
                let opcode = opcodes[forger.dice.below(opcodes.len())];
                let len = (header_len + forger.dice.below(65)) as u32;
                forger.forge(opcode, counter, |it| it[44..48].copy_from_slice(&len.to_be_bytes()));
                forger.collect(1);
            }
        });
    }
    const WRITE_WITH_IMM: u8 = 1;
    const SEND: u8 = 2;
    const SEND_WITH_IMM: u8 = 3;
    needs!(StrictMlx5);
    on_both_sizes(|| {
        check::<Rc>(&[WRITE_WITH_IMM, SEND, SEND_WITH_IMM], 0);
        check::<Ud>(&[SEND, SEND_WITH_IMM], 40);
    });
}
