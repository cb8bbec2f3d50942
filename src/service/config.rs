//! The settings of a connection or a stream.

use std::time::Duration;

use crate::{Attrs, Error, ErrorKind, Init, Pool, QpConfig, Result, Rtr, Rts};

pub(super) const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(10);

/// How to make a [`Connection`](super::Connection) or a [`Stream`](super::Stream).
///
/// ```
/// # use std::time::Duration;
/// let config = qpair::service::Config::default()
///     .message_size(64 << 10)
///     .keepalive(Duration::from_secs(2));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) message_size: Option<usize>,
    pub(super) recv_pool: Option<Pool>,
    pub(super) keepalive: Duration,
    pub(super) timeout: Duration,
    pub(super) linger: Duration,
    pub(super) qp: QpConfig,
    pub(super) to_rtr: Attrs<Init, Rtr>,
    pub(super) to_rts: Attrs<Rtr, Rts>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            send_depth: 16,
            recv_depth: 16,
            message_size: None,
            recv_pool: None,
            keepalive: DEFAULT_KEEPALIVE,
            timeout: Duration::from_secs(30),
            linger: Duration::MAX,
            qp: QpConfig::default(),
            to_rtr: Attrs::new(),
            to_rts: Attrs::new(),
        }
    }
}

impl Config {
    /// How many requests the device has at once; others wait their turn. A stream has as many
    /// buffers for writing. The default is 16.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many messages can arrive before the first is read. The default is 16.
    pub fn recv_depth(self, recv_depth: u32) -> Self {
        Self { recv_depth, ..self }
    }

    /// The longest message that a connection can receive; a longer one ends it. The default is
    /// 4 KiB. It registers twice `recv_depth` buffers of this size.
    ///
    /// A stream cuts its bytes into messages of the smaller size of its two ends, which is at
    /// least 64 bytes. Its default is 16 KiB.
    pub fn message_size(self, bytes: usize) -> Self {
        Self { message_size: Some(bytes), ..self }
    }

    /// Has a connection receive into the buffers of `pool`, in place of registering its own.
    /// Connections can share a pool, and each keeps `recv_depth` of its buffers posted. One that
    /// finds fewer free is refused. A stream does not use it.
    ///
    /// Replies can come from the same pool, since a receive never takes its last free buffer. A
    /// connection that would then have no receive at all registers one buffer of its own.
    pub fn recv_pool(self, pool: &Pool) -> Self {
        Self { recv_pool: Some(pool.clone()), ..self }
    }

    /// Probes a peer that has been silent for at most `interval`, and ends the connection if the
    /// probe fails, or has no answer within the [timeout](Self::timeout). The default is 10 seconds.
    /// With `Duration::MAX` there is no probe, and a wait never learns that the peer has lost power
    /// or its link.
    ///
    /// The probe is an RDMA write of no bytes, which the peer's program does not see. A peer whose
    /// queue pair allows no writes gets an empty read, and one that allows neither is not probed.
    /// While a [`Connection`](super::Connection) has requests in flight, those serve as the probe:
    /// the device fails them once its retries are used up.
    pub fn keepalive(self, interval: Duration) -> Self {
        Self { keepalive: interval, ..self }
    }

    /// The deadline for connecting, for closing a [`Connection`](super::Connection), and for a
    /// probe. The default is 30 seconds.
    ///
    /// Requests have none, since a send waits for as long as the peer does not receive. Put
    /// `tokio::time::timeout` around them. How long the *device* waits for a peer that does not
    /// answer, about four seconds, is set with [`attrs`](Self::attrs).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a dropped stream goes on delivering what was written to it, before it resets the
    /// peer. By default it goes on for as long as the peer is alive, and keeps its memory meanwhile.
    pub fn linger(self, limit: Duration) -> Self {
        Self { linger: limit, ..self }
    }

    /// The queue pair's other limits, such as its inline size. The depths and the receive CQ of
    /// `qp` are replaced. For an SRQ, use [`Driver::with_srq`](super::Driver::with_srq).
    pub fn qp(self, qp: QpConfig) -> Self {
        Self { qp, ..self }
    }

    /// Attributes for the queue pair's two steps, such as its retries or its traffic class.
    pub fn attrs(self, to_rtr: Attrs<Init, Rtr>, to_rts: Attrs<Rtr, Rts>) -> Self {
        Self { to_rtr, to_rts, ..self }
    }

    /// What the device does not check.
    pub(super) fn check(&self) -> Result<()> {
        let zeros = [
            ("send_depth", self.send_depth == 0),
            ("recv_depth", self.recv_depth == 0),
            ("timeout", self.timeout.is_zero()),
            ("keepalive", self.keepalive.is_zero()),
        ];
        zeros.iter().find(|(_, is_zero)| *is_zero).map_or(Ok(()), |(name, _)| {
            Err(Error::new(ErrorKind::InvalidArgument, format!("`{name}` must be more than 0")))
        })
    }
}
