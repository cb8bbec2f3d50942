//! Attribute values that are checked when they are made.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::error::{Error, ErrorKind, Result};
use crate::values::text::{Quoted, is_noise};

/// The largest payload of one packet.
#[doc(alias = "ibv_mtu")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1,024 bytes.
    B1024,
    /// 2,048 bytes.
    B2048,
    /// 4,096 bytes.
    B4096,
}

impl Mtu {
    const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The MTU of exactly `bytes`.
    pub fn new(bytes: u32) -> Result<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes).ok_or_else(|| {
            Error::invalid(format!("an MTU is 256, 512, 1024, 2048 or 4096 bytes, not {bytes}"))
        })
    }

    /// Its size.
    #[inline]
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    pub(crate) fn at_most(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() <= bytes)
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| mtu as u32 == code)
    }
}

impl FromStr for Mtu {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let no_number = |_| Error::invalid(format!("{} is no number of bytes", Quoted(text)));
        Self::new(text.trim_matches(is_noise).parse().map_err(no_number)?)
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

macro_rules! bounded {
    ($($(#[$doc:meta])* $name:ident($int:ty) <= $max:literal, $what:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub(crate) $int);

        impl $name {
            #[doc = concat!("From its value in C, which is at most ", $max, ".")]
            pub fn new(value: $int) -> Result<Self> {
                if value > $max {
                    return Err(Error::invalid(format!("{} is at most {}, not {value}", $what, $max)));
                }
                Ok(Self(value))
            }

            /// Its value in C.
            pub fn get(self) -> $int {
                self.0
            }
        }
    )*};
}

bounded! {
    /// A packet sequence number, of 24 bits.
    Psn(u32) <= 16_777_215, "a PSN";
    /// How long RC waits for an acknowledgement: 4.096 µs times a power of two.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let timeout = qpair::AckTimeout::at_least(Duration::from_millis(50))?;
    /// assert_eq!(timeout.get(), 14);
    /// assert_eq!(timeout.duration(), Some(Duration::from_nanos(67_108_864)));
    /// # Ok::<(), qpair::Error>(())
    /// ```
    AckTimeout(u8) <= 31, "a timeout's code";
    /// How long a sender waits after "receiver not ready": one of 32 steps from 10 µs to 655 ms.
    #[doc(alias = "min_rnr_timer")]
    RnrTimer(u8) <= 31, "an RNR timer's code";
    /// How often RC sends again after a timeout.
    #[doc(alias = "retry_cnt")]
    RetryCount(u8) <= 7, "a retry count";
    /// How often RC sends again after "receiver not ready". 7 is [without end](Self::UNLIMITED).
    RnrRetry(u8) <= 7, "an RNR retry count";
}

/// Children that are forked from one parent have the same `RandomState`, so that is not enough.
fn random_bits() -> u32 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now())) as u32
}

impl Psn {
    /// An unpredictable one, so that packets of an earlier connection do not fit the next.
    pub fn random() -> Self {
        Self(random_bits() & 0xff_ffff)
    }
}

/// The shortest of `timers` that lasts `wanted`.
fn at_least<T>(
    wanted: Duration,
    timers: impl Iterator<Item = (Duration, T)>,
    longest: &str,
) -> Result<T> {
    let found = timers.filter(|(lasts, _)| *lasts >= wanted).min_by_key(|(lasts, _)| *lasts);
    let too_long = || Error::invalid(format!("{wanted:?} is over the longest {longest}"));
    found.map(|(_, timer)| timer).ok_or_else(too_long)
}

impl AckTimeout {
    /// Waits for ever.
    pub const NEVER: Self = Self(0);

    /// The shortest timeout that lasts `duration`.
    pub fn at_least(duration: Duration) -> Result<Self> {
        let all = (0..32).map(Self).filter_map(|timeout| Some((timeout.duration()?, timeout)));
        at_least(duration, all, "timeout, of 8796 s")
    }

    /// `None` for [`NEVER`](Self::NEVER).
    pub fn duration(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| Duration::from_nanos(4096 << self.0))
    }
}

impl RnrTimer {
    /// The shortest timer that lasts `duration`.
    pub fn at_least(duration: Duration) -> Result<Self> {
        let all = (0..32).map(Self).map(|timer| (timer.duration(), timer));
        at_least(duration, all, "RNR timer, of 655.36 ms")
    }

    /// How long it lasts.
    pub fn duration(self) -> Duration {
        // 10, 20, 30, 40, 60, 80, 120 µs and so on; code 0 follows code 31.
        Duration::from_micros(match self.0 {
            0 => 10 << 16,
            1 => 10,
            even if even % 2 == 0 => 10 << (even / 2),
            odd => 15 << (odd / 2),
        })
    }
}

impl RnrRetry {
    /// Tries until the peer posts a receive.
    pub const UNLIMITED: Self = Self(7);
}

/// A partition key. Two ports can talk if the low 15 bits are equal and at least one of the two has
/// the top bit, of a full member.
#[doc(alias = "pkey")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PKey(u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);
    const FULL: u16 = 0x8000;

    /// Refuses 0 and 0x8000, which name no partition.
    pub fn new(value: u16) -> Result<Self> {
        if value & !Self::FULL == 0 {
            return Err(Error::invalid(format!("P_Key {value:#06x} names no partition")));
        }
        Ok(Self(value))
    }

    /// Its value.
    pub fn get(self) -> u16 {
        self.0
    }

    pub(crate) fn partition(self) -> u16 {
        self.0 & !Self::FULL
    }

    /// Why the two cannot talk, if they cannot.
    pub(crate) fn conflict(self, other: Self) -> Option<&'static str> {
        if self.partition() != other.partition() {
            Some("they name different partitions")
        } else {
            ((self.0 | other.0) & Self::FULL == 0).then_some("both are limited members")
        }
    }
}

/// The key that a datagram must carry for a UD or SRD queue pair to take it.
#[doc(alias = "qkey")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct QKey(u32);

impl QKey {
    /// What UD queue pairs have unless another is set. It is the one that rdma_cm uses.
    #[doc(alias = "RDMA_UDP_QKEY")]
    pub const DEFAULT: Self = Self(0x0123_4567);

    /// An unpredictable one, so that what was sent to an earlier queue pair with the same number
    /// does not fit this one. An SRD queue pair gets one at each step from RESET to INIT.
    pub fn random() -> Self {
        Self(random_bits() >> 1)
    }

    /// Refuses a key with the top bit, which is privileged.
    pub fn new(value: u32) -> Result<Self> {
        if value >> 31 != 0 {
            let message = format!(
                "Q_Key {value:#010x} is privileged: keys with the top bit are kept for the kernel \
                 and management, and in a send that bit means \"use my own\". Choose a lower one"
            );
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(Self(value))
    }

    /// Its value.
    pub fn get(self) -> u32 {
        self.0
    }

    /// For what `get` has given.
    #[inline]
    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

macro_rules! shown_in_hex {
    ($($trait:ident for $name:ty, $format:literal;)*) => {$(
        impl fmt::$trait for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    )*};
}

shown_in_hex! {
    Display for PKey, "{:#06x}";
    Debug for PKey, "PKey({:#06x})";
    Display for QKey, "{:#010x}";
    Debug for QKey, "QKey({:#010x})";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timers_follow_the_specification() {
        let micros = |code| RnrTimer::new(code).unwrap().duration().as_micros();
        let found = [0, 1, 2, 3, 5, 12, 13, 31].map(micros);
        assert_eq!(found, [655_360, 10, 20, 30, 60, 640, 960, 491_520]);
    }

    #[test]
    fn timers_round_up_and_refuse_what_is_too_long() {
        for code in 0..32 {
            let timer = RnrTimer::new(code).unwrap();
            let shorter = timer.duration() - Duration::from_nanos(1);
            assert_eq!(RnrTimer::at_least(shorter).unwrap(), timer);
        }
        assert_eq!(AckTimeout::at_least(Duration::ZERO).unwrap().get(), 1);
        assert!(AckTimeout::at_least(Duration::from_secs(9000)).is_err());
        assert!(RnrTimer::at_least(Duration::from_secs(1)).is_err());
    }

    #[test]
    fn values_out_of_range_are_refused() {
        assert!(Psn::new(1 << 24).is_err() && Psn::new((1 << 24) - 1).is_ok());
        assert!(RetryCount::new(8).is_err() && RnrRetry::new(8).is_err());
        assert_eq!("2048".parse::<Mtu>().unwrap(), Mtu::B2048);
        assert!(Mtu::new(1500).is_err() && PKey::new(0x8000).is_err());
    }
}
