//! Defers a write error until the response has been read.
//!
//! A server may reject a large request and close the connection before it has read the body. hyper gives up at the
//! first failed write, which would turn that rejection into an unknown outcome. With this wrapper, a failed write stays
//! pending until reading has reached the end of the stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(super) struct DeferWriteError<T> {
    io: T,
    write_error: Option<io::ErrorKind>,
    is_read_closed: bool,
    /// Set whenever bytes are read, for the idle timer.
    has_read: Arc<AtomicBool>,
}

impl<T: Unpin> DeferWriteError<T> {
    pub(super) fn new(io: T, has_read: Arc<AtomicBool>) -> Self {
        Self { io, write_error: None, is_read_closed: false, has_read }
    }

    fn write<R>(&mut self, write: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<R>>) -> Poll<io::Result<R>> {
        let kind = match self.write_error {
            Some(kind) => kind,
            None => match ready!(write(Pin::new(&mut self.io))) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => *self.write_error.insert(error.kind()),
            },
        };
        // One task reads and writes, and the failed socket wakes it for reading.
        if self.is_read_closed { Poll::Ready(Err(kind.into())) } else { Poll::Pending }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for DeferWriteError<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let remaining = buffer.remaining();
        let read = ready!(Pin::new(&mut self.io).poll_read(context, buffer));
        if remaining == 0 || buffer.remaining() < remaining {
            self.has_read.store(true, Relaxed);
            return Poll::Ready(read);
        }
        self.is_read_closed = true;
        // The OS reports a reset once. If a write got it, repeat it here, or a truncated body would look complete.
        Poll::Ready(self.write_error.map_or(read, |kind| Err(kind.into())))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for DeferWriteError<T> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().write(|io| io.poll_write(context, data))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().write(|io| io.poll_write_vectored(context, data))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().write(|io| io.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
