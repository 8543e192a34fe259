//! A request's body, as the layer reads it and as the handler gets it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use onceward::BoxError;

use super::found_key::FoundKey;

/// Any body that the layer can read.
pub(crate) trait ByteBody: Body<Data = Bytes, Error: Into<BoxError>> + Unpin {}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> ByteBody for B {}

pub(crate) type PollFrame<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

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
pub struct RequestBody<B> {
    /// The part that the layer has read.
    pub(crate) read: FullBody,
    pub(crate) rest: Option<B>,
}

impl<B> RequestBody<B> {
    pub(crate) fn streamed(body: B) -> Self {
        Self { read: FullBody::default(), rest: Some(body) }
    }

    pub(crate) fn full(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self { read: FullBody { data, trailers }, rest: None }
    }

    /// Whether the layer has read it all, so that its length is known.
    pub fn is_buffered(&self) -> bool {
        self.rest.is_none()
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PollFrame<B::Error> {
        match (self.read.next_frame(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(context),
            (frame, _) => Poll::Ready(frame.map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_end() && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), B::size_hint);
        rest + SizeHint::with_exact(self.read.data.len() as u64)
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
