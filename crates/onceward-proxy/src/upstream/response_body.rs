//! The body of a response from the server. It keeps its connection in use, applies the idle timeout between frames, and
//! returns an HTTP/1.1 connection to the pool once it has been read to the end.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use onceward::BoxError;

use super::failure::Failure;
use super::{http1, http2};

pub(crate) struct UpstreamBody {
    incoming: Incoming,
    /// `None` only while the body is being dropped.
    source: Option<Source>,
    has_ended: bool,
    deferred_error: Option<hyper::Error>,
}

pub(super) enum Source {
    /// Polling the body drives this connection.
    Http1(Box<http1::Connection>, Arc<http1::Pool>),
    Http2(http2::Stream),
}

impl UpstreamBody {
    pub(super) fn new(incoming: Incoming, source: Source) -> Self {
        Self { incoming, source: Some(source), has_ended: false, deferred_error: None }
    }
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { incoming, source: Some(source), has_ended, deferred_error } = self.get_mut() else {
            return Poll::Ready(None);
        };
        if let Some(error) = deferred_error.take() {
            return Poll::Ready(Some(Err(error.into())));
        }
        let mut next = Pin::new(&mut *incoming).poll_frame(context);
        let idle_timer = match source {
            Source::Http1(connection, _) => {
                if next.is_pending() {
                    connection.drive(context);
                    next = Pin::new(&mut *incoming).poll_frame(context);
                }
                &mut connection.idle_timer
            }
            Source::Http2(stream) => &mut stream.idle_timer,
        };
        let Poll::Ready(frame) = next else {
            let timeout = ready!(idle_timer.poll(context));
            return Poll::Ready(Some(Err(Failure::TimedOut(timeout).to_string().into())));
        };
        idle_timer.reset();
        match frame.transpose() {
            Ok(frame) => {
                *has_ended = frame.as_ref().is_none_or(Frame::is_trailers);
                Poll::Ready(frame.map(Ok))
            }
            // When a body fails, hyper drops what it has buffered for the client. Yield once so that it can flush.
            Err(error) => {
                *deferred_error = Some(error);
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.deferred_error.is_none() && self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl Drop for UpstreamBody {
    fn drop(&mut self) {
        if let Some(Source::Http1(connection, pool)) = self.source.take()
            && (self.has_ended || self.incoming.is_end_stream())
        {
            pool.put(connection);
        }
    }
}
