//! The path of every request, for any framework, protocol and mode.
//!
//! 1. Route: the path selects the settings, and the head selects the protocol.
//! 2. Key: it is found in the head or the body. A request with none is refused, or runs unguarded.
//! 3. Caller: the route's scope names it.
//! 4. Fingerprint: the body is read and hashed, and the headers are bound to the record.
//! 5. Run: the engine claims the key and calls the handler, or else replays or refuses.
//! 6. Record: the response goes to the store, under a lease (`leased.rs`) or in a transaction (`transactional.rs`).

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use onceward::Error;
use onceward::policy::{Code, EmptyBody};
use onceward::raw::{Ended, Run};

use super::attempt::Attempt;
use super::keyed::KeyedRequest;
use crate::protocol::{Endpoint, KeyLocation, Protocols};
use crate::request::{BodyReader, BufferedBody, Rejection, fingerprint, key, scope};
use crate::response::{ResponseBody, replay};
use crate::route::{KeySpaces, Route, RoutePatterns};
use crate::wire::{Budget, ByteBody, Problem, RequestBody, check_host, original_uri};

/// What a layer knows after start-up.
pub(crate) struct Flow {
    /// The route of the paths that match no pattern.
    pub(crate) default_route: Route,
    /// One route for each of `patterns`.
    pub(crate) routes: Vec<Route>,
    pub(crate) patterns: RoutePatterns,
    pub(crate) protocols: Protocols,
    pub(crate) budget: Arc<Budget>,
    pub(crate) key_spaces: KeySpaces,
}

pub(crate) type Answer<Out, E> = Result<Response<ResponseBody<Out>>, E>;

/// How the shared part of the flow has ended.
pub(super) enum Served<In, Out, H, T> {
    /// The request has no key and needs none, so the mode is given its handler back.
    Keyless(Request<RequestBody<In>>, H),
    /// It is answered by a replay or a refusal, and the handler did not run.
    Answered(Response<ResponseBody<Out>>),
    Ran(T, Result<Ended, Error>),
}

/// The result of steps 2 and 3. A keyless request has a body here if that had to be read to tell.
enum Identified {
    WithKey { key: String, scope: Option<Bytes>, body: BufferedBody },
    Keyless(Option<BufferedBody>),
}

impl Flow {
    pub(crate) fn guards_method(method: &str) -> bool {
        matches!(method, "POST" | "PUT" | "PATCH" | "DELETE")
    }

    pub(crate) fn route_at(&self, path: &str) -> &Route {
        self.patterns.find(path).map_or(&self.default_route, |index| &self.routes[index])
    }

    /// Step 1: the route.
    pub(crate) fn endpoint(&self, head: &Parts) -> Endpoint<'_> {
        let route = self.route_at(original_uri(head).path());
        Endpoint { route, protocol: self.protocols.select(head), budget: &self.budget }
    }

    /// Whether a request needs the further steps. Any other passes through with its body untouched.
    pub(crate) fn may_guard(&self, head: &Parts) -> bool {
        Self::guards_method(head.method.as_str()) && {
            let Endpoint { route, protocol, .. } = self.endpoint(head);
            route.settings().enabled && protocol.may_guard(route, head)
        }
    }

    /// Steps 2 to 6. `run` is the mode's call to the engine, which runs the handler and records its response.
    pub(super) async fn serve<'a, In: ByteBody, Out, H, T, Fut>(
        &self,
        endpoint: Endpoint<'a>,
        (head, body): (Parts, In),
        handler: H,
        run: impl FnOnce(KeyedRequest<'a>, H) -> Fut,
    ) -> Served<In, Out, H, T>
    where
        Fut: Future<Output = Run<KeyedRequest<'a>, T>>,
    {
        // Steps 2 and 3: the key and the caller.
        let mut reader = BodyReader::new(endpoint, body);
        let (key, scope, body) = match identify(endpoint, &head, &mut reader).await {
            Ok(Identified::WithKey { key, scope, body }) => (key, scope, body),
            Ok(Identified::Keyless(body)) => {
                return Served::Keyless(Request::from_parts(head, reader.into_body(body)), handler);
            }
            Err(rejection) => {
                Box::pin(reader.discard(&head)).await;
                return Served::Answered(reject(endpoint, rejection));
            }
        };
        drop(reader);

        // Step 4: the fingerprint, the key space and the binding.
        let digests = fingerprint::of(endpoint.route, &head, &body.payload, &key).run().await;
        let mut request = KeyedRequest::new(endpoint, head, body, key, scope, digests);
        if let Err(rejection) = request.bind(&self.key_spaces).await {
            return Served::Answered(reject(endpoint, rejection));
        }

        // Steps 5 and 6: run and record.
        match run(request, handler).await {
            Run::Ran(answer, ended) => Served::Ran(answer, ended),
            Run::Replayed(request, stored) => {
                Served::Answered(match replay(endpoint, &stored, &request.head) {
                    Ok(response) => response.map(Into::into),
                    Err(problem) => endpoint.render(problem),
                })
            }
            Run::Refused(request, error) => Served::Answered(request.refusal(error).map(Into::into)),
        }
    }
}

/// Checks a request in this order: key, caller, size, empty body. The body is read as late as possible.
async fn identify<B: ByteBody>(
    endpoint: Endpoint<'_>,
    head: &Parts,
    reader: &mut BodyReader<'_, B>,
) -> Result<Identified, Rejection> {
    let Endpoint { route, protocol, .. } = endpoint;
    if head.extensions.get::<Attempt>().is_some() {
        let detail = "two idempotency layers wrap this route, so nothing ran; remove one";
        return Err(Problem::misconfigured(detail).into());
    }

    let is_in_body = match protocol.key_location(route, head)? {
        KeyLocation::Head => false,
        KeyLocation::Body => true,
        KeyLocation::BodyIfStructured => Box::pin(reader.looks_structured()).await?,
    };
    let body = if is_in_body { Some(Box::pin(reader.read(head)).await?) } else { None };
    let key = match key::find(endpoint, head, body.as_ref().map(|body| &body.payload)).await? {
        Some(key) => key,
        None if protocol.requires_key(route) => return Err(key::missing(endpoint).into()),
        None => return Ok(Identified::Keyless(body)),
    };
    protocol.accept_key()?;

    // A request that a test makes by hand has no host.
    check_host(head, false)?;
    let scope = match &route.scope {
        Some(source) => Some(scope::find(source, head).await?),
        None => None,
    };

    let body = match body {
        Some(body) => body,
        None => reader.read(head).await?,
    };
    if body.payload.content().is_empty() && route.settings().fingerprint.empty_body == EmptyBody::Reject {
        return Err(Problem::new(Code::BodyEmpty, "this request needs a body; nothing ran").into());
    }
    Ok(Identified::WithKey { key, scope, body })
}

fn reject<B>(endpoint: Endpoint, rejection: Rejection) -> Response<ResponseBody<B>> {
    match rejection {
        Rejection::Problem(problem) => endpoint.render(problem),
        Rejection::Response(response) => response.map(Into::into),
    }
}
