//! The body of a request to the server. A long upload reports its progress, so that it does not time out.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use onceward::BoxError;
use onceward_http::RequestBody;

/// A body up to this size is sent too quickly for its progress to matter.
const MAX_UNTRACKED_LEN: u64 = 64 << 10;

pub(crate) struct OutgoingBody {
    body: Either<RequestBody<Incoming>, Full<Bytes>>,
    /// Set at each frame, and cleared by the idle timer.
    pub(super) progress: Option<Arc<AtomicBool>>,
}

impl OutgoingBody {
    pub(crate) fn from_client(body: RequestBody<Incoming>) -> Self {
        let is_tracked =
            !body.is_buffered() && body.size_hint().upper().is_none_or(|length| length > MAX_UNTRACKED_LEN);
        Self { progress: is_tracked.then(Arc::default), body: Either::Left(body) }
    }

    pub(crate) fn from_bytes(body: Bytes) -> Self {
        Self { body: Either::Right(Full::new(body)), progress: None }
    }
}

impl Body for OutgoingBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.progress.as_ref().inspect(|progress| progress.store(true, Relaxed));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
