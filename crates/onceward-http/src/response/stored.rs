//! A response as it is stored: the format byte, then status, headers and trailers in postcard's encoding, then the
//! body. The note of a response that was not stored is its status, in two big-endian bytes.

use bytes::Bytes;
use http::header::{HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Response, StatusCode};
use onceward::raw::Stored;
use onceward::{Doubt, Error, Operation};
use serde_bytes::Bytes as ByteSlice;

use crate::protocol::{Endpoint, Replay, reports_failure, take_trailers};
use crate::wire::{
    Charge, FullBody, IDEMPOTENCY_OUTCOME, IDEMPOTENT_REPLAYED, Problem, SMALL_BODY, is_hop_by_hop,
    remove_in_order,
};

const FORMAT: u8 = 1;

type StoredFields<'a> = smallvec::SmallVec<[(&'a ByteSlice, &'a ByteSlice); 8]>;

/// The record of this response, for settling an unknown key with
/// [`Admin::resolve`](onceward::admin::Admin::resolve). The response has the content type and the
/// framing of its protocol.
pub fn stored_response(response: &Response<Bytes>) -> Stored {
    let mut headers = response.headers().clone();
    // It was not measured by a server, and a wrong one would break each replay.
    remove_in_order(&mut headers, &http::header::CONTENT_LENGTH);
    remove_in_order(&mut headers, &IDEMPOTENCY_OUTCOME);
    let trailers = take_trailers(&mut headers);
    StoredHead::new(response.status(), &headers, response.body().len())
        .finish(trailers.as_ref(), response.body())
}

pub(crate) fn stored_within(operation: &Operation, response: &Response<Bytes>) -> Stored {
    if operation.stores(response.body().len()) {
        stored_response(response)
    } else {
        omitted(response.status())
    }
}

pub(super) fn omitted(status: StatusCode) -> Stored {
    Stored::Omitted(note(status.as_u16()))
}

pub(super) fn note(status: u16) -> Bytes {
    Bytes::copy_from_slice(&status.to_be_bytes())
}

pub(super) fn status_of(stored: &Stored) -> Option<u16> {
    match stored {
        Stored::Omitted(note) => note.first_chunk().copied().map(u16::from_be_bytes),
        _ => Some(postcard::take_from_bytes(stored.bytes().strip_prefix(&[FORMAT])?).ok()?.0),
    }
}

/// The start of a record, made before the response's head leaves for the client.
pub(super) struct StoredHead {
    is_failure: bool,
    encoded: Vec<u8>,
}

impl StoredHead {
    pub(super) fn new(status: StatusCode, headers: &HeaderMap, expected_body: usize) -> Self {
        let mut encoded = Vec::with_capacity(48 * headers.len() + 8 + expected_body.min(SMALL_BODY));
        append(&(FORMAT, status.as_u16(), storable(headers)), &mut encoded);
        Self { is_failure: status.as_u16() >= 400 || reports_failure(headers), encoded }
    }

    pub(super) fn finish(mut self, trailers: Option<&HeaderMap>, body: &[u8]) -> Stored {
        append(&trailers.map(storable), &mut self.encoded);
        self.encoded.reserve_exact(body.len());
        self.encoded.extend_from_slice(body);
        if self.is_failure || trailers.is_some_and(reports_failure) {
            Stored::Failure(self.encoded.into())
        } else {
            Stored::Value(self.encoded.into())
        }
    }
}

fn append(value: &impl serde::Serialize, out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("plain fields always fit a vector");
}

fn storable(headers: &HeaderMap) -> StoredFields<'_> {
    let is_for_first_caller = |name: &HeaderName| {
        matches!(
            name.as_str(),
            "set-cookie"
                | "set-cookie2"
                | "www-authenticate"
                | "proxy-authenticate"
                | "authentication-info"
                | "proxy-authentication-info"
                | "date"
        )
    };
    let kept = headers.iter().filter(|(name, _)| !is_for_first_caller(name) && !is_hop_by_hop(name, headers));
    kept.map(|(name, value)| (ByteSlice::new(name.as_ref()), ByteSlice::new(value.as_bytes()))).collect()
}

pub(crate) fn replay(endpoint: Endpoint, stored: &Stored, retry: &Parts) -> Result<Replay, Problem> {
    if let Stored::Omitted(_) = stored {
        return Err(Problem::not_stored(status_of(stored)));
    }
    let bytes = Charge::cover(endpoint.budget, stored.bytes().clone())?;
    let cause = "its result is not an HTTP response that this version knows";
    let mut response = decode(&bytes).ok_or_else(|| Error::MayHaveRun(Doubt::Unreadable(cause.into())))?;
    endpoint.protocol.adapt_replay(endpoint, retry, &mut response)?;
    Ok(response)
}

fn decode(stored: &Bytes) -> Option<Response<FullBody>> {
    let encoded = stored.strip_prefix(&[FORMAT])?;
    let ((status, headers, trailers), body) =
        postcard::take_from_bytes::<(u16, StoredFields, Option<StoredFields>)>(encoded).ok()?;
    let map = |fields: StoredFields<'_>| {
        let mut map = HeaderMap::try_with_capacity(fields.len() + 2).ok()?;
        for (name, value) in fields {
            let value = HeaderValue::from_maybe_shared(stored.slice_ref(value)).ok()?;
            map.try_append(HeaderName::from_bytes(name).ok()?, value).ok()?;
        }
        Some(map)
    };
    let trailers = match trailers {
        Some(trailers) => Some(Box::new(map(trailers)?)),
        None => None,
    };
    let mut response = Response::new(FullBody { data: stored.slice_ref(body), trailers });
    *response.status_mut() = StatusCode::from_u16(status).ok().filter(|status| !status.is_informational())?;
    *response.headers_mut() = map(headers)?;
    response.headers_mut().try_insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true")).ok()?;
    Some(response)
}
