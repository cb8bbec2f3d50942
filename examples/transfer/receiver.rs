//! The end whose cache is written. Its CPU takes no part in moving the pages.

use std::net::TcpListener;
use std::thread;
use std::time::Instant;

use qpair::{Access, Pd};

use crate::cache::{Cache, LISTS, Lists};
use crate::control::{Control, Message};
use crate::lane::Lane;
use crate::{PATIENCE, Result};

const MOST_LANES: u32 = 64;

/// Serves one sender after another, each with a new cache, until one has finished.
pub fn run(nics: &[Pd], listener: &TcpListener) -> Result<()> {
    loop {
        let mut control = Control::new(listener.accept()?.0)?;
        let cache = Cache::new(nics, Access::READ | Access::WRITE)?;
        let ending = serve(nics, &cache, &mut control);
        cache.free()?;
        match ending {
            Ok(Message::Finish) => return control.send(Message::Done),
            Ok(_) => control.send(Message::Done)?,
            Err(failure) => eprintln!("transfer: the receiver gave up on a sender: {failure}"),
        }
    }
}

/// Returns the order that ended the connection.
fn serve(nics: &[Pd], cache: &Cache, control: &mut Control) -> Result<Message> {
    let Message::Open(count @ 1..=MOST_LANES) = control.receive()? else {
        return Err(format!("the peer did not ask for 1 to {MOST_LANES} lanes").into());
    };
    let mut lanes = Vec::new();
    for nic in (0..nics.len()).cycle().take(count as usize) {
        let mut lane = Lane::connect(&nics[nic], &control.0)?;
        // Enough for its share of one transfer. An immediate's receive needs no memory.
        (0..LISTS.div_ceil(count as usize)).try_for_each(|_| lane.qp.post_recv(0, ()))?;
        // Each NIC has a key of its own for the same memory.
        control.send_key(cache.on_nic(nic).remote())?;
        lanes.push(lane);
    }

    let mut landed: Lists = 0;
    loop {
        match control.receive()? {
            Message::Check(lists) => {
                collect(&mut lanes, &mut landed, lists)?;
                cache.check(lists)?;
            }
            Message::Clear => {
                cache.clear()?;
                landed = 0;
            }
            last @ (Message::Die | Message::Finish) => return Ok(last),
            other => return Err(format!("the peer sent {other:?} out of turn").into()),
        }
        control.send(Message::Done)?;
    }
}

/// Polls until the immediates of `wanted` have come. Each says that its list's pages have landed.
fn collect(lanes: &mut [Lane], landed: &mut Lists, wanted: Lists) -> Result<()> {
    let start = Instant::now();
    while *landed != wanted {
        if start.elapsed() > PATIENCE {
            return Err(format!("the lists {landed:#x} have landed, and not {wanted:#x}").into());
        }
        for lane in &mut *lanes {
            while let Some(done) = lane.cq.poll()? {
                let list = done.result()?.imm().and_then(|list| Lists::checked_shl(1, list));
                *landed |= list.ok_or("the peer sent a message that names no list")?;
                lane.qp.post_recv(0, ())?;
            }
        }
        thread::yield_now();
    }
    Ok(())
}
