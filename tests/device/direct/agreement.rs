//! The same random requests through both back ends.
//!
//! `QPAIR_JUDGE_STEPS`, `QPAIR_JUDGE_LAPS` and `QPAIR_SEED` make a longer or another run.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::LazyLock;

use qpair::*;

use super::card::opcode::*;
use super::requests::{Dice, MEMORY, Subject};
use super::trial::{Shape, Transcript, Trial};
use super::{STEPPED, rig_of, with_settings};
use crate::support::*;

#[track_caller]
pub fn assert_agree<S: Debug + PartialEq>(of_libmlx5: &[S], direct: &[S], what: impl Debug) {
    let mut places = 0..of_libmlx5.len().max(direct.len());
    let Some(at) = places.find(|&at| of_libmlx5.get(at) != direct.get(at)) else { return };
    of_libmlx5[at.saturating_sub(12)..at].iter().for_each(|seen| eprintln!("   both: {seen:02x?}"));
    panic!(
        "they differ at {at}, with {what:?}\nlibmlx5: {:02x?}\n direct: {:02x?}",
        of_libmlx5.get(at),
        direct.get(at)
    );
}

/// One region, and its domain as each back end has it. An SRQ gets the back end of its domain.
static SHARED: LazyLock<(Region<Exposed>, [Pd; 2])> = LazyLock::new(|| {
    let rig = rig_of(Backend::Verbs, 1);
    let direct = rig.device.with_backend(Backend::Mlx5).unwrap();
    // SAFETY: the domain is of that device. A static is never dropped, so neither owner frees it.
    let same_pd = unsafe { Pd::from_raw(&direct, rig.pd.as_raw()) }.unwrap();
    (rig.exposed(MEMORY), [rig.pd, same_pd])
});

fn judge<T: Subject>(shape: Shape, stream: u64, run: impl Fn(&mut Trial<T>)) -> Transcript {
    let (memory, domains) = &*SHARED;
    let [of_libmlx5, direct] = domains.each_ref().map(|pd| {
        let mut trial = Trial::new(pd, memory, shape, Dice::new(stream));
        run(&mut trial);
        trial.finish()
    });
    assert_agree(&of_libmlx5.seen, &direct.seen, (T::KIND, shape, stream));
    direct
}

/// Gives the cases that came up.
fn judge_shapes<T: Subject>(steps: u64) -> BTreeSet<String> {
    let shape =
        |depth, pieces, inline, has_srq| Shape { depth, pieces, inline, has_srq, queue_pairs: 2 };
    let shapes = [
        shape(8, 3, 300, false),
        shape(16, 1, 60, false),
        shape(5, 14, 28, false),
        shape(1, 2, 0, false),
        shape(15, 3, 124, true),
        shape(6, 1, 12, true),
    ];
    // mlx5 has no SRQ for UC.
    let shapes = shapes.into_iter().filter(|shape| !shape.has_srq || T::KIND != TransportKind::Uc);
    let mut cases = BTreeSet::new();
    for (stream, shape) in (0..).zip(shapes) {
        // In rounds, so that a long run needs no long transcript.
        for round in 0..steps.div_ceil(ROUND) {
            let run =
                |trial: &mut Trial<T>| (0..steps.min(ROUND)).for_each(|_| trial.random_step());
            let transcript = judge(shape, round << 8 | stream, run);
            cases.extend(transcript.cases);
        }
    }
    cases
}

const ROUND: u64 = 3000;

#[track_caller]
fn assert_covers(cases: &BTreeSet<String>, expected: impl IntoIterator<Item = impl AsRef<str>>) {
    for case in expected {
        assert!(cases.contains(case.as_ref()), "{:?} is not among {cases:?}", case.as_ref());
    }
}

fn judge_transport<T: Subject>(opcodes: &[u8], other_cases: &[&str]) {
    with_settings(STEPPED, &[""], || {
        let cases = judge_shapes::<T>(setting("QPAIR_JUDGE_STEPS", ROUND));
        assert_covers(&cases, opcodes.iter().map(|opcode| format!("opcode {opcode:#04x}")));
        assert_covers(&cases, [8, 64, 128, 192, 256].map(|len| format!("a doorbell of {len}")));
        assert_covers(&cases, ["arming 0x00", "arming 0x11", "arming 0x20", "arming 0x31"]);
        assert_covers(&cases, ["segments wrap", "bytes wrap", "flags 0x00", "flags 0x0a"]);
        assert_covers(&cases, ["done", "LocalLength", "FlushRequested", "Discarded"]);
        assert_covers(&cases, other_cases);
    });
}

#[test]
fn on_rc() {
    needs!(StrictMlx5);
    let writes = [SEND, SEND_WITH_IMM, SEND_WITH_INVALIDATE, WRITE, WRITE_WITH_IMM];
    let others = [READ, COMPARE_SWAP, FETCH_ADD, KEY_UPDATE];
    let cases = ["a bind wraps", "flags 0x28", "flags 0x88", "RemoteAccess", "Flushed"];
    judge_transport::<Rc>(&[&writes[..], &others].concat(), &cases);
}

#[test]
fn on_uc() {
    needs!(StrictMlx5);
    let opcodes = [SEND, SEND_WITH_IMM, WRITE, WRITE_WITH_IMM, KEY_UPDATE];
    judge_transport::<Uc>(&opcodes, &["a bind wraps", "flags 0x28"]);
}

#[test]
fn on_ud() {
    needs!(StrictMlx5);
    judge_transport::<Ud>(&[SEND, SEND_WITH_IMM], &[]);
}

#[test]
fn on_inline_data_of_every_length() {
    fn check<T: Subject>() {
        let shape = Shape { depth: 2, pieces: 1, inline: 400, has_srq: false, queue_pairs: 1 };
        let transcript = judge::<T>(shape, 0, |trial| {
            trial.stock.may_fail = false;
            trial.send_each_inline_length();
        });
        assert!((1..=400).all(|len| transcript.inline_lengths.contains(&len)));
        assert_covers(&transcript.cases, ["bytes wrap"]);
    }
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        check::<Rc>();
        check::<Ud>();
    });
}

#[test]
fn with_the_settings_of_libmlx5() {
    needs!(StrictMlx5);
    let variants = [
        "MLX5_CQE_SIZE=128",
        "MLX5_SHUT_UP_BF=1",
        "MLX5_SHUT_UP_BF=0 MLX5_POST_SEND_PREFER_BF=0",
        "QPAIR_SIM_THREAD_DOMAINS=8",
    ];
    with_settings(STEPPED, &variants, || {
        let cases = &judge_shapes::<Rc>(300) | &judge_shapes::<Ud>(100);
        assert_eq!(cases.contains("a doorbell of 64"), setting("MLX5_SHUT_UP_BF", 0) == 0);
    });
}

/// With 128 laps, the CQ's index of 24 bits wraps as well.
#[test]
fn where_the_counters_wrap() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &[""], || {
        for has_srq in [false, true] {
            let shape = Shape { depth: 60, pieces: 3, inline: 100, has_srq, queue_pairs: 1 };
            let transcript = judge::<Rc>(shape, 0, |trial| {
                trial.skip((setting("QPAIR_JUDGE_LAPS", 1) << 16) - 70);
                trial.stock.may_fail = false;
                (0..600).for_each(|_| trial.random_step());
            });
            assert_covers(
                &transcript.cases,
                ["the send counter wraps", "the receive counter wraps"],
            );
        }
    });
}
