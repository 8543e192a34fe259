//! The bodies that go to a server and come from it.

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

use super::Failure;
use super::http1::{Connection, Pool};
use super::http2::Link;
use super::silence::Silence;

type Next = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub(crate) struct Outgoing {
    body: Either<RequestBody<Incoming>, Full<Bytes>>,
    pub(super) moved: Option<Arc<AtomicBool>>,
}

impl Outgoing {
    pub(crate) fn client(body: RequestBody<Incoming>) -> Self {
        /// A body this small is no long upload.
        const SMALL: u64 = 64 << 10;
        let may_take_long =
            !body.is_buffered() && body.size_hint().upper().is_none_or(|length| length > SMALL);
        Self { moved: may_take_long.then(Arc::default), body: Either::Left(body) }
    }

    pub(crate) fn own(body: Bytes) -> Self {
        Self { body: Either::Right(Full::new(body)), moved: None }
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.moved.as_ref().inspect(|moved| moved.store(true, Relaxed));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(crate) struct UpstreamBody {
    incoming: Incoming,
    /// There until the body is dropped.
    source: Option<Source>,
    has_ended: bool,
    failure: Option<hyper::Error>,
}

pub(super) enum Source {
    /// Polling the body drives this connection.
    Http1(Box<Connection>, Arc<Pool>),
    Http2 {
        silence: Silence,
        _link: Arc<Link>,
    },
}

impl UpstreamBody {
    pub(super) fn new(incoming: Incoming, source: Source) -> Self {
        Self { incoming, source: Some(source), has_ended: false, failure: None }
    }
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        let Self { incoming, source: Some(source), has_ended, failure } = self.get_mut() else {
            return Poll::Ready(None);
        };
        if let Some(error) = failure.take() {
            return Poll::Ready(Some(Err(error.into())));
        }
        let mut next = Pin::new(&mut *incoming).poll_frame(context);
        let silence = match source {
            Source::Http1(connection, _) => {
                if next.is_pending() {
                    connection.drive(context);
                    next = Pin::new(&mut *incoming).poll_frame(context);
                }
                &mut connection.silence
            }
            Source::Http2 { silence, .. } => silence,
        };
        let Poll::Ready(frame) = next else {
            let timeout = ready!(silence.poll(context));
            return Poll::Ready(Some(Err(Failure::Silent(timeout).to_string().into())));
        };
        silence.broken();
        match frame.transpose() {
            Ok(frame) => {
                *has_ended = frame.as_ref().is_none_or(Frame::is_trailers);
                Poll::Ready(frame.map(Ok))
            }
            // hyper drops what it has not yet written to the client when a body fails, so it gets a turn first.
            Err(error) => {
                *failure = Some(error);
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.incoming.is_end_stream()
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
