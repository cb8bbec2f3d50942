//! What two queue pairs tell each other.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::kinds::{Access, TransportKind};
use crate::values::encoding::{self, Fields, malformed};
use crate::values::{Gid, GidType, Mtu, PKey, Psn, QKey};

const WHAT: &str = "endpoint";
const TEXT_PREFIX: &str = "qpair";
const MAGIC: &[u8] = b"qpep";
const VERSION: u8 = 1;
const LEN: usize = 60;
const MAX_QP_NUM: u32 = 0xff_ffff;

/// A position in one of these is the value's code, less 1.
const TRANSPORTS: [TransportKind; 4] =
    [TransportKind::Rc, TransportKind::Uc, TransportKind::Ud, TransportKind::Srd];
const GID_TYPES: [GidType; 3] = [GidType::InfiniBand, GidType::RoceV1, GidType::RoceV2];

/// All that a peer needs to reach a queue pair, from [`Qp::endpoint`](crate::Qp::endpoint).
///
/// You can send it as [bytes](Self::to_bytes), as one line of text, or through serde, and every later
/// release will read all three. `docs/formats.md` has the layout.
///
/// ```
/// use qpair::{Endpoint, GidType, Psn, TransportKind};
///
/// // For a peer that sends its numbers in a form of its own.
/// let peer = Endpoint::new(TransportKind::Rc, 0x11, Psn::new(0x3a7)?)?
///     .with_gid("192.0.2.2".parse()?, GidType::RoceV2);
/// assert_eq!(peer.to_string().parse::<Endpoint>()?, peer);
/// # Ok::<(), qpair::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) transport: TransportKind,
    pub(crate) qp_num: u32,
    pub(crate) psn: Psn,
    pub(crate) lid: u16,
    pub(crate) gid: Gid,
    pub(crate) gid_type: GidType,
    /// A GID of the other IP family, so that one exchange is enough for a peer that has only that.
    pub(crate) other_gid: Option<Gid>,
    pub(crate) mtu: Mtu,
    pub(crate) pkey: PKey,
    pub(crate) qkey: QKey,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_depth: u8,
    pub(crate) access: Access,
}

macro_rules! getters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> $type {
            self.$name
        }
    )*};
}

impl Endpoint {
    /// Describes a peer that does not use this library. Add its [GID](Self::with_gid) on RoCE, or
    /// its [LID](Self::with_lid) on InfiniBand.
    ///
    /// It starts with an MTU of 1,024, read depths of 1, the default keys, and no access. Set
    /// what the peer really has: a wrong MTU or Q_Key fails only later, or silently. An SRD queue
    /// pair of this library has a random Q_Key, so send that along with its number.
    pub fn new(transport: TransportKind, qp_num: u32, psn: Psn) -> Result<Self> {
        if qp_num > MAX_QP_NUM {
            return Err(malformed(
                WHAT,
                format_args!("QP number {qp_num:#x} has more than 24 bits"),
            ));
        }
        Ok(Self::unaddressed(transport, qp_num, psn))
    }

    pub(crate) fn unaddressed(transport: TransportKind, qp_num: u32, psn: Psn) -> Self {
        Self {
            transport,
            qp_num,
            psn,
            lid: 0,
            gid: Gid::default(),
            gid_type: GidType::InfiniBand,
            other_gid: None,
            mtu: Mtu::B1024,
            pkey: PKey::DEFAULT,
            qkey: QKey::DEFAULT,
            initiator_depth: 1,
            responder_depth: 1,
            access: Access::NONE,
        }
    }

    /// Sets the peer's GID and its protocol, in place of any that it had.
    #[must_use]
    pub fn with_gid(self, gid: Gid, gid_type: GidType) -> Self {
        Self { gid, gid_type, other_gid: None, ..self }
    }

    /// Sets the peer's LID.
    #[must_use]
    pub fn with_lid(self, lid: u16) -> Self {
        Self { lid, ..self }
    }

    /// Sets the peer's largest MTU.
    #[must_use]
    pub fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// Sets the peer's P_Key.
    #[must_use]
    pub fn with_pkey(self, pkey: PKey) -> Self {
        Self { pkey, ..self }
    }

    /// Sets the peer's Q_Key.
    #[must_use]
    pub fn with_qkey(self, qkey: QKey) -> Self {
        Self { qkey, ..self }
    }

    /// Sets how many reads and atomics the peer issues at once, and how many it serves at once.
    #[must_use]
    pub fn with_read_depths(self, initiator_depth: u8, responder_depth: u8) -> Self {
        Self { initiator_depth, responder_depth, ..self }
    }

    /// Sets the operations that the peer's queue pair accepts.
    #[must_use]
    pub fn with_access(self, access: Access) -> Self {
        Self { access: access & Access::all(), ..self }
    }

    getters! {
        /// The transport.
        transport: TransportKind;
        /// The queue pair's number.
        qp_num: u32;
        /// The first sequence number that it sends.
        psn: Psn;
        /// Its port's LID, on InfiniBand.
        lid: u16;
        /// Its source address.
        gid: Gid;
        /// The protocol of that address.
        gid_type: GidType;
        /// The largest MTU that it can use.
        mtu: Mtu;
        /// Its partition.
        pkey: PKey;
        /// The key that datagrams to it must carry.
        qkey: QKey;
        /// The most reads and atomics that it has outstanding.
        initiator_depth: u8;
        /// The most reads and atomics that it serves at once.
        responder_depth: u8;
        /// The operations that its queue pair accepts.
        access: Access;
    }

    /// The versioned byte form. A later version may be longer, so send its length too.
    pub fn to_bytes(&self) -> Vec<u8> {
        fn code<T: PartialEq, const N: usize>(all: [T; N], value: T) -> u8 {
            all.iter().take_while(|known| **known != value).count() as u8 + 1
        }
        let transport = code(TRANSPORTS, self.transport);
        let gid_type = code(GID_TYPES, self.gid_type);
        [
            MAGIC,
            &[VERSION, transport, gid_type, self.mtu as u8],
            &self.qp_num.to_be_bytes(),
            &self.psn.get().to_be_bytes(),
            &self.lid.to_be_bytes(),
            &self.pkey.get().to_be_bytes(),
            &self.qkey.get().to_be_bytes(),
            &[self.initiator_depth, self.responder_depth, self.access.bits() as u8, 0],
            &self.gid.octets(),
            &self.other_gid.unwrap_or_default().octets(),
        ]
        .concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, in this release or an earlier one.
    ///
    /// # Errors
    /// [`Malformed`](crate::ErrorKind::Malformed), naming the field, or
    /// [`NewerVersion`](crate::ErrorKind::NewerVersion).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        fn decode<T: Copy, const N: usize>(field: &str, code: u8, all: [T; N]) -> Result<T> {
            let found = all.get(usize::from(code).wrapping_sub(1));
            found.copied().ok_or_else(|| malformed(WHAT, format_args!("{code} is no {field}")))
        }
        let invalid = |error: Error| malformed(WHAT, error);
        let mut fields = Fields::open(WHAT, bytes, MAGIC, VERSION, LEN)?;
        let transport = decode("transport", fields.u8(), TRANSPORTS)?;
        let gid_type = decode("GID type", fields.u8(), GID_TYPES)?;
        let mtu = Mtu::from_code(fields.u8().into());
        let mtu = mtu.ok_or_else(|| malformed(WHAT, "its MTU has an unknown code"))?;
        let numbered =
            Self::new(transport, fields.u32(), Psn::new(fields.u32()).map_err(invalid)?)?;
        let lid = fields.u16();
        let pkey = PKey::new(fields.u16()).map_err(invalid)?;
        let qkey = QKey::new(fields.u32()).map_err(invalid)?;
        let [initiator_depth, responder_depth, access, _reserved] = fields.take();
        let gid = Gid::from(fields.take());
        let other_gid = Gid::from(fields.take());
        Ok(Self {
            lid,
            gid,
            gid_type,
            other_gid: Some(other_gid).filter(|gid| !gid.is_zero()),
            mtu,
            pkey,
            qkey,
            initiator_depth,
            responder_depth,
            access: Access::from_bits_truncate(access.into()),
            ..numbered
        })
    }
}

/// One line, to be pasted or put in a file. `Debug` shows the fields.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        encoding::write_text(f, TEXT_PREFIX, &self.to_bytes())
    }
}

/// Reads that line. It ignores case, blanks, line breaks and quotes.
impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(&encoding::read_text(WHAT, TEXT_PREFIX, text)?)
    }
}

#[cfg(feature = "serde")]
encoding::serde_through_encoding!(Endpoint);
