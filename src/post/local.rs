//! The local side of a request: what can be posted, and which memory that names.
#![allow(unsafe_code)]

use super::staging::QueueOwner;
use crate::backend::{Data, Piece};
use crate::error::PostError;
use crate::memory::{Buffer, DmaBuf, Exposed, GRH_LEN, MAX_PIECE, Memory};
use crate::memory::{Region, RegionKind, SgList, Window};

/// Anything that a request can hold: memory that is [`Readable`] or [`Writable`], or a [`Window`].
///
/// A post takes the value, and the [`Completion`](crate::Completion) gives it back as a [`Memory`].
/// Other crates cannot implement this trait.
pub trait Postable: Local {
    /// What a refusal gives back: the value itself, or `()` for borrowed bytes.
    type Returned: Send + Sync + 'static;

    #[doc(hidden)]
    fn give_back(self) -> Self::Returned;

    /// What `give_back` gives, from what `hold` made.
    #[doc(hidden)]
    fn unhold(memory: Memory) -> Option<Self::Returned>;
}

/// Memory that the device can read, for sends and writes.
///
/// | Pass | To send |
/// |---|---|
/// | a [`Buffer`] | its bytes, up to its length |
/// | a [`Region`] or a slice of one | that range, which other requests may use at the same time |
/// | an [`SgList`] | several of those as one message |
/// | a `&[u8]` | a copy, made during the post (*inline*), of at most [`max_inline`](crate::QpConfig::max_inline) bytes |
/// | `()` | an empty message |
///
/// Other crates cannot implement this trait.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent",
    note = "move in a `Buffer`, a `Region` or an `SgList`, or pass a short `&[u8]` to send it inline"
)]
pub trait Readable: Postable {}

/// Memory that the device can write, for receives, reads and atomics.
///
/// That is a [`Buffer`], a [`Region`] that is not read-only, or an [`SgList`] of those. `()` has
/// room for nothing, which is enough for a receive that only takes immediate data. Other crates
/// cannot implement this trait.
#[diagnostic::on_unimplemented(
    message = "the device cannot write to `{Self}`",
    note = "move in a `Buffer`, a `Region<Exposed>` or an `SgList`"
)]
pub trait Writable: Postable + 'static {}

/// # Safety
/// What `gather` gives names only memory that the result of `hold` keeps alive and registered,
/// wherever that is moved, and to which no reference can be had meanwhile that the device's use
/// would conflict with. Inline bytes are borrowed for as long as `Self` may live. A window is one of
/// the queue's own queue pair, which alone could free it earlier.
pub unsafe trait Local: Sized {
    #[doc(hidden)]
    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError>;

    /// The form in which a slot keeps it.
    #[doc(hidden)]
    fn hold(self) -> Memory;

    #[doc(hidden)]
    const IS_WINDOW: bool = false;
}

/// What the device does with the local memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Read,
    /// Writes the bytes in use.
    Fill,
    /// Writes up to the capacity.
    Receive,
    Bind,
    Invalidate,
}

/// For which queue and which use memory is gathered.
#[allow(missing_debug_implementations, reason = "public only for the sealed traits")]
pub struct Gather<'m> {
    /// Room for a list, as long as the queue allows.
    list: &'m mut [Piece],
    owner: QueueOwner,
    usage: Use,
}

impl<'m> Gather<'m> {
    #[inline(always)]
    pub(super) fn new(list: &'m mut [Piece], owner: QueueOwner, usage: Use) -> Self {
        Self { list, owner, usage }
    }

    #[inline(always)]
    fn of_buffer(&self, buffer: &Buffer) -> Result<Piece, PostError> {
        buffer.piece(self.owner.pd, self.usage == Use::Receive).ok_or(PostError::ForeignPd)
    }

    #[inline(always)]
    fn of_region<K: RegionKind>(&self, region: &Region<K>) -> Result<Piece, PostError> {
        if !K::WRITABLE && self.usage != Use::Read {
            return Err(PostError::ReadOnlyMemory);
        }
        region.piece(self.owner.pd)
    }

    #[inline(never)]
    fn of_other(&self, memory: &Memory) -> Result<Piece, PostError> {
        self.of_memory(memory)
    }

    #[inline(always)]
    fn of_memory(&self, memory: &Memory) -> Result<Piece, PostError> {
        match memory {
            Memory::Buffer(buffer) => self.of_buffer(buffer),
            Memory::ReadOnly(region) => self.of_region(region),
            Memory::Exposed(region) => self.of_region(region),
            Memory::DmaBuf(region) => self.of_region(region),
            Memory::None => Ok(Piece::default()),
            Memory::List(_) | Memory::Window(_) => Err(PostError::NotData),
        }
    }
}

#[allow(missing_debug_implementations, reason = "public only for the sealed traits")]
#[derive(Clone, Copy)]
pub struct Gathered<'m> {
    pub(super) data: Data<'m>,
    /// The number of bytes.
    pub(super) len: u64,
}

impl Gathered<'_> {
    const NOTHING: Self = Self { data: Data::NONE, len: 0 };

    #[inline(always)]
    fn one(piece: Piece) -> Self {
        Self { data: Data::One(piece), len: piece.len.into() }
    }
}

/// A whole region, from which a page list takes its pieces.
#[derive(Clone, Copy)]
pub(super) struct LocalSpan {
    address: u64,
    len: u64,
    key: u32,
    is_writable: bool,
}

impl LocalSpan {
    #[inline]
    pub fn of<K: RegionKind>(region: &Region<K>, pd: usize) -> Result<Self, PostError> {
        Ok(Self {
            address: region.address(),
            len: region.len() as u64,
            key: region.local_key(pd)?,
            is_writable: K::WRITABLE,
        })
    }

    #[inline(always)]
    pub fn is_writable(self) -> bool {
        self.is_writable
    }

    pub fn len(self) -> u64 {
        self.len
    }

    /// `None` unless it is inside the region.
    #[inline(always)]
    pub fn piece(self, offset: usize, len: u32) -> Option<Piece> {
        let is_inside = (offset as u64).checked_add(len.into())? <= self.len;
        is_inside.then(|| Piece { address: self.address + offset as u64, len, key: self.key })
    }
}

// SAFETY: it keeps its slab, and has its piece of that alone.
unsafe impl Local for Buffer {
    #[inline(always)]
    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        how.of_buffer(self).map(Gathered::one)
    }

    #[inline]
    fn hold(self) -> Memory {
        Memory::Buffer(self)
    }
}

// SAFETY: it keeps its registration. The kinds that the device may write lend no references.
unsafe impl<K: RegionKind> Local for Region<K> {
    #[inline(always)]
    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        how.of_region(self).map(Gathered::one)
    }

    #[inline]
    fn hold(self) -> Memory {
        K::into_memory(self)
    }
}

// SAFETY: it owns its buffers and regions.
unsafe impl Local for SgList {
    #[inline(always)]
    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        /// Drivers add up a receive's pieces in 32 bits, some with a sign. No message is longer.
        const LONGEST_RECEIVE: u64 = (MAX_PIECE - GRH_LEN) as u64;
        let mut count = 0;
        let mut len = 0;
        for memory in self.iter() {
            let mut piece = match memory {
                // The usual piece, before the table of jumps that the others take.
                Memory::Buffer(buffer) => how.of_buffer(buffer),
                other => how.of_other(other),
            }?;
            if how.usage == Use::Receive {
                piece.len = u64::from(piece.len).min(LONGEST_RECEIVE - len) as u32;
            }
            if piece.len > 0 {
                let limit = how.list.len() as u32;
                *how.list.get_mut(count).ok_or(PostError::TooManySges { limit })? = piece;
                count += 1;
                len += u64::from(piece.len);
            }
        }
        Ok(Gathered { data: Data::List(&how.list[..count]), len })
    }

    #[inline]
    fn hold(self) -> Memory {
        Memory::List(self)
    }
}

// SAFETY: as for what it holds.
unsafe impl Local for Memory {
    #[inline(always)]
    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        match self {
            Self::List(list) => list.gather(how),
            other => how.of_memory(other).map(Gathered::one),
        }
    }

    #[inline]
    fn hold(self) -> Memory {
        self
    }
}

// SAFETY: it names nothing.
unsafe impl Local for () {
    #[inline(always)]
    fn gather<'m>(&'m self, _: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        Ok(Gathered::NOTHING)
    }

    #[inline]
    fn hold(self) -> Memory {
        Memory::None
    }
}

// SAFETY: `check_use` shows whose window it is, and the window keeps the range that it is to lend.
unsafe impl Local for Window {
    const IS_WINDOW: bool = true;

    fn gather<'m>(&'m self, how: Gather<'m>) -> Result<Gathered<'m>, PostError> {
        self.check_use(how.owner.qp_id, how.usage == Use::Invalidate)?;
        if how.usage != Use::Bind {
            return Ok(Gathered::NOTHING);
        }
        let binding = self.binding(how.owner.pd)?;
        self.publish_key();
        Ok(Gathered { data: Data::Window(binding), len: 0 })
    }

    fn hold(self) -> Memory {
        Memory::Window(self)
    }
}

impl Postable for Window {
    type Returned = Self;

    fn give_back(mut self) -> Self {
        self.want(None);
        self
    }

    fn unhold(memory: Memory) -> Option<Self> {
        if let Memory::Window(window) = memory { Some(window) } else { None }
    }
}

macro_rules! owned {
    ($([$($generics:tt)*] $type:ty = $unhold:expr;)*) => {$(
        impl<$($generics)*> Postable for $type {
            type Returned = Self;

            #[inline]
            fn give_back(self) -> Self {
                self
            }

            fn unhold(memory: Memory) -> Option<Self> {
                $unhold(memory)
            }
        }

        impl<$($generics)*> Readable for $type {}
    )*};
}

owned! {
    [] Buffer = Memory::into_buffer;
    [] SgList = |memory| if let Memory::List(list) = memory { Some(list) } else { None };
    [] Memory = Some;
    [] () = |_| Some(());
    [K: RegionKind] Region<K> = K::from_memory;
}

impl Writable for Buffer {}
impl Writable for SgList {}
impl Writable for Memory {}
impl Writable for () {}
impl Writable for Region<Exposed> {}
impl Writable for Region<DmaBuf> {}

macro_rules! inline {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: the bytes are behind a reference, and so outlive it.
        unsafe impl<$($generics)*> Local for $type {
            #[inline(always)]
            fn gather<'m>(&'m self, _: Gather<'m>) -> Result<Gathered<'m>, PostError> {
                let data = if self.is_empty() { Data::NONE } else { Data::Inline(&self[..]) };
                Ok(Gathered { data, len: self.len() as u64 })
            }

            #[inline]
            fn hold(self) -> Memory {
                Memory::None
            }
        }

        impl<$($generics)*> Postable for $type {
            type Returned = ();

            #[inline]
            fn give_back(self) {}

            fn unhold(_: Memory) -> Option<()> {
                Some(())
            }
        }

        impl<$($generics)*> Readable for $type {}
    )*};
}
inline!([] &[u8], [const N: usize] &[u8; N], [] &Vec<u8>);
