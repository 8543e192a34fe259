//! A client's socket, with two things that hyper leaves to its user: a write timeout and a lingering close.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};

/// A client that reads nothing for this long is disconnected, which frees its buffered response.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// Closing with unread data resets the connection, and a client that is still uploading would lose the refusal. So
/// its data is read and dropped until it pauses, up to a limit.
const LINGER_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_LINGER: Duration = Duration::from_secs(5);

pub(crate) struct ClientIo {
    stream: TcpStream,
    stalled: Option<Pin<Box<Sleep>>>,
    linger: Option<(Pin<Box<Sleep>>, Instant)>,
    /// Kept here so that an upgraded connection still counts against `max_connections`.
    permit: OwnedSemaphorePermit,
}

impl ClientIo {
    pub(crate) fn new(stream: TcpStream, permit: OwnedSemaphorePermit) -> Self {
        // It fails only for a socket that is already dead, which the first read reports.
        let _ = stream.set_nodelay(true);
        Self { stream, stalled: None, linger: None, permit }
    }

    /// The bare socket for a tunnel, where closing one direction must not drop the other's data.
    pub(crate) fn into_parts(self) -> (TcpStream, OwnedSemaphorePermit) {
        (self.stream, self.permit)
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write_vectored(context, data);
        if write.is_ready() {
            self.stalled = None;
            return write;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let (idle, end) =
            linger.get_or_insert_with(|| (Box::pin(sleep(LINGER_IDLE_TIMEOUT)), Instant::now() + MAX_LINGER));
        let mut discarded = [0; 16 << 10];
        loop {
            let mut discarded = ReadBuf::new(&mut discarded);
            match Pin::new(&mut *stream).poll_read(context, &mut discarded) {
                Poll::Ready(Ok(())) if !discarded.filled().is_empty() && Instant::now() < *end => {
                    idle.as_mut().reset(Instant::now() + LINGER_IDLE_TIMEOUT);
                }
                Poll::Ready(_) => return Poll::Ready(Ok(())),
                Poll::Pending => return idle.as_mut().poll(context).map(Ok),
            }
        }
    }
}
