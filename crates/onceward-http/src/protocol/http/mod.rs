//! Plain HTTP, which is the protocol of every request that no other protocol claims.

mod dialect;
mod key_field;
mod replay;

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, response};

use super::interface::{Endpoint, Fallible, KeyLocation, Protocol, Replay, Status};
use crate::route::{KeyFrom, Route};
use crate::wire::{
    Charge, DecodeError, FoundKey, Job, Media, Payload, Problem, SMALL_BODY, codings, decode_all,
};

pub(crate) struct Http;

impl Protocol for Http {
    fn may_guard(&self, route: &Route, head: &Parts) -> bool {
        route.key_required || route.key.may_be_in(head)
    }

    fn key_location(&self, route: &Route, head: &Parts) -> Result<KeyLocation, Problem> {
        let is_opaque = || Media::of(&head.headers) == Media::Other && codings(&head.headers).is_empty();
        Ok(match route.key {
            KeyFrom::Header(_) | KeyFrom::Query(_) => KeyLocation::Head,
            KeyFrom::Field(_) if is_opaque() => KeyLocation::BodyIfStructured,
            KeyFrom::Field(_) | KeyFrom::Hook(_) => KeyLocation::Body,
        })
    }

    fn decode(&self, endpoint: Endpoint, head: &Parts, bytes: Bytes) -> Fallible<Payload> {
        let (codings, body) = (codings(&head.headers), Payload { bytes, ..Payload::default() });
        if codings.is_empty() {
            return Job::Done(Ok(body));
        }
        let (limit, budget) = (endpoint.route.settings().request_limit, endpoint.budget.clone());
        Job::Blocking(Box::new(move || match decode_all(&codings, &body.bytes, limit) {
            Ok(content) => Ok(Payload { decompressed: Some(Charge::cover(&budget, content)?), ..body }),
            Err(DecodeError::TooLarge) => Err(Problem::too_large(limit)),
            // Such a body counts by its bytes, and the application decides whether to accept it.
            Err(DecodeError::UnknownCoding | DecodeError::Corrupt(_)) => Ok(body),
        }))
    }

    fn find_key_field(&self, paths: &Arc<[String]>, head: &Parts, body: &Payload) -> Fallible<FoundKey> {
        if body.decompressed.is_none() && !body.bytes.is_empty() && !codings(&head.headers).is_empty() {
            return Job::Done(Err(key_field::unsearchable("its Content-Encoding can't be undone")));
        }
        let (media, body, paths) = (Media::of(&head.headers), body.content().clone(), paths.clone());
        Job::new(body.len() <= SMALL_BODY, move || key_field::find(&media, &body, &paths))
    }

    fn requires_key(&self, route: &Route) -> bool {
        route.key_required
    }

    fn key_field_hint(&self) -> &'static str {
        " of a JSON or form body"
    }

    fn status(&self, route: &Route, head: &response::Parts) -> Status {
        Status::of_http(route, head)
    }

    fn render(&self, route: &Route, problem: &Problem) -> Response<Bytes> {
        dialect::render(problem, route)
    }

    fn adapt_replay(&self, endpoint: Endpoint, retry: &Parts, response: &mut Replay) -> Result<(), Problem> {
        replay::adapt(endpoint, &retry.headers, response)
    }
}
