//! The habits of single providers, which docs/providers.md lists.
//!
//! The tests in `mlx5` and `efa` run on every device, and meet the habit on that provider's card.
//! The others imitate their provider over rxe.

#[cfg(feature = "cli")]
mod check;
mod completions;
mod efa;
mod efa_refusals;
mod efa_teardown;
mod imitated;
mod mlx5;
mod qedr;
mod resizing;
#[cfg(feature = "efa")]
mod srd;

use qpair::{Completion, Cq};

use crate::support::*;

const EFA_VENDOR: u32 = 0x1d0f;

fn is_efa() -> bool {
    facts().device.vendor_id == EFA_VENDOR
}

/// mlx4 and mthca share the vendor, but not these parts.
fn is_mlx5() -> bool {
    let device = &facts().device;
    matches!(device.vendor_id, 0x02c9 | 0x15b3)
        && matches!(device.vendor_part_id, 0x1011..=0x2fff | 0xa200..=0xa2ff)
}

/// The next `count` results, by tag.
fn results(cq: &mut Cq, count: usize) -> Vec<Completion> {
    let mut all: Vec<_> = (0..count).map(|_| cq.wait(PATIENCE).unwrap()).collect();
    all.sort_by_key(Completion::tag);
    all
}
