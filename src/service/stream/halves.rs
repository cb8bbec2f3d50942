//! A stream's two directions, for two tasks.

use std::ops::Deref;
use std::sync::Arc;

use super::Stream;
use crate::service::link::{LinkState, Protocol};

/// The reading half of a [`Stream`], from [`into_split`](Stream::into_split). It derefs to the
/// stream, for `peek`, `readable`, the addresses and the snapshot.
///
/// A panic or a runtime's shutdown that drops it before the end was read resets the peer.
#[derive(Debug)]
pub struct OwnedReadHalf(Half);

/// The writing half of a [`Stream`], from [`into_split`](Stream::into_split). It derefs to the
/// stream too.
///
/// Dropping it shuts this direction down. A panic or a runtime's shutdown that drops it before a
/// `shutdown` resets the peer instead.
#[derive(Debug)]
pub struct OwnedWriteHalf(Half);

/// Empty once the halves are reunited.
type Half = Option<Arc<Stream>>;

pub(super) fn split(stream: Stream) -> (OwnedReadHalf, OwnedWriteHalf) {
    let half = Some(Arc::new(stream));
    (OwnedReadHalf(half.clone()), OwnedWriteHalf(half))
}

impl OwnedReadHalf {
    /// Makes the stream whole again.
    ///
    /// # Errors
    /// Both halves, if they are of two streams.
    pub fn reunite(mut self, mut writer: OwnedWriteHalf) -> Result<Stream, (Self, OwnedWriteHalf)> {
        if !std::ptr::eq::<Stream>(&*self, &*writer) {
            return Err((self, writer));
        }
        writer.0 = None;
        Ok(self.0.take().and_then(Arc::into_inner).expect("a stream has two halves"))
    }
}

impl Deref for OwnedReadHalf {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        self.0.as_ref().expect("`reunite` takes the half")
    }
}

impl Deref for OwnedWriteHalf {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        self.0.as_ref().expect("`reunite` takes the half")
    }
}

impl Drop for OwnedReadHalf {
    fn drop(&mut self) {
        let Some(stream) = &self.0 else { return };
        let has_read_all = {
            let flow = &stream.0.lock().protocol.flow;
            flow.peer_has_ended() && flow.unread().next().is_none()
        };
        if !has_read_all {
            stream.abort_unless_meant();
        }
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        // As the last half it drops the stream, which also looks for bytes that nobody has read.
        let Some(stream) = self.0.as_ref().filter(|stream| Arc::strong_count(stream) > 1) else {
            return;
        };
        let is_open = stream.0.lock().protocol.flow.is_open();
        if is_open {
            stream.abort_unless_meant();
            let LinkState { queues, protocol } = &mut *stream.0.lock();
            protocol.close(queues);
        }
    }
}
