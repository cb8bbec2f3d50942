//! `ibv_srq_pingpong`: round trips on several queue pairs, with our receives on an [`Srq`].

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use qpair::*;

use crate::support::process::{Process, eventually};
use crate::support::*;

const QPS: usize = 4;
/// Over all queue pairs, and many times what the SRQ holds.
const MESSAGES: usize = 100;
const SRQ_DEPTH: usize = 8;
const SIZE: usize = 3000;

/// The tool sends this many addresses, however few it uses.
const ADDRESSES: usize = 256;
const ADDRESS_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";

#[test]
fn as_its_client() {
    needs!(Rc, Srq, SecondProcess);
    let port = free_port();
    let tool = tool(&format!("-p {port}")).listening_on_tcp(port);
    let (mut side, qps) = Side::new();
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(&addresses(&qps)).unwrap();
    let mut qps = connect_all(qps, &mut stream);
    stream.write_all(DONE).unwrap();

    for qp in &mut qps {
        qp.post_send(0, side.rig.buffer(&pattern(SIZE))).unwrap();
    }
    side.play(&mut qps, QPS, |echo| assert_eq!(echo, pattern(SIZE)));
    assert_finishes(tool);
}

#[test]
fn as_its_server() {
    needs!(Rc, Srq, SecondProcess);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let tool = tool(&format!("-p {} 127.0.0.1", listener.local_addr().unwrap().port()));
    let (mut side, qps) = Side::new();
    let (mut stream, _) = eventually(|| listener.accept().map_err(|error| error.to_string()));
    let ours = addresses(&qps);
    let mut qps = connect_all(qps, &mut stream);
    stream.write_all(&ours).unwrap();
    let mut done = [0; DONE.len()];
    stream.read_exact(&mut done).unwrap();
    assert_eq!(&done, DONE);

    side.play(&mut qps, 0, |ping| assert_eq!((ping.len(), ping[0]), (SIZE, 0)));
    assert_finishes(tool);
}

fn tool(flags: &str) -> Process {
    let address = default_address_flags();
    let flags = format!("{address} -q {QPS} -n {MESSAGES} -s {SIZE} -r 32 -c -e {flags}");
    Process::start("ibv_srq_pingpong", &flags)
}

#[track_caller]
fn assert_finishes(mut tool: Process) {
    let output = tool.succeeds();
    assert_mentions(&output, &[&format!("{MESSAGES} iters in")]);
    assert!(!output.contains("invalid data"), "{output}");
}

struct Side {
    rig: Rig,
    srq: Srq,
    pool: Pool,
}

impl Side {
    fn new() -> (Self, Vec<Qp<Init>>) {
        let rig = Rig::new();
        let mut srq = rig.pd.create_srq::<Rc>(SrqConfig::new(SRQ_DEPTH as u32)).unwrap();
        // Each queue pair may also have a full send queue.
        let pool = rig.pd.alloc_pool(SRQ_DEPTH + QPS * 32, SIZE).unwrap();
        for _ in 0..SRQ_DEPTH {
            srq.post_recv(0, pool.take().unwrap()).unwrap();
        }
        let qps = (0..QPS).map(|_| rig.init(QpConfig::default().srq(&srq))).collect();
        (Self { rig, srq, pool }, qps)
    }

    /// Sends each message back on its queue pair, until all are `posted` and as many have come.
    fn play(&mut self, qps: &mut [Qp<Rts>], mut posted: usize, check: impl Fn(&[u8])) {
        let mut received = [0; QPS];
        // The tool may leave without acknowledging the last sends, so its word is their proof.
        while received.iter().sum::<usize>() < MESSAGES {
            let done = self.rig.next();
            done.result().unwrap();
            if done.kind() == RequestKind::Recv {
                let index = qps.iter().position(|qp| qp.qp_num() == done.qp_num()).unwrap();
                received[index] += 1;
                check(bytes(&done));
                self.srq.post_recv(0, self.pool.take().unwrap()).unwrap();
                if posted < MESSAGES {
                    qps[index].post_send(0, done.into_memory()).unwrap();
                    posted += 1;
                }
            }
        }
        assert!(!received.contains(&0), "a queue pair got nothing: {received:?}");
        assert_eq!(self.srq.pending(), SRQ_DEPTH);
    }
}

/// Each is `LID:QPN:PSN:GID` in hex, and a NUL.
fn addresses(qps: &[Qp<Init>]) -> Vec<u8> {
    let address = |end: Endpoint| {
        let gid = u128::from_be_bytes(end.gid().octets());
        format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", end.lid(), end.qp_num(), end.psn().get())
    };
    qps.iter().map(|qp| address(qp.endpoint())).collect::<String>().repeat(ADDRESSES / QPS).into()
}

/// Reads the tool's addresses, and connects to the first ones.
fn connect_all(qps: Vec<Qp<Init>>, stream: &mut TcpStream) -> Vec<Qp<Rts>> {
    let mut all = vec![0; ADDRESSES * ADDRESS_LEN];
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_exact(&mut all).unwrap();
    let connect = |(qp, address): (Qp<Init>, &str)| {
        let fields: Vec<u128> =
            address.split(':').map(|field| u128::from_str_radix(field, 16).unwrap()).collect();
        let peer =
            Endpoint::new(TransportKind::Rc, fields[1] as u32, Psn::new(fields[2] as u32).unwrap())
                .unwrap()
                .with_lid(fields[0] as u16)
                .with_gid(fields[3].to_be_bytes().into(), qp.endpoint().gid_type());
        ready(qp, &peer)
    };
    qps.into_iter().zip(std::str::from_utf8(&all).unwrap().split('\0')).map(connect).collect()
}
