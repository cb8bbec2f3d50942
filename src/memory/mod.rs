//! Memory, and who may touch it. `docs/safety.md` has the argument.

mod allocation;
mod buffer;
mod checks;
mod config;
mod device_memory;
mod exposed;
mod foreign;
mod headers;
mod pool;
mod posted;
mod raw;
mod read_only;
mod region;
mod registration;
mod source;
#[cfg(feature = "tokio")]
mod waiters;
mod window;

pub use allocation::Allocation;
pub use buffer::Buffer;
pub use config::MrConfig;
pub use device_memory::{Opaque, Opaque as DmaBuf};
pub use exposed::Exposed;
pub(crate) use headers::{GRH_LEN, RoutingHeader, RoutingHeaders};
pub use pool::Pool;
pub use posted::{Memory, SgList};
pub use read_only::ReadOnly;
pub use region::{Region, RegionKind};
pub use window::Window;
pub(crate) use window::WindowList;

/// The longest scatter/gather element. To mlx5 the next bit of the length means "inline".
pub(crate) const MAX_PIECE: usize = (1 << 31) - 1;

/// Has the manual's code compiled.
#[cfg(doctest)]
#[doc = include_str!("../../docs/gpu.md")]
struct GpuManual;
