//! The body that the client gets.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use onceward::BoxError;

use super::stream::Outlet;
use crate::headers::{IDEMPOTENCY_OUTCOME, remove_in_order};

/// The body of a response from the layer: the handler's, a replay's or the layer's own.
#[derive(Debug)]
pub struct ResponseBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    PassedOn(B),
    Whole(Whole),
    Streamed(Outlet),
}

/// A body that is all in memory.
#[derive(Debug)]
pub(crate) struct Whole {
    pub(crate) data: Bytes,
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl Whole {
    pub(crate) fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            self.trailers.take().map(|trailers| Frame::trailers(*trailers))
        } else {
            Some(Frame::data(std::mem::take(&mut self.data)))
        }
    }

    pub(crate) fn is_end(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }
}

impl<B> ResponseBody<B> {
    /// A body of these bytes.
    pub fn whole(data: Bytes) -> Self {
        Whole { data, trailers: None }.into()
    }

    pub(super) fn passed_on(body: B) -> Self {
        Self(Kind::PassedOn(body))
    }

    pub(super) fn streamed(outlet: Outlet) -> Self {
        Self(Kind::Streamed(outlet))
    }
}

impl<B> From<Whole> for ResponseBody<B> {
    fn from(whole: Whole) -> Self {
        Self(Kind::Whole(whole))
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::whole(Bytes::new())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.get_mut().0 {
            Kind::PassedOn(body) => {
                Pin::new(body).poll_frame(context).map_err(Into::into).map_ok(|mut frame| {
                    if let Some(trailers) = frame.trailers_mut() {
                        remove_in_order(trailers, &IDEMPOTENCY_OUTCOME);
                    }
                    frame
                })
            }
            Kind::Whole(whole) => Poll::Ready(whole.next_frame().map(Ok)),
            Kind::Streamed(outlet) => outlet.poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::PassedOn(body) => body.is_end_stream(),
            Kind::Whole(whole) => whole.is_end(),
            Kind::Streamed(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::PassedOn(body) => body.size_hint(),
            // With a known length HTTP/1.1 is not chunked, and has no place for trailers.
            Kind::Whole(Whole { data, trailers: None }) => SizeHint::with_exact(data.len() as u64),
            Kind::Whole(_) | Kind::Streamed(_) => SizeHint::new(),
        }
    }
}
