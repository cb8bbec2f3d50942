//! Two handshakes on a stream that delivers its bytes in any pieces, and may be cut anywhere.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::kinds::TransportKind;
use crate::values::Psn;

/// What its steps make is the QP number that it was told.
struct Party {
    handshake: StreamHandshake<u32>,
    duty: Duty<u32>,
    refusal: Option<String>,
    inbox: VecDeque<u8>,
    /// How many more bytes can reach it.
    until_cut: usize,
}

fn introduction(qp_num: u32) -> Introduction {
    let endpoint = Endpoint::unaddressed(TransportKind::Rc, qp_num, Psn(0));
    Introduction { endpoint, traffic_class: 7 }
}

impl Party {
    fn new(qp_num: u32, refusal: Option<String>, until_cut: usize) -> Self {
        let (handshake, duty) = StreamHandshake::start("it".into(), &introduction(qp_num));
        Self { handshake, duty, refusal, inbox: VecDeque::new(), until_cut }
    }

    fn outcome(&self) -> Option<Result<u32, &Error>> {
        let Duty::Finish(outcome) = &self.duty else { return None };
        Some(outcome.as_ref().copied().map_err(|failure| &failure.error))
    }

    fn act(&mut self, peer: &mut Self, piece: usize) {
        self.duty = match &self.duty {
            Duty::Write(bytes) => {
                peer.inbox.extend(bytes);
                self.handshake.written(Ok(()))
            }
            Duty::Read(_) if self.inbox.is_empty() && peer.outcome().is_none() => return,
            Duty::Read(most) => {
                let len = piece.min(*most).min(self.inbox.len()).min(self.until_cut);
                self.until_cut -= len;
                self.handshake.read(Ok(&Vec::from_iter(self.inbox.drain(..len))))
            }
            Duty::TakeSteps(told) => {
                assert_eq!(told.traffic_class, 7);
                let refusal = self.refusal.clone().map(|why| Error::invalid(why).into());
                self.handshake.stepped(refusal.map_or(Ok(told.endpoint.qp_num), Err))
            }
            Duty::Finish(_) => return,
        };
    }
}

/// Each turn names a party and the most that it reads.
fn run(a: &mut Party, b: &mut Party, turns: &[(bool, usize)]) {
    let fairly = [(true, 100), (false, 100)].into_iter().cycle().take(200);
    for (is_a, piece) in turns.iter().copied().chain(fairly) {
        if is_a { a.act(b, piece) } else { b.act(a, piece) }
    }
}

fn turns() -> impl Strategy<Value = Vec<(bool, usize)>> {
    prop::collection::vec((any::<bool>(), 1..20usize), 0..80)
}

fn refusal() -> impl Strategy<Value = Option<String>> {
    prop::option::of((1..1200usize).prop_map(|count| "→".repeat(count)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn both_agree_and_leave_the_stream_in_step(ours in refusal(), theirs in refusal(), turns in turns()) {
        let mut a = Party::new(1, ours, usize::MAX);
        let mut b = Party::new(2, theirs, usize::MAX);
        run(&mut a, &mut b, &turns);
        for (party, peer, peers_number) in [(&a, &b, 2), (&b, &a, 1)] {
            assert!(party.inbox.is_empty());
            match (party.outcome().unwrap(), &party.refusal, &peer.refusal) {
                (Ok(number), None, None) => assert_eq!(number, peers_number),
                (Err(error), Some(why), _) => assert_eq!(&error.to_string(), why),
                (Err(error), None, Some(_)) => {
                    assert_eq!(error.kind(), ErrorKind::Rejected);
                    assert!(error.to_string().ends_with("→\""), "{error}");
                }
                other => panic!("{other:?}"),
            }
        }
    }

    #[test]
    fn a_cut_anywhere_is_an_error(cut in 0..2 * HEADER + 60, turns in turns()) {
        let mut a = Party::new(1, None, cut);
        let mut b = Party::new(2, None, usize::MAX);
        run(&mut a, &mut b, &turns);
        assert_eq!(a.outcome().unwrap().unwrap_err().kind(), ErrorKind::PeerVanished);
        assert_eq!(b.outcome().unwrap().is_ok(), cut >= HEADER + 60);
    }

    #[test]
    fn a_changed_header_ends_it_without_a_wait(at in 0..6usize, byte: u8) {
        let mut hello = frame(HELLO, &introduction(2).to_bytes());
        prop_assume!(hello[at] != byte && (at, byte) != (5, REFUSED));
        hello[at] = byte;
        let mut a = Party::new(1, None, usize::MAX);
        let mut silent = Party::new(2, None, usize::MAX);
        a.inbox.extend(&hello[..=at]);
        (0..20).for_each(|_| a.act(&mut silent, 1));
        let kind = a.outcome().unwrap().unwrap_err().kind();
        assert!([ErrorKind::Malformed, ErrorKind::NewerVersion].contains(&kind));
    }
}

#[test]
fn a_peer_that_refused_and_left_is_heard_though_our_write_fails() {
    let (mut handshake, _) = StreamHandshake::<()>::start("it".into(), &introduction(1));
    handshake.written(Err(io::ErrorKind::BrokenPipe.into()));
    handshake.read(Ok(&frame(REFUSED, b"full")));
    let Duty::Finish(Err(failure)) = handshake.written(Err(io::ErrorKind::BrokenPipe.into()))
    else {
        panic!("it goes on");
    };
    assert!(failure.error.to_string().ends_with("saying: \"full\""));
}
