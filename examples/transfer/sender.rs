//! The end that writes the pages, and the four transfers that it makes.

use std::net::{SocketAddr, TcpStream};

use qpair::{Access, Pd};

use crate::cache::{ALL, Cache, Lists, PAGES};
use crate::control::{Control, Message};
use crate::lane::Lane;
use crate::stripes::{Stripe, THREADS, transfer};
use crate::{PATIENCE, Result};

pub fn run(nics: &[Pd], receiver: &[SocketAddr]) -> Result<()> {
    let cache = Cache::new(nics, Access::NONE)?;
    cache.fill()?;
    let names: Vec<&str> = nics.iter().map(|nic| nic.device().name()).collect();
    println!("registered {PAGES} pages with {}", names.join(", "));

    let mut peer = Peer::connect(nics, &cache, receiver)?;
    peer.send(ALL)?;
    peer.control.ask(Message::Check(ALL))?;
    println!("transfer 1: all {PAGES} pages landed, and every byte is right");

    peer.control.ask(Message::Clear)?;
    let part = transfer(&mut peer.stripes, ALL, |progress| progress.cancel())?;
    peer.control.ask(Message::Check(part.landed()))?;
    println!("transfer 2: cancelled after {} pages, and no other byte has changed", part.pages());
    peer.send(!part.landed())?;
    peer.control.ask(Message::Check(ALL))?;
    println!("transfer 2: resumed on the same queue pairs, and every byte is right");

    peer.control.ask(Message::Clear)?;
    let first_half = ALL >> (Lists::BITS / 2);
    peer.send(first_half)?;
    peer.control.ask(Message::Die)?;
    let rest = transfer(&mut peer.stripes, !first_half, |_| ())?;
    let failure = rest.failure().ok_or("a dead peer took pages")?;
    println!("transfer 3: the peer died after {} pages: {failure}", PAGES / 2 + rest.pages());
    // Our cache stays registered. The peer's is new, and so are its keys and its queue pairs.
    drop(peer);
    let mut peer = Peer::connect(nics, &cache, receiver)?;
    peer.send(ALL)?;
    peer.control.ask(Message::Check(ALL))?;
    println!("transfer 3: repeated for the peer that returned, and every byte is right");

    // The peer posts new receives only when it checks, so these two transfers are one too many.
    peer.send(ALL)?;
    let stalled = transfer(&mut peer.stripes, ALL, |_| ())?;
    let failure = stalled.failure().ok_or("a peer without receives took an immediate")?;
    println!("transfer 4: gave up on a peer that stalled: {failure}");

    peer.control.ask(Message::Finish)?;
    drop(peer);
    println!("freed {} bytes, which no NIC can reach any more", cache.free()?);
    Ok(())
}

struct Peer {
    control: Control,
    stripes: Vec<Stripe>,
}

impl Peer {
    fn connect(nics: &[Pd], cache: &Cache, addresses: &[SocketAddr]) -> Result<Self> {
        let mut attempts = addresses.iter().map(|at| TcpStream::connect_timeout(at, PATIENCE));
        let first = attempts.next().expect("a host has an address");
        let stream = first.or_else(|error| attempts.find_map(|next| next.ok()).ok_or(error));
        let stream = stream.map_err(|error| format!("cannot reach {}: {error}", addresses[0]))?;

        // One for each NIC, and at least two for each thread.
        let count = nics.len().max(2 * THREADS);
        let mut control = Control::new(stream)?;
        let mut stripes = Vec::new();
        control.send(Message::Open(count as u32))?;
        for nic in (0..nics.len()).cycle().take(count) {
            let lane = Lane::connect(&nics[nic], &control.0)?;
            let local = cache.on_nic(nic).clone().into_opaque();
            let remote = control.receive_key()?;
            stripes.push(Stripe { lane, local, remote });
        }
        println!("connected {count} {} queue pairs", stripes[0].lane.qp.transport());
        Ok(Self { control, stripes })
    }

    /// Sends `lists`, all of which must land.
    fn send(&mut self, lists: Lists) -> Result<()> {
        let progress = transfer(&mut self.stripes, lists, |_| ())?;
        progress.failure().map_or(Ok(()), |error| Err(error.clone().into()))
    }
}
