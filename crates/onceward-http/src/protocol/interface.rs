//! The questions that the flow asks of a request's protocol, in the order in which it asks them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response, header, response};
use onceward::Verdict;

use crate::route::Route;
use crate::wire::{Budget, FoundKey, FullBody, Job, Payload, Problem};

pub(crate) trait Protocol: Send + Sync + 'static {
    /// Whether the request has a key, may have one or needs one. Any other passes through untouched.
    fn may_guard(&self, route: &Route, head: &Parts) -> bool;

    /// Where to look for the key. It fails where a key would go unseen.
    fn key_location(&self, route: &Route, head: &Parts) -> Result<KeyLocation, Problem>;

    /// Checks the part of the body that has been read, and may set a stricter timeout for the next chunk.
    fn check_partial_body(&self, _received: &[u8]) -> Result<Option<ChunkTimeout>, Problem> {
        Ok(None)
    }

    /// Finds the content in a complete body. It may refuse the request, before any claim or replay.
    fn decode(&self, endpoint: Endpoint, head: &Parts, bytes: Bytes) -> Fallible<Payload>;

    /// Finds the key at the paths of `key.field`.
    fn find_key_field(&self, paths: &Arc<[String]>, head: &Parts, body: &Payload) -> Fallible<FoundKey>;

    /// Whether a request with no key is refused.
    fn requires_key(&self, route: &Route) -> bool;

    /// The words that follow the name of `key.field` in that refusal.
    fn key_field_hint(&self) -> &'static str {
        ""
    }

    /// Refuses a key that can't be honoured.
    fn accept_key(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// What the head of the handler's response says.
    fn status(&self, route: &Route, head: &response::Parts) -> Status;

    /// What the end of the response says. It is asked only if the head gave no verdict.
    fn final_status(&self, _trailers: Option<&HeaderMap>, _had_data: bool) -> Status {
        Status { verdict: Some(Verdict::Unknown), ..Status::default() }
    }

    /// The response that tells a client of a problem.
    fn render(&self, route: &Route, problem: &Problem) -> Response<Bytes>;

    /// Makes a stored response one that the retry can read.
    fn adapt_replay(&self, endpoint: Endpoint, retry: &Parts, replay: &mut Replay) -> Result<(), Problem>;
}

pub(crate) type Replay = Response<FullBody>;
pub(crate) type Fallible<T> = Job<Result<T, Problem>>;

pub(crate) enum KeyLocation {
    Head,
    Body,
    /// The body, if its first bytes look like JSON or a form. Any other body is not buffered.
    BodyIfStructured,
}

pub(crate) struct ChunkTimeout {
    pub(crate) timeout: Duration,
    pub(crate) problem: fn() -> Problem,
}

/// What a response's status means.
#[derive(Clone, Copy, Default)]
pub(crate) struct Status {
    /// It is `None` while the status is still to come in the trailers.
    pub(crate) verdict: Option<Verdict>,
    /// The protocol's own number for it, which retries of an unknown key are told.
    pub(crate) code: Option<u16>,
    pub(crate) is_failure: bool,
    /// Whether the response is well-formed in its protocol, so that it can be replayed.
    pub(crate) is_replayable: bool,
    /// Whether the response ends with its head.
    pub(crate) is_head_only: bool,
}

impl Status {
    pub(super) fn of_http(route: &Route, head: &response::Parts) -> Self {
        let (code, has_retry_after) = (head.status.as_u16(), head.headers.contains_key(header::RETRY_AFTER));
        let verdict = Some(route.settings().status_table.verdict(code, has_retry_after));
        Self { verdict, code: Some(code), is_failure: code >= 400, is_replayable: true, is_head_only: false }
    }
}

/// All that applies to one request.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    pub(crate) route: &'a Route,
    pub(crate) protocol: &'a dyn Protocol,
    pub(crate) budget: &'a Arc<Budget>,
}

impl Endpoint<'_> {
    /// The response for a problem, which has the problem among its extensions.
    pub(crate) fn render<B: From<Bytes>>(self, problem: Problem) -> Response<B> {
        let mut response = self.protocol.render(self.route, &problem);
        response.extensions_mut().insert(problem);
        response.map(B::from)
    }
}
