//! A request's body, as it is handed on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::budget::Charge;
use crate::grpc::Message;
use crate::response::Whole;

/// The body that the service inside the layer gets: buffered if the request is guarded, and otherwise as it came.
#[derive(Debug)]
pub struct RequestBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    /// With its start, if that has been read already.
    Streamed(Whole, B),
    Whole(Whole),
}

impl<B> RequestBody<B> {
    pub(crate) fn streamed(body: B) -> Self {
        Self::after(Whole { data: Bytes::new(), trailers: None }, body)
    }

    pub(super) fn after(start: Whole, rest: B) -> Self {
        Self(Kind::Streamed(start, rest))
    }

    /// Whether the layer has read it all, so that its length is known.
    pub fn is_buffered(&self) -> bool {
        matches!(self.0, Kind::Whole(_))
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match &mut self.get_mut().0 {
            Kind::Streamed(start, body) if start.is_end() => Pin::new(body).poll_frame(context),
            Kind::Streamed(whole, _) | Kind::Whole(whole) => Poll::Ready(whole.next_frame().map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Streamed(start, body) => start.is_end() && body.is_end_stream(),
            Kind::Whole(whole) => whole.is_end(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Streamed(start, body) => body.size_hint() + SizeHint::with_exact(start.data.len() as u64),
            Kind::Whole(whole) => SizeHint::with_exact(whole.data.len() as u64),
        }
    }
}

pub(super) struct Buffered {
    pub(super) bytes: Bytes,
    /// Those bytes with their `Content-Encoding` undone, if they have one that can be.
    pub(super) decoded: Option<Bytes>,
    /// What is in those bytes, in a gRPC call.
    pub(super) message: Option<Arc<Message>>,
    pub(super) trailers: Option<Box<HeaderMap>>,
    pub(super) charge: Charge,
}

impl Buffered {
    /// What the application reads in the end.
    pub(super) fn content(&self) -> &Bytes {
        self.decoded.as_ref().unwrap_or_else(|| self.as_sent())
    }

    /// What the application's closures are given: the body, or a gRPC call's message.
    pub(super) fn as_sent(&self) -> &Bytes {
        self.message.as_ref().map_or(&self.bytes, |message| &message.content)
    }

    /// The body, and its charge for the caller to hold while the handler runs.
    pub(super) fn into_body<B>(self) -> (RequestBody<B>, Charge) {
        (RequestBody(Kind::Whole(Whole { data: self.bytes, trailers: self.trailers })), self.charge)
    }

    pub(super) fn into_charged_body<B>(self) -> RequestBody<B> {
        RequestBody(Kind::Whole(Whole { data: self.charge.attach(self.bytes), trailers: self.trailers }))
    }
}
