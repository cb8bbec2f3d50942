//! INIT→RTR for code that is generic over the connectionless transports.

use crate::kinds::{Connectionless, Init, Mode, QpState, Rtr};
use crate::qp::{Attrs, Qp, TransitionError};

/// Gives `into_rtr` to code that knows only `T: Connectionless`. Sealed.
///
/// `Qp<Init, Ud>` and `Qp<Init, Srd>` have these methods without it. Rust allows no method for all
/// [`Connectionless`] transports beside the one of that name for all connected ones, so generic code
/// imports this trait.
///
/// ```
/// use qpair::transports::{Connectionless, ConnectionlessRtr};
/// use qpair::{Init, Qp, Result, Rts};
///
/// fn ready<T: Connectionless>(qp: Qp<Init, T>) -> Result<Qp<Rts, T>> {
///     Ok(qp.into_rtr()?.into_rts()?)
/// }
/// ```
pub trait ConnectionlessRtr<T: Connectionless, M: Mode>: Sealed {
    /// INIT→RTR, with no peer.
    fn into_rtr(self) -> Result<Qp<Rtr, T, M>, TransitionError<T, M>> {
        self.into_rtr_with(Attrs::new())
    }

    /// INIT→RTR with attributes.
    fn into_rtr_with(
        self,
        attrs: Attrs<Init, Rtr, T>,
    ) -> Result<Qp<Rtr, T, M>, TransitionError<T, M>>;
}

pub trait Sealed: Sized {}

impl<T: Connectionless, M: Mode> Sealed for Qp<Init, T, M> {}

impl<T: Connectionless, M: Mode> ConnectionlessRtr<T, M> for Qp<Init, T, M> {
    fn into_rtr_with(
        self,
        attrs: Attrs<Init, Rtr, T>,
    ) -> Result<Qp<Rtr, T, M>, TransitionError<T, M>> {
        self.step(|core| core.plain_step(QpState::Rtr, &attrs.settings))
    }
}
