//! Hears a server out that has stopped listening.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A server may refuse a large request, and close, before it has read it. hyper gives up at the first failed write,
/// which would turn that refusal into an unknown outcome. So the failure is held back until all has been read.
pub(super) struct LastWords<T> {
    io: T,
    write_failure: Option<io::ErrorKind>,
    is_read_out: bool,
    /// Set whenever bytes come.
    heard: Arc<AtomicBool>,
}

impl<T: Unpin> LastWords<T> {
    pub(super) fn new(io: T, heard: Arc<AtomicBool>) -> Self {
        Self { io, write_failure: None, is_read_out: false, heard }
    }

    fn write<R>(&mut self, write: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<R>>) -> Poll<io::Result<R>> {
        let failure = match self.write_failure {
            Some(failure) => failure,
            None => match ready!(write(Pin::new(&mut self.io))) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => *self.write_failure.insert(error.kind()),
            },
        };
        // One task reads and writes, and the broken socket wakes it for reading.
        if self.is_read_out { Poll::Ready(Err(failure.into())) } else { Poll::Pending }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for LastWords<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut self.io).poll_read(context, buffer));
        if room == 0 || buffer.remaining() < room {
            self.heard.store(true, Relaxed);
            return Poll::Ready(read);
        }
        self.is_read_out = true;
        // A reset is reported once. If a write has taken it, a body that was cut off must still not look whole.
        Poll::Ready(self.write_failure.map_or(read, |failure| Err(failure.into())))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for LastWords<T> {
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
