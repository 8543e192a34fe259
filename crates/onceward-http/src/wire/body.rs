//! A request's body, as the layer reads it and as the handler gets it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use super::found_key::FoundKey;

/// A body that is all in memory.
#[derive(Debug, Default)]
pub(crate) struct FullBody {
    pub(crate) data: Bytes,
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl FullBody {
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

/// The body that the service inside the layer gets: buffered if the request is guarded, and otherwise as it came.
#[derive(Debug)]
pub struct RequestBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    /// The part that has been read already, and the rest.
    Streamed(FullBody, B),
    Full(FullBody),
}

impl<B> RequestBody<B> {
    pub(crate) fn streamed(body: B) -> Self {
        Self::after(FullBody::default(), body)
    }

    pub(crate) fn after(start: FullBody, rest: B) -> Self {
        Self(Kind::Streamed(start, rest))
    }

    pub(crate) fn full(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self(Kind::Full(FullBody { data, trailers }))
    }

    /// Whether the layer has read it all, so that its length is known.
    pub fn is_buffered(&self) -> bool {
        matches!(self.0, Kind::Full(_))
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
            Kind::Streamed(whole, _) | Kind::Full(whole) => Poll::Ready(whole.next_frame().map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Streamed(start, body) => start.is_end() && body.is_end_stream(),
            Kind::Full(whole) => whole.is_end(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Streamed(start, body) => body.size_hint() + SizeHint::with_exact(start.data.len() as u64),
            Kind::Full(whole) => SizeHint::with_exact(whole.data.len() as u64),
        }
    }
}

/// A request's bytes, and what its protocol has decoded from them.
#[derive(Clone, Default)]
pub(crate) struct Payload {
    pub(crate) bytes: Bytes,
    /// The bytes with their `Content-Encoding` undone, if they have one that can be.
    pub(crate) decompressed: Option<Bytes>,
    pub(crate) message: Option<Arc<Message>>,
}

/// A binary message that a protocol has taken out of its framing.
#[derive(Default)]
pub(crate) struct Message {
    /// It is decompressed, unless `unknown_encoding` is set.
    pub(crate) content: Bytes,
    pub(crate) unknown_encoding: Option<Vec<u8>>,
    /// Its canonical form, if it has a schema.
    pub(crate) json: Option<Bytes>,
    /// The key at the paths of `key.field`.
    pub(crate) key: FoundKey,
}

impl Payload {
    /// What the application reads in the end.
    pub(crate) fn content(&self) -> &Bytes {
        self.decompressed.as_ref().unwrap_or_else(|| self.as_sent())
    }

    /// What the application's closures are given: the message if there is one, and otherwise the bytes.
    pub(crate) fn as_sent(&self) -> &Bytes {
        self.message.as_ref().map_or(&self.bytes, |message| &message.content)
    }
}
