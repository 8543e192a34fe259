//! The body that the client gets.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use http_body::{Body, SizeHint};
use onceward::BoxError;

use super::stream::StreamReceiver;
use crate::wire::{FullBody, IDEMPOTENCY_OUTCOME, PollFrame, remove_in_order};

/// The body of a response from the layer: the handler's, a replay's or the layer's own.
#[derive(Debug)]
pub struct ResponseBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    PassedOn(B),
    Full(FullBody),
    Streamed(StreamReceiver),
}

impl<B> ResponseBody<B> {
    /// A body of these bytes.
    pub fn whole(data: Bytes) -> Self {
        FullBody { data, trailers: None }.into()
    }

    pub(super) fn streamed(receiver: StreamReceiver) -> Self {
        Self(Kind::Streamed(receiver))
    }
}

impl<B> From<FullBody> for ResponseBody<B> {
    fn from(whole: FullBody) -> Self {
        Self(Kind::Full(whole))
    }
}

impl<B> From<Bytes> for ResponseBody<B> {
    fn from(data: Bytes) -> Self {
        Self::whole(data)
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

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame<BoxError> {
        match &mut self.get_mut().0 {
            Kind::PassedOn(body) => {
                Pin::new(body).poll_frame(context).map_err(Into::into).map_ok(|mut frame| {
                    if let Some(trailers) = frame.trailers_mut() {
                        remove_in_order(trailers, &IDEMPOTENCY_OUTCOME);
                    }
                    frame
                })
            }
            Kind::Full(whole) => Poll::Ready(whole.next_frame().map(Ok)),
            Kind::Streamed(receiver) => receiver.poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::PassedOn(body) => body.is_end_stream(),
            Kind::Full(whole) => whole.is_end(),
            Kind::Streamed(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::PassedOn(body) => body.size_hint(),
            // With a known length HTTP/1.1 is not chunked, and has no place for trailers.
            Kind::Full(FullBody { data, trailers: None }) => SizeHint::with_exact(data.len() as u64),
            Kind::Full(_) | Kind::Streamed(_) => SizeHint::new(),
        }
    }
}

/// The response to a request that is not guarded.
pub(crate) fn passed_on<B>(mut response: Response<B>) -> Response<ResponseBody<B>> {
    remove_in_order(response.headers_mut(), &IDEMPOTENCY_OUTCOME);
    response.map(|body| ResponseBody(Kind::PassedOn(body)))
}
