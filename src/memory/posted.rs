//! The memory of a posted request, in the form in which its slot keeps it and gives it back.

use std::ops::{Deref, DerefMut};

use crate::memory::{Buffer, Exposed, Opaque, ReadOnly, Region, Window};

/// What a request held, as [`Completion::into_memory`](crate::Completion::into_memory) gives it
/// back. Match on it to get the value that you posted, or post it again as it is.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Memory {
    /// Nothing: an inline or empty message.
    #[default]
    None,
    /// A buffer.
    Buffer(Buffer),
    /// A range of a read-only region.
    ReadOnly(Region<ReadOnly>),
    /// A range of an exposed region.
    Exposed(Region<Exposed>),
    /// A range of device memory, from a dma-buf or a pointer.
    DmaBuf(Region<Opaque>),
    /// A scatter/gather list.
    List(SgList),
    /// The window of a bind or an invalidation.
    Window(Window),
}

macro_rules! memory_from {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Memory {
            #[inline]
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }
    )*};
}
memory_from!(Buffer(Buffer), List(SgList));
memory_from!(ReadOnly(Region<ReadOnly>), Exposed(Region<Exposed>), DmaBuf(Region<Opaque>));

impl Memory {
    /// All that a range of a region owns.
    #[inline(always)]
    pub(crate) fn into_registration(self) -> Option<impl Sized> {
        match self {
            Self::ReadOnly(region) => Some(region.registration),
            Self::Exposed(region) => Some(region.registration),
            Self::DmaBuf(region) => Some(region.registration),
            _ => None,
        }
    }

    /// The buffer, if that is what this is.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            _ => None,
        }
    }
}

/// Buffers and ranges of regions that make up one message. It derefs to a `Vec` of them.
///
/// The list itself comes back with the completion; reuse it, and posting allocates nothing. A
/// receive fills the pieces in order, and sets the length of each buffer among them.
///
/// ```
/// # use qpair::*;
/// # let pd = Device::open_default()?.alloc_pd()?;
/// let body = pd.register_read_only(Allocation::new(4096)?, Access::NONE)?;
/// let message = SgList::new().with(pd.alloc_from(b"header")?).with(body.slice(..100)?);
/// assert_eq!(message.len(), 2);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("sg_list", "ibv_sge"))]
#[derive(Debug, Default)]
pub struct SgList(Vec<Memory>);

impl SgList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// The list with `piece` at its end.
    #[must_use]
    pub fn with(mut self, piece: impl Into<Memory>) -> Self {
        self.push(piece.into());
        self
    }

    pub(crate) fn set_received(pieces: &mut [Memory], mut left: u32) {
        for piece in pieces {
            let room = match piece {
                Memory::Buffer(buffer) => {
                    buffer.set_received(left);
                    buffer.capacity()
                }
                Memory::Exposed(region) => region.len(),
                Memory::DmaBuf(region) => region.len(),
                _ => 0,
            };
            left = left.saturating_sub(room as u32);
        }
    }
}

impl Deref for SgList {
    type Target = Vec<Memory>;

    fn deref(&self) -> &Vec<Memory> {
        &self.0
    }
}

impl DerefMut for SgList {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<Memory> {
        &mut self.0
    }
}

impl<M: Into<Memory>> FromIterator<M> for SgList {
    fn from_iter<I: IntoIterator<Item = M>>(pieces: I) -> Self {
        Self(pieces.into_iter().map(Into::into).collect())
    }
}
