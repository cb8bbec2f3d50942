//! Writes and reads, as a transfer engine makes them: each request takes a new slice of one large
//! region, and the slice is dropped with its result.

use harness::{DEPTH, Endless, HALF, SIZE, run_card};
use qpair::{Access, Allocation, Request};

use crate::rig::{DONE, config, looped, open};

macro_rules! transfer {
    ($burst:expr, $request:path) => {{
        let (pd, mut cq) = open(1)?;
        let region = pd.expose(Allocation::new(2 * HALF)?, Access::READ | Access::WRITE)?;
        let mut qp = looped(&pd, &cq, config())?;
        let remote = region.slice(HALF..)?.remote();
        let mut offset = 0;
        loop {
            post_sends!(qp, 0..$burst, |index| {
                let start = offset + index * SIZE;
                let end = offset + (index + 1) * SIZE;
                $request(region.slice(start..end)?, remote.slice(start as u64..end as u64)?)
            });
            run_card();
            for _ in 0..$burst {
                cq.poll()?.expect(DONE).result()?;
            }
            offset = (offset + DEPTH * SIZE) % HALF;
        }
    }};
}

pub fn write<const BATCH: bool>(burst: usize) -> Endless {
    transfer!(burst, Request::write)
}

pub fn read<const BATCH: bool>(burst: usize) -> Endless {
    transfer!(burst, Request::read)
}
