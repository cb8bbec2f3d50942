//! When to probe a silent peer, and when to give it up. It is told the time, by the real clock:
//! tokio's can be paused and skip ahead, and the device would not keep up.

use std::time::{Duration, Instant};

/// What a look at the link finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sign {
    /// Something has succeeded since the last look.
    Life,
    /// Nothing has, and the send queue is empty.
    Silence,
    /// A request is in flight that a live peer would answer at once.
    Unanswered,
    /// Nothing can be learned, as when a send may be waiting for the peer to receive.
    Inconclusive,
}

#[derive(Debug, PartialEq)]
pub(super) enum Reaction {
    Wait,
    Probe,
    GiveUp,
}

pub(super) struct Keepalive {
    interval: Duration,
    timeout: Duration,
    asked: Option<Instant>,
}

impl Keepalive {
    pub fn new(interval: Duration, timeout: Duration) -> Self {
        Self { interval, timeout, asked: None }
    }

    fn time_left(&self, now: Instant) -> Duration {
        self.asked.map_or(Duration::MAX, |asked| self.timeout.saturating_sub(now - asked))
    }

    /// Until the next look. Looking twice in each interval spares the data path a clock.
    pub fn pause(&self, now: Instant) -> Duration {
        self.time_left(now).min(self.interval / 2)
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.time_left(now).is_zero()
    }

    pub fn look(&mut self, now: Instant, sign: Sign) -> Reaction {
        match sign {
            Sign::Life | Sign::Inconclusive => self.asked = None,
            Sign::Unanswered if self.is_overdue(now) => return Reaction::GiveUp,
            Sign::Unanswered => _ = self.asked.get_or_insert(now),
            Sign::Silence => {
                self.asked = Some(now);
                return Reaction::Probe;
            }
        }
        Reaction::Wait
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The peer answers each probe after `delay`, until it dies.
        #[test]
        fn a_peer_is_given_up_in_time_and_only_if_dead(
            interval in 2..50u64, timeout in 1..50u64, delay in 0..50u64, death in 0..500u64,
        ) {
            let [interval, timeout, delay, death] =
                [interval, timeout, delay % timeout, death].map(Duration::from_secs);
            let mut keepalive = Keepalive::new(interval, timeout);
            let start = Instant::now();
            let mut now = start;
            let mut answer: Option<Instant> = None;
            loop {
                now += keepalive.pause(now);
                let sign = match answer.take_if(|due| *due <= now && *due < start + death) {
                    Some(_) => Sign::Life,
                    None if answer.is_some() => Sign::Unanswered,
                    None => Sign::Silence,
                };
                match keepalive.look(now, sign) {
                    Reaction::Wait => assert!(now - start < death + interval + timeout),
                    Reaction::Probe => answer = Some(now + delay),
                    Reaction::GiveUp => break,
                }
            }
            assert!((death..=death + interval + timeout).contains(&(now - start)));
        }
    }

    #[test]
    fn the_longest_settings_do_not_overflow() {
        let mut keepalive = Keepalive::new(Duration::MAX, Duration::MAX);
        let now = Instant::now();
        assert_eq!(keepalive.look(now, Sign::Silence), Reaction::Probe);
        assert_eq!(keepalive.look(now, Sign::Unanswered), Reaction::Wait);
        assert_eq!(keepalive.pause(now), Duration::MAX / 2);
    }
}
