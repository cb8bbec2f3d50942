//! The direct mlx5 back end, with libmlx5 as its judge.
//!
//! The simulated card could share a mistake with the back end. So the same requests go through both
//! back ends, and all that the card or the program can see of them must agree, apart from
//! [`differences`].

mod agreement;
mod card;
mod differences;
mod forged;
mod lives;
mod refusals;
mod registers;
mod requests;
mod trial;

use qpair::*;

use crate::support::*;

/// The card checks each doorbell, and runs only in [`card::step`], so that a run repeats exactly.
const STEPPED: &str = "QPAIR_SIM_DOORBELLS=strict QPAIR_SIM_STEP=1";

/// Runs `body` in a process of its own for each of `variants`, since libmlx5 and the simulator read
/// their settings once. Each variant and `common` are lists of `NAME=VALUE`. A test calls this once.
fn with_settings(common: &str, variants: &[&str], body: impl FnOnce()) {
    if process::is_rerun() {
        return body();
    }
    for variant in variants {
        let settings = common.split_whitespace().chain(variant.split_whitespace());
        process::rerun(|test| {
            test.env_remove("QPAIR_BACKEND").env_remove("QPAIR_SIM_FABRIC");
            test.envs(settings.map(|setting| setting.split_once('=').unwrap()))
        });
    }
}

fn rig_of(backend: Backend, capacity: u32) -> Rig {
    Rig::on(Device::open_default().unwrap().with_backend(backend).unwrap(), capacity)
}

fn looped<T: Link>(qp: Qp<Init, T>) -> Qp<Rts, T> {
    let itself = qp.endpoint();
    ready(qp, &itself)
}

fn drain(cq: &mut Cq) -> Vec<Completion> {
    std::iter::from_fn(|| cq.poll().unwrap()).collect()
}
