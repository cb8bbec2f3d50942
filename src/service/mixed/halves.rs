//! The two directions of a stream of either kind, for two tasks.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::tcp;

use super::AnyStream;
use crate::service::{OwnedReadHalf, OwnedWriteHalf};

/// The reading half of an [`AnyStream`], from [`into_split`](AnyStream::into_split).
#[derive(Debug)]
pub struct AnyReadHalf(Either<OwnedReadHalf, tcp::OwnedReadHalf>);

/// The writing half of an [`AnyStream`], from [`into_split`](AnyStream::into_split).
#[derive(Debug)]
pub struct AnyWriteHalf(Either<OwnedWriteHalf, tcp::OwnedWriteHalf>);

#[derive(Debug)]
enum Either<R, T> {
    Rdma(R),
    Tcp(T),
}

pub(super) fn split(stream: AnyStream) -> (AnyReadHalf, AnyWriteHalf) {
    match stream {
        AnyStream::Rdma(stream) => {
            let (reader, writer) = stream.into_split();
            (AnyReadHalf(Either::Rdma(reader)), AnyWriteHalf(Either::Rdma(writer)))
        }
        AnyStream::Tcp { stream, .. } => {
            let (reader, writer) = stream.into_split();
            (AnyReadHalf(Either::Tcp(reader)), AnyWriteHalf(Either::Tcp(writer)))
        }
    }
}

impl AsyncRead for AnyReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.get_mut().0 {
            Either::Rdma(half) => Pin::new(half).poll_read(context, into),
            Either::Tcp(half) => Pin::new(half).poll_read(context, into),
        }
    }
}

impl AnyWriteHalf {
    fn writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match &mut self.get_mut().0 {
            Either::Rdma(half) => half,
            Either::Tcp(half) => half,
        })
    }
}

impl AsyncWrite for AnyWriteHalf {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(context)
    }
}
