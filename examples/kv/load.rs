//! Many connections at once, each checking every byte that it gets back.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use clap::{Args, value_parser};
use tokio::task::JoinSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::client::{Client, Connector};
use super::protocol::{MAX_VALUE, Result};

/// Each connection overwrites a few keys of its own.
const KEYS: u32 = 4;
/// The places in the noise at which a value can start.
const STARTS: usize = 4096;

#[derive(Args, Clone, Copy)]
pub struct Load {
    /// All are open before the first request, and until the last reply.
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub connections: u16,
    /// The rounds of a put and a get on each connection.
    #[arg(long, default_value_t = 100)]
    rounds: u32,
    /// Values have any length up to this.
    #[arg(long, default_value_t = 16384, value_parser = value_parser!(u32).range(..=MAX_VALUE as i64))]
    max_value: u32,
    /// Decides the keys and the values [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

impl Load {
    pub async fn run(self, connector: &Connector) -> Result<()> {
        let seed: u64 = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let values: Arc<Values> = Arc::new(Values::new(seed, self.max_value as usize));

        let mut connecting: JoinSet<Result<Client>> = JoinSet::new();
        for _ in 0..self.connections {
            let connector: Connector = connector.clone();
            connecting.spawn(async move { connector.connect().await });
        }
        let clients: Vec<Client> = all_or_first_error(connecting).await?;
        println!("connected {} times, with the seed {seed}", clients.len());

        let started: Instant = Instant::now();
        let mut working: JoinSet<Result<(Client, usize)>> = JoinSet::new();
        for (index, client) in clients.into_iter().enumerate() {
            working.spawn(exercise(client, index, self.rounds, values.clone()));
        }
        let bytes: usize = all_or_first_error(working).await?.iter().map(|(_, bytes)| bytes).sum();
        let count: u64 = u64::from(self.connections) * u64::from(self.rounds);
        println!("verified {count} values, {bytes} bytes, in {:.1?}", started.elapsed());
        Ok(())
    }
}

async fn all_or_first_error<T: 'static>(mut tasks: JoinSet<Result<T>>) -> Result<Vec<T>> {
    let mut all: Vec<T> = Vec::new();
    while let Some(outcome) = tasks.join_next().await {
        all.push(outcome??);
    }
    Ok(all)
}

/// Gives the client back, to keep it connected, with the bytes that it verified.
async fn exercise(
    mut client: Client,
    index: usize,
    rounds: u32,
    values: Arc<Values>,
) -> Result<(Client, usize)> {
    let key = |round: u32| format!("load/{}/{index}/{}", values.seed, round % KEYS);
    let mut verified: usize = 0;
    // Each get is for the put before the last. The last one's value is still in our memory, where
    // a get that wrote nothing would find it.
    client.put(key(0).as_bytes(), values.of(index, 0)).await?;
    for round in 0..rounds {
        client.put(key(round + 1).as_bytes(), values.of(index, round + 1)).await?;
        let expected: &[u8] = values.of(index, round);
        if client.get(key(round).as_bytes()).await?.as_deref() != Some(expected) {
            return Err(format!("wrong value for {} in round {round}", key(round)).into());
        }
        verified += expected.len();
    }
    Ok((client, verified))
}

/// Each value is a range of one block of noise, so making it costs nothing.
struct Values {
    seed: u64,
    max_len: usize,
    noise: Vec<u8>,
}

impl Values {
    fn new(seed: u64, max_len: usize) -> Self {
        let mut noise: Vec<u8> = Vec::new();
        while noise.len() < STARTS + max_len {
            let word: u64 = xxh3_64_with_seed(&noise.len().to_le_bytes(), seed);
            noise.extend_from_slice(&word.to_le_bytes());
        }
        Self { seed, max_len, noise }
    }

    fn of(&self, connection: usize, round: u32) -> &[u8] {
        let name: u64 = (connection as u64) << 32 | u64::from(round);
        let draw: u64 = xxh3_64_with_seed(&name.to_be_bytes(), self.seed);
        &self.noise[(draw >> 32) as usize % STARTS..][..draw as u32 as usize % (self.max_len + 1)]
    }
}
