//! A handler's response as far as it has come, and what it will do to the key.

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use onceward::raw::Ending;
use onceward::{BoxError, Operation};

use super::Whole;
use super::stored::{StoredHead, omitted};
use super::verdict::Judgement;
use crate::budget::{Buffer, Charge};
use crate::guard::Route;
use crate::headers::content_length;

/// A response as far as it has come, in either mode.
pub(crate) struct Recording {
    judgement: Judgement,
    status: StatusCode,
    /// There while the response may be kept.
    head: Option<StoredHead>,
    /// The length at which a client takes the response to be over.
    length: Option<u64>,
    pub(super) received: u64,
    /// Gone once nobody needs the bytes.
    buffer: Option<Buffer>,
    trailers: Option<Box<HeaderMap>>,
}

/// What came from a body.
pub(crate) enum Piece {
    Data(Bytes),
    End,
    Broken(BoxError),
}

impl Recording {
    pub(crate) fn start(charge: Charge, route: &Route, head: &mut Parts, body: &impl Body) -> Self {
        let (judgement, status) = (Judgement::of(head, route), head.status);
        let length = match status {
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED => Some(0),
            _ if judgement.head_is_all => Some(0),
            _ => body.size_hint().exact().or_else(|| content_length(&head.headers)),
        };
        let ceiling = length.and_then(|length| usize::try_from(length).ok());
        let head =
            judgement.whole().is_kept().then(|| StoredHead::new(status, &head.headers, ceiling.unwrap_or(0)));
        let buffer = Some(Buffer::charging(charge, ceiling.unwrap_or(usize::MAX)));
        Self { judgement, status, head, length, received: 0, buffer, trailers: None }
    }

    pub(crate) fn may_be_kept(&self) -> bool {
        self.judgement.whole().is_kept()
    }

    /// The next piece. Data must then be given to [`push`](Self::push). Cancelling it loses nothing.
    pub(crate) async fn next<B>(&mut self, body: &mut B) -> Piece
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        while !body.is_end_stream() && self.trailers.is_none() {
            match body.frame().await.map(|frame| frame.map(|frame| frame.into_data()).map_err(Into::into)) {
                Some(Ok(Ok(data))) => return Piece::Data(data),
                Some(Ok(Err(frame))) => self.trailers = frame.into_trailers().ok().map(Box::new),
                Some(Err(error)) => return Piece::Broken(error),
                None => break,
            }
        }
        match self.length {
            Some(length) if self.received < length => {
                Piece::Broken("the body is shorter than its length".into())
            }
            _ => Piece::End,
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

    pub(super) fn will_be_stored(&self, operation: &Operation) -> bool {
        self.may_be_kept() && operation.stores(usize::try_from(self.received).unwrap_or(usize::MAX))
    }

    /// The data so far.
    pub(super) fn so_far(&self) -> Bytes {
        self.buffer.as_ref().map(Buffer::copy).unwrap_or_default()
    }

    pub(super) fn stop_buffering(&mut self) {
        self.buffer = None;
    }

    /// The ending of a response that came whole, its buffered body, and that body's charge.
    pub(crate) fn finish(mut self, operation: &Operation) -> (Ending, Whole, Option<Charge>) {
        self.judgement.conclude(self.trailers.as_deref_mut(), self.received > 0);
        let is_stored = self.will_be_stored(operation);
        let (data, charge) = self.buffer.take().map(Buffer::finish).unzip();
        let (data, trailers) = (data.unwrap_or_default(), self.trailers);
        let ending = self.judgement.ending(self.judgement.whole(), || match self.head {
            Some(head) if is_stored => head.finish(trailers.as_deref(), &data),
            _ => omitted(self.status),
        });
        (ending, Whole { data, trailers }, charge)
    }

    pub(super) fn broken(&self) -> Ending {
        self.judgement.ending(self.judgement.broken(), || omitted(self.status))
    }
}

impl Whole {
    /// Keeps a large body charged until the client has taken it.
    pub(crate) fn charged(self, charge: Option<Charge>) -> Self {
        match charge {
            Some(charge) => Self { data: charge.attach(self.data), ..self },
            None => self,
        }
    }
}
