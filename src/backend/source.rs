//! Taking completions out of a CQ, whichever back end it has.

use super::{ProviderCq, mlx5, verbs};
use crate::sys::{Errno, ibv_wc};

/// The right to take a CQ's completions. They are *fetched* several at a time, and then read and
/// spent one by one, with [`with_first`].
#[repr(u8)]
pub(crate) enum Source {
    Mlx5(mlx5::Source),
    Verbs(verbs::Source),
}

/// Gives `$body` with `$cqe` as the first fetched [`Cqe`](super::Cqe), or `None` if there is none.
/// It is a macro because each back end's completions have a type of their own.
macro_rules! with_first {
    ($source:expr, |$cqe:ident| $body:expr) => {
        match $source {
            $crate::backend::Source::Mlx5(source) => match source.first() {
                Some($cqe) => $body,
                None => None,
            },
            $crate::backend::Source::Verbs(source) => match source.first() {
                Some($cqe) => $body,
                None => None,
            },
        }
    };
}
pub(crate) use with_first;

impl Default for Source {
    /// A stand-in, for one that was moved elsewhere.
    fn default() -> Self {
        Self::Verbs(verbs::Source::new(Default::default()))
    }
}

impl Source {
    /// The most that one fetch brings.
    pub const BATCH: usize = 64;

    /// Fetches up to `most` completions, and gives their number. All earlier ones must be spent.
    #[inline]
    pub fn fetch(&mut self, cq: &ProviderCq, most: usize) -> Result<usize, Errno> {
        match self {
            Self::Mlx5(source) => source.fetch(most),
            Self::Verbs(source) => source.fetch(cq.handle(), most),
        }
    }

    /// Whether all that were fetched are spent.
    #[inline]
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Mlx5(source) => source.is_empty(),
            Self::Verbs(source) => source.is_empty(),
        }
    }

    /// Spends all that were fetched, for a CQ that has only raw queue pairs.
    #[inline]
    pub fn take_raw(&mut self) -> &[ibv_wc] {
        match self {
            Self::Mlx5(_) => &[],
            Self::Verbs(source) => source.take_all(),
        }
    }

    /// Asks for an event at the next completion. The CQ must have a channel.
    pub fn arm(&mut self, cq: &ProviderCq, solicited_only: bool) -> Result<(), Errno> {
        match self {
            Self::Mlx5(source) => source.arm(solicited_only),
            Self::Verbs(_) => cq.handle().request_event(solicited_only),
        }
    }
}
