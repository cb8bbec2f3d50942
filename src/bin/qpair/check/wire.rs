//! What differs between the transports, so that each trial is written once.

use qpair::{Access, Attrs, Buffer, Endpoint, Init, QKey, Qp, Rc, RemoteSlice, Request, Reset};
use qpair::{Rtr, Rts, Sqd, TransitionError, Transport, Uc, Ud};

use super::stop::Tried;

const OTHER_QKEY: u32 = 0x0c0f_fee0;

pub trait Wire: Transport + Sized {
    /// The attribute that the steps within a state change. Rights are granted and not taken
    /// back, so that traffic can prove the change.
    const CHANGED: &'static str;

    /// For RESET→INIT, ahead of one of the changes.
    fn before_change() -> Attrs<Reset, Init, Self>;
    fn change_in_init() -> qpair::Result<Attrs<Init, Init, Self>>;
    fn change_in_rts() -> qpair::Result<Attrs<Rts, Rts, Self>>;
    fn change_in_sqd() -> qpair::Result<Attrs<Sqd, Sqd, Self>>;

    fn enter_rtr(
        qp: Qp<Init, Self>,
        peer: &Endpoint,
    ) -> Result<Qp<Rtr, Self>, TransitionError<Self>>;

    /// Posts `message`: as a write with immediate data if there is a `target`, else as a send.
    fn post(
        qp: &mut Qp<Rts, Self>,
        tag: u64,
        message: Buffer,
        peer: &Endpoint,
        target: Option<RemoteSlice>,
    ) -> Tried;
}

macro_rules! changes {
    ($attrs:expr) => {
        fn change_in_init() -> qpair::Result<Attrs<Init, Init, Self>> {
            Ok($attrs)
        }

        fn change_in_rts() -> qpair::Result<Attrs<Rts, Rts, Self>> {
            Ok($attrs)
        }

        fn change_in_sqd() -> qpair::Result<Attrs<Sqd, Sqd, Self>> {
            Ok($attrs)
        }
    };
}

macro_rules! connected {
    ($($transport:ty),*) => {$(
        impl Wire for $transport {
            const CHANGED: &'static str = "qp_access_flags";

            fn before_change() -> Attrs<Reset, Init, Self> {
                Attrs::new().access(Access::NONE)
            }

            changes!(Attrs::new().access(Access::WRITE));

            fn enter_rtr(
                qp: Qp<Init, Self>,
                peer: &Endpoint,
            ) -> Result<Qp<Rtr, Self>, TransitionError<Self>> {
                qp.into_rtr(peer)
            }

            fn post(
                qp: &mut Qp<Rts, Self>,
                tag: u64,
                message: Buffer,
                _peer: &Endpoint,
                target: Option<RemoteSlice>,
            ) -> Tried {
                let request: Request<Self, Buffer> = match target {
                    Some(target) => Request::write_with_imm(message, target, 0),
                    None => Request::send(message),
                };
                Ok(qp.post(tag, request)?)
            }
        }
    )*};
}
connected!(Rc, Uc);

impl Wire for Ud {
    const CHANGED: &'static str = "qkey";

    fn before_change() -> Attrs<Reset, Init, Self> {
        Attrs::new()
    }

    changes!(Attrs::new().qkey(QKey::new(OTHER_QKEY)?));

    fn enter_rtr(
        qp: Qp<Init, Self>,
        _peer: &Endpoint,
    ) -> Result<Qp<Rtr, Self>, TransitionError<Self>> {
        qp.into_rtr()
    }

    fn post(
        qp: &mut Qp<Rts, Self>,
        tag: u64,
        message: Buffer,
        peer: &Endpoint,
        _target: Option<RemoteSlice>,
    ) -> Tried {
        let path: qpair::AddressHandle = qp.address_handle(peer)?;
        Ok(qp.post_send_to(tag, message, &path)?)
    }
}
