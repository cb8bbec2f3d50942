//! What `rc_pingpong` and `ud_pingpong` share: one message, sent back and forth.

mod exchange;
mod hosts;

use std::time::Instant;

use qpair::{
    Buffer, Completion, Cq, Init, Pool, Qp, QpConfig, Request, RequestKind, Rts, Transport,
};

pub use exchange::{exchange, meet};
pub use hosts::{Hosts, Result};

/// One message is under way at a time, so the next always finds the other receive.
const RECEIVES: u32 = 2;
pub const CQ_CAPACITY: u32 = RECEIVES + 1;

/// rdma-core's tools fill their message with this, and with `-c` put a zero at each page's start.
const FILLER: u8 = 0x7b;
const SMALLEST_PAGE: usize = 4096;

#[derive(clap::Args)]
pub struct Rally {
    #[command(flatten)]
    pub hosts: Hosts,
    /// How many round trips to make
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    iters: u32,
    /// Check every message that arrives. Give it to both sides
    #[arg(short, long)]
    chk: bool,
}

pub fn qp_config() -> QpConfig {
    QpConfig::default().send_depth(1).recv_depth(RECEIVES)
}

/// Posts the first receives, and gives the pool that they came from.
pub fn stock<T: Transport>(qp: &mut Qp<Init, T>, size: usize) -> Result<Pool> {
    // Besides the receives, one message is being sent while the next waits.
    let pool: Pool = qp.pd().alloc_pool(RECEIVES as usize + 2, size)?;
    for _ in 0..RECEIVES {
        qp.post_recv(0, take(&pool))?;
    }
    Ok(pool)
}

impl Rally {
    /// Makes the round trips and prints their speed. `send` makes the request for a message.
    pub fn play<T: Transport>(
        &self,
        qp: &mut Qp<Rts, T>,
        cq: &mut Cq,
        pool: &Pool,
        size: usize,
        send: impl Fn(Buffer) -> Request<T, Buffer>,
    ) -> Result<()> {
        let mut ball: Option<Buffer> =
            self.hosts.is_client().then(|| first_message(pool, size)).transpose()?;
        let mut sent: u32 = 0;
        let mut received: u32 = 0;
        let start = Instant::now();

        while sent < self.iters || received < self.iters {
            // An answer can overtake the completion of the send that it answers.
            if let Some(message) = ball.take_if(|_| sent < self.iters && qp.pending_sends() == 0) {
                qp.post(0, send(message))?;
            }
            let done: Completion = cq.wait(hosts::PATIENCE)?;
            done.result()?;
            if done.kind() == RequestKind::Send {
                sent += 1;
                continue;
            }
            received += 1;
            ball = done.into_buffer();
            if self.chk && !ball.as_deref().is_some_and(|message| is_intact(message, size)) {
                let advice = "Do both sides have -c, and the same -s?";
                return Err(format!("invalid data in message {received}. {advice}").into());
            }
            qp.post_recv(0, take(pool))?;
        }

        let seconds: f64 = start.elapsed().as_secs_f64();
        let iters: u32 = self.iters;
        let bytes: u64 = 2 * size as u64 * u64::from(iters);
        let megabits = bytes as f64 * 8e-6 / seconds;
        let each = seconds * 1e6 / f64::from(iters);
        println!("{bytes} bytes in {seconds:.2} seconds = {megabits:.2} Mbit/sec");
        println!("{iters} iters in {seconds:.2} seconds = {each:.2} usec/iter");
        Ok(())
    }
}

fn take(pool: &Pool) -> Buffer {
    pool.take().expect("the pool has a buffer for each use")
}

fn first_message(pool: &Pool, size: usize) -> Result<Buffer> {
    let mut message: Buffer = take(pool);
    message.set_len(size)?;
    message.fill(FILLER);
    message.iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 0);
    Ok(message)
}

/// The client's pages may be larger than the smallest, so only the first zero is certain.
fn is_intact(message: &[u8], size: usize) -> bool {
    let is_page = |page: &[u8]| {
        [0, FILLER].contains(&page[0]) && page[1..].iter().all(|&byte| byte == FILLER)
    };
    message.len() == size
        && message.first() == Some(&0)
        && message.chunks(SMALLEST_PAGE).all(is_page)
}
