//! Where the buffers of a connection's receives come from.

use std::sync::Arc;
use std::time::Duration;

use crate::service::driver::SharedReceives;
use crate::service::{Config, Driver};
use crate::{Buffer, Error, ErrorKind, Pool, Result};

const DEFAULT_MESSAGE_SIZE: usize = 4 << 10;
/// Between the looks at a pool that the program uses too, while nothing can be received.
pub(in crate::service) const RETRY_PAUSE: Duration = Duration::from_millis(2);

pub(super) enum Supply {
    Own(Pool),
    /// The user's `recv_pool`, and one buffer for when that has none.
    Shared(Pool, Reserve),
    /// The driver posts the receives. The reserve is for copies of the messages.
    Srq(Arc<SharedReceives>, Reserve),
    Released,
}

impl Supply {
    /// Also gives the buffers for the first receives.
    pub fn new(driver: &Driver, config: &Config) -> Result<(Self, Vec<Buffer>)> {
        let depth = config.recv_depth as usize;
        if let Some(srq) = driver.srq() {
            check_size(srq.pool(), config)?;
            let reserve = Reserve::new(srq.pool().count().max(depth));
            return Ok((Self::Srq(srq.clone(), reserve), Vec::new()));
        }
        let Some(pool) = &config.recv_pool else {
            let size = config.message_size.unwrap_or(DEFAULT_MESSAGE_SIZE).max(1);
            let pool = driver.alloc_pool(2 * depth, size)?;
            let receives = (0..depth).map_while(|_| pool.take()).collect();
            return Ok((Self::Own(pool), receives));
        };
        check_size(pool, config)?;
        // Idle connections keep their buffers posted, so one that began with too few might never
        // get any.
        let mut receives = Vec::from_iter((0..depth).map_while(|_| pool.take()));
        if receives.len() < depth {
            let message = format!(
                "`recv_pool` has {} of its {} buffers free, and each connection keeps {depth} \
                 posted. Make the pool larger, or lower `recv_depth`",
                receives.len(),
                pool.count()
            );
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let mut reserve = Reserve::new(1);
        if pool.available() == 0 {
            // As in `Pool::take_unless_last`.
            receives.pop();
            receives.extend(receives.is_empty().then(|| reserve.take(pool)).flatten());
        }
        Ok((Self::Shared(pool.clone(), reserve), receives))
    }
}

fn check_size(pool: &Pool, config: &Config) -> Result<()> {
    let Some(size) = config.message_size.filter(|size| *size > pool.buffer_size()) else {
        return Ok(());
    };
    let message = format!(
        "`message_size` is {size}, and the buffers of the pool that receives hold only {} bytes",
        pool.buffer_size()
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

/// Buffers of a connection's own, which are registered only when a shared pool has run short.
/// They stand in for those of that pool, which each call names as `shared`.
pub(super) struct Reserve {
    /// How many more it may register.
    allowance: usize,
    /// How many more calls are to find no buffer, after a registration has failed.
    respite: u32,
    pools: Vec<Pool>,
}

impl Reserve {
    fn new(allowance: usize) -> Self {
        Self { allowance, respite: 0, pools: Vec::new() }
    }

    pub fn has_buffers(&self) -> bool {
        !self.pools.is_empty()
    }

    pub fn take(&mut self, shared: &Pool) -> Option<Buffer> {
        self.pools.iter().find_map(Pool::take).or_else(|| self.grow(shared)?.take())
    }

    /// Puts a copy in the place of `buffer`, and gives the original.
    pub fn exchange(&mut self, shared: &Pool, buffer: &mut Buffer) -> Option<Buffer> {
        let mut copy = self.take(shared)?;
        copy.set(buffer).expect("both pools have one size");
        Some(std::mem::replace(buffer, copy))
    }

    pub fn allow(&mut self, more: usize) {
        self.allowance = self.allowance.max(more);
    }

    /// Doubles it. After a failure the caller waits as at the limit, and only a later call tries again.
    fn grow(&mut self, shared: &Pool) -> Option<&Pool> {
        const RESPITE: u32 = 50;
        let count = self.allowance.min(self.pools.iter().map(Pool::count).sum::<usize>().max(1));
        if count == 0 || self.respite > 0 {
            self.respite = self.respite.saturating_sub(1);
            return None;
        }
        let pool = shared.alloc_similar(count).inspect_err(|_| self.respite = RESPITE);
        self.pools.push(pool.ok()?);
        self.allowance -= count;
        self.pools.last()
    }
}
