//! Page lists, and many peers on one CQ.

use std::thread;

use harness::{DEPTH, Endless, HALF, SIZE, run_card, step_card, stopwatch_warm_up};
use qpair::{Access, Allocation, Cq, CqConfig, Device, Exposed, Page, PageList, Pd, Qp, Region};
use qpair::{Result, Rts};

use crate::rig::{DONE, config, looped, open};

const PEERS: usize = 2000;
const PEER_DEPTH: u32 = 256;
const COUNTED_CAPACITY: u32 = 4096;

fn expose(pd: &Pd) -> Result<Region<Exposed>> {
    Ok(pd.expose(Allocation::new(2 * HALF)?, Access::WRITE)?)
}

/// Builds and writes one list a round, from the first half of `region` to the second.
fn write_lists(
    (mut qp, mut cq): (Qp<Rts>, Cq),
    region: &Region<Exposed>,
    burst: usize,
    run_card: impl Fn(),
) -> Result<std::convert::Infallible> {
    let remote = region.slice(HALF..)?.remote();
    let mut pages = vec![Page::new(0, 0, 0); burst];
    let mut offset = 0;
    loop {
        for (index, page) in pages.iter_mut().enumerate() {
            let start = offset + index * SIZE;
            *page = Page::new(start, start as u64, SIZE);
        }
        qp.post_pages(0, PageList::write(region.clone(), remote, &pages))?;
        run_card();
        cq.poll()?.expect(DONE).result()?;
        offset = (offset + DEPTH * SIZE) % HALF;
    }
}

pub fn pages(burst: usize) -> Endless {
    let (pd, cq) = open(1)?;
    Ok(write_lists((looped(&pd, &cq, config())?, cq), &expose(&pd)?, burst, || run_card())?)
}

/// As `pages`, while another thread does the same: with the same region if `SHARED`.
pub fn pages_beside_a_thread<const SHARED: bool>(burst: usize) -> Endless {
    let (pd, cq) = open(1)?;
    let region = expose(&pd)?;
    let its_cq = pd.device().create_cq(2 * DEPTH as u32)?;
    let its_region = if SHARED { region.clone() } else { expose(&pd)? };
    let its_queues = (looped(&pd, &its_cq, config())?, its_cq);
    thread::spawn(move || {
        let Err(error) = write_lists(its_queues, &its_region, burst, step_card);
        eprintln!("{error}");
        std::process::exit(1);
    });
    Ok(write_lists((looped(&pd, &cq, config())?, cq), &region, burst, || run_card())?)
}

/// Single writes, each round on the next of many deep queue pairs. Unless it is `COUNTED`, the CQ
/// has room for all their depths.
pub fn peers<const COUNTED: bool>(burst: usize) -> Endless {
    let device = Device::open_default()?;
    let pd = device.alloc_pd()?;
    let reserving = CqConfig::new(PEERS as u32 * PEER_DEPTH);
    let counting = CqConfig::new(COUNTED_CAPACITY).count_posts();
    let mut cq = device.create_cq_with(if COUNTED { counting } else { reserving })?;
    let deep = config().send_depth(PEER_DEPTH).recv_depth(0);
    let mut qps = (0..PEERS).map(|_| looped(&pd, &cq, deep.clone())).collect::<Result<Vec<_>>>()?;
    let region = expose(&pd)?;
    let remote = region.slice(HALF..)?.remote();
    stopwatch_warm_up(PEERS);
    loop {
        for qp in &mut qps {
            for index in 0..burst {
                qp.post_write(0, region.slice(index * SIZE..(index + 1) * SIZE)?, remote)?;
            }
            run_card();
            for _ in 0..burst {
                cq.poll()?.expect(DONE).result()?;
            }
        }
    }
}
