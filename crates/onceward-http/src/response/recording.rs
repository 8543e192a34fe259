//! Buffers a handler's response as it comes, in either mode, and turns it into the key's ending.

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use onceward::BoxError;
use onceward::raw::Ending;

use super::classify::Classification;
use super::stored::{StoredHead, omitted};
use crate::protocol::Endpoint;
use crate::wire::{Buffer, ByteBody, Charge, FullBody, content_length};

pub(crate) struct Recording<'a> {
    pub(super) endpoint: Endpoint<'a>,
    classification: Classification,
    status: StatusCode,
    /// It is encoded only if the response may be kept.
    head: Option<StoredHead>,
    /// The length at which a client takes the response to be over.
    length: Option<u64>,
    pub(super) received: u64,
    /// It is dropped once nobody needs the bytes.
    buffer: Option<Buffer>,
    trailers: Option<Box<HeaderMap>>,
}

/// What came from a body.
pub(crate) enum BodyEvent {
    Data(Bytes),
    End,
    Broken(BoxError),
}

impl<'a> Recording<'a> {
    pub(crate) fn start(
        endpoint: Endpoint<'a>,
        charge: Charge,
        head: &mut Parts,
        body: &impl ByteBody,
    ) -> Self {
        let (classification, status) = (Classification::of(endpoint, head), head.status);
        let length = match status {
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED => Some(0),
            _ if classification.status.is_head_only => Some(0),
            _ => body.size_hint().exact().or_else(|| content_length(&head.headers)),
        };
        let max_len = length.and_then(|length| usize::try_from(length).ok());
        let may_be_kept = classification.if_complete().is_kept();
        let head = may_be_kept.then(|| StoredHead::new(status, &head.headers, max_len.unwrap_or(0)));
        let buffer = Some(Buffer::new(charge, max_len.unwrap_or(usize::MAX)));
        Self { endpoint, classification, status, head, length, received: 0, buffer, trailers: None }
    }

    pub(crate) fn may_be_kept(&self) -> bool {
        self.classification.if_complete().is_kept()
    }

    /// The next event. Data must then be given to [`push`](Self::push). Cancelling it loses nothing.
    pub(crate) async fn next<B: ByteBody>(&mut self, body: &mut B) -> BodyEvent {
        while !body.is_end_stream() && self.trailers.is_none() {
            match body.frame().await.map(|frame| frame.map(|frame| frame.into_data()).map_err(Into::into)) {
                Some(Ok(Ok(data))) => return BodyEvent::Data(data),
                Some(Ok(Err(frame))) => self.trailers = frame.into_trailers().ok().map(Box::new),
                Some(Err(error)) => return BodyEvent::Broken(error),
                None => break,
            }
        }
        match self.length {
            Some(length) if self.received < length => {
                BodyEvent::Broken("the body is shorter than its length".into())
            }
            _ => BodyEvent::End,
        }
    }

    /// Adds data, and says whether the budget covers it. It is added either way.
    pub(crate) fn push(&mut self, data: Bytes) -> bool {
        self.received += data.len() as u64;
        self.buffer.as_mut().is_none_or(|buffer| buffer.push(data))
    }

    /// Whether a client that has all the data so far would take the response to be over.
    pub(super) fn looks_complete(&self) -> bool {
        self.length.is_some_and(|length| self.received >= length)
    }

    pub(super) fn will_be_stored(&self) -> bool {
        let size = usize::try_from(self.received).unwrap_or(usize::MAX);
        self.may_be_kept() && self.endpoint.route.operation.stores(size)
    }

    /// The data so far.
    pub(super) fn so_far(&self) -> Bytes {
        self.buffer.as_ref().map(Buffer::copy).unwrap_or_default()
    }

    pub(super) fn stop_buffering(&mut self) {
        self.buffer = None;
    }

    /// The ending of a complete response, and its buffered body. A large body stays charged until it is dropped.
    pub(crate) fn finish(mut self) -> (Ending, FullBody) {
        self.classification.finish(self.endpoint.protocol, self.trailers.as_deref_mut(), self.received > 0);
        let is_stored = self.will_be_stored();
        let data = self.buffer.take().map(Buffer::finish).map(|(data, charge)| charge.attach(data));
        let (data, trailers) = (data.unwrap_or_default(), self.trailers);
        let ending = self.classification.ending(self.classification.if_complete(), || match self.head {
            Some(head) if is_stored => head.finish(trailers.as_deref(), &data),
            _ => omitted(self.status),
        });
        (ending, FullBody { data, trailers })
    }

    pub(super) fn broken(&self) -> Ending {
        self.classification.ending(self.classification.if_broken(), || omitted(self.status))
    }
}
