//! The body of a response from the server, with the idle timeout applied between its frames.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use onceward::BoxError;

use super::failure::Failure;
use super::http2::Connection;
use super::idle_timer::IdleTimer;

pub(crate) struct UpstreamBody {
    incoming: Incoming,
    idle_timer: IdleTimer,
    deferred_error: Option<hyper::Error>,
    /// An HTTP/2 stream counts against its connection's limit for as long as this is held.
    _connection: Option<Arc<Connection>>,
}

impl UpstreamBody {
    pub(super) fn new(
        incoming: Incoming,
        idle_timer: IdleTimer,
        connection: Option<Arc<Connection>>,
    ) -> Self {
        Self { incoming, idle_timer, deferred_error: None, _connection: connection }
    }
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { incoming, idle_timer, deferred_error, .. } = self.get_mut();
        if let Some(error) = deferred_error.take() {
            return Poll::Ready(Some(Err(error.into())));
        }
        let Poll::Ready(frame) = Pin::new(incoming).poll_frame(context) else {
            let timeout = ready!(idle_timer.poll(context));
            return Poll::Ready(Some(Err(Failure::TimedOut(timeout).to_string().into())));
        };
        idle_timer.reset();
        match frame.transpose() {
            Ok(frame) => Poll::Ready(frame.map(Ok)),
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
