//! The exchange of addresses that rdma-core's pingpong tools make over TCP.
//!
//! An address is `LID:QPN:PSN:GID` in 4, 6, 6 and 32 hex digits, and a NUL. The client sends its
//! own, the server answers once it can receive, and the client ends with `done` and a NUL.

use std::io::{Read, Write};
use std::net::TcpStream;

use qpair::{Endpoint, Gid, Init, Psn, Qp, Transport};

use super::hosts::{Hosts, Result};

const ADDRESS_LEN: usize = 52;
const DONE: [u8; 5] = *b"done\0";

/// Finds the peer. `qp` then sends from the address that has reached it, if the port has that one.
pub fn meet<T: Transport>(hosts: &Hosts, qp: &mut Qp<Init, T>) -> Result<TcpStream> {
    let at_first: Endpoint = qp.endpoint();
    show("local address: ", &as_told(hosts, at_first));
    let stream: TcpStream = hosts.meet()?;
    qp.prefer_source(stream.local_addr()?)?;
    if qp.endpoint().gid() != at_first.gid() {
        show("changed to:    ", &qp.endpoint());
    }
    Ok(stream)
}

/// The tools take any GID as a demand for a routing header, which needs their `-g`.
fn as_told(hosts: &Hosts, ours: Endpoint) -> Endpoint {
    let by_lid: bool = ours.lid() != 0 && hosts.gid_idx.is_none();
    if by_lid { ours.with_gid(Gid::default(), ours.gid_type()) } else { ours }
}

/// Trades `ours` for the peer's address, and gives that to `connect`.
pub fn exchange<Connected>(
    hosts: &Hosts,
    mut stream: TcpStream,
    ours: Endpoint,
    connect: impl FnOnce(&Endpoint) -> qpair::Result<Connected>,
) -> Result<Connected> {
    let ours: Endpoint = as_told(hosts, ours);
    if hosts.is_client() {
        stream.write_all(encode(&ours).as_bytes())?;
    }
    let address: [u8; ADDRESS_LEN] = read(&mut stream)?;
    let peer: Endpoint = decode(&address, &ours).ok_or_else(|| {
        format!("the peer is no pingpong: it sent \"{}\"", address.escape_ascii())
    })?;
    show("remote address:", &peer);

    let connected: Connected = connect(&peer)?;
    if hosts.is_client() {
        stream.write_all(&DONE)?;
    } else {
        stream.write_all(encode(&ours).as_bytes())?;
        if read(&mut stream)? != DONE {
            return Err("the client did not confirm the exchange of addresses".into());
        }
    }
    Ok(connected)
}

fn read<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream
        .read_exact(&mut bytes)
        .map_err(|error| format!("the peer broke off the exchange of addresses: {error}"))?;
    Ok(bytes)
}

fn encode(end: &Endpoint) -> String {
    let gid = u128::from_be_bytes(end.gid().octets());
    format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", end.lid(), end.qp_num(), end.psn().get())
}

/// What the address leaves out, both sides must have been given alike, so it comes from `ours`.
fn decode(address: &[u8], ours: &Endpoint) -> Option<Endpoint> {
    let text: &str = std::str::from_utf8(address).ok()?.strip_suffix('\0')?;
    let [lid, qp_num, psn, gid]: [&str; 4] = text.split(':').collect::<Vec<_>>().try_into().ok()?;
    let psn: Psn = Psn::new(u32::from_str_radix(psn, 16).ok()?).ok()?;
    let gid = Gid::from(u128::from_str_radix(gid, 16).ok()?.to_be_bytes());
    let peer = Endpoint::new(ours.transport(), u32::from_str_radix(qp_num, 16).ok()?, psn).ok()?;
    Some(
        peer.with_lid(u16::from_str_radix(lid, 16).ok()?)
            .with_gid(gid, ours.gid_type())
            .with_mtu(ours.mtu())
            .with_pkey(ours.pkey())
            .with_qkey(ours.qkey()),
    )
}

fn show(label: &str, end: &Endpoint) {
    let lid = end.lid();
    let qp_num = end.qp_num();
    let psn = end.psn().get();
    let gid = end.gid();
    println!("  {label} LID {lid:#06x}, QPN {qp_num:#08x}, PSN {psn:#08x}, GID {gid}");
}
