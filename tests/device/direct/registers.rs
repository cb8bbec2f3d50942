//! More queue pairs than doorbell registers. The strict card ends the process if two threads meet in one.

use std::collections::HashSet;
use std::sync::Barrier;
use std::thread;

use qpair::*;

use super::card::{self, Doorbell};
use super::{STEPPED, drain, looped, with_settings};
use crate::support::*;

const VARIANTS: [&str; 2] = ["QPAIR_SIM_THREAD_DOMAINS=1024", "QPAIR_SIM_THREAD_DOMAINS=8"];

/// The register that a write from `qp` rings.
fn register_of(rig: &mut Rig, qp: &mut Qp<Rts>) -> (u32, u32) {
    while Doorbell::take().is_some() {}
    qp.post_write(0, (), rig.exposed(8).remote()).unwrap();
    card::step();
    rig.succeed::<1>();
    Doorbell::take().map(|doorbell| (doorbell.page, doorbell.offset & !Doorbell::HALF)).unwrap()
}

#[test]
fn threads_take_turns_in_shared_registers() {
    const THREADS: usize = 4;
    const QUEUE_PAIRS: usize = 12;
    needs!(StrictMlx5);
    with_settings(STEPPED, &VARIANTS, || {
        let device = Device::open_default().unwrap();
        let start = Barrier::new(THREADS + 1);
        let post = |backend: Backend| {
            let mut rig = Rig::on(device.with_backend(backend).unwrap(), 1024);
            let config = QpConfig::default().max_inline(200);
            let mut qps = [(); QUEUE_PAIRS].map(|()| looped::<Rc>(rig.init(config.clone())));
            let target = rig.exposed(200);
            start.wait();
            for round in 0..40 {
                let message = &pattern(240)[round..][..200];
                qps.iter_mut().for_each(|qp| qp.post_write(0, message, target.remote()).unwrap());
                card::step();
                let results = drain(&mut rig.cq);
                assert_eq!(
                    results.iter().filter(|done| done.result().is_ok()).count(),
                    QUEUE_PAIRS
                );
                assert_eq!(target.to_vec(), message);
            }
        };
        thread::scope(|scope| {
            (0..THREADS).for_each(|_| _ = scope.spawn(|| post(Backend::Mlx5)));
            post(Backend::Verbs);
        });
    });
}

#[test]
fn the_first_queue_pairs_have_registers_of_their_own_and_give_them_back() {
    needs!(StrictMlx5);
    with_settings(STEPPED, &VARIANTS, || {
        let mut of_libmlx5 = Rig::with_capacity(4096);
        let mut rig = Rig::on(of_libmlx5.device.with_backend(Backend::Mlx5).unwrap(), 4096);
        let registers = |rig: &mut Rig| {
            let mut qps = [(); 40].map(|()| looped::<Rc>(rig.init(QpConfig::default())));
            qps.each_mut().map(|qp| register_of(rig, qp))
        };
        let first = registers(&mut rig);
        let users = |register| first.iter().filter(|&other| other == register).count();
        assert!(first[..4].iter().all(|register| users(register) == 1), "{first:?}");
        assert_eq!(HashSet::from(registers(&mut rig)), HashSet::from(first));
        assert!(registers(&mut of_libmlx5).iter().all(|register| users(register) == 0));
    });
}
