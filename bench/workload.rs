//! The work that every program does; `cost.c` has the same numbers.

use std::time::Duration;

/// Receives, and sends, in one round.
pub const BURST: usize = 16;
pub const SIZE: usize = 64;

/// Lets the device finish, so that one poll brings everything and no program pays for spinning.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(12));
}

/// The mode and the number of rounds.
pub fn arguments() -> (String, usize) {
    let argument = |index: usize| std::env::args().nth(index).expect("usage: PROGRAM MODE ROUNDS");
    (argument(1), argument(2).parse().expect("ROUNDS is a number"))
}
