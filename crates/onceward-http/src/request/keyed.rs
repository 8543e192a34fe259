//! A request that has passed its checks, on its way to the engine.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use onceward::raw::{self, Compare, Recover, Stored, Subject};
use onceward::{BoxError, Error, Fingerprint, Recovery, Refusal, Unsettled};

use super::body::Buffered;
use crate::budget::Charge;
use crate::grpc::{self, Protocol};
use crate::guard::{Guard, Route, whole_uri};
use crate::response::{replay, stored_within};
use crate::{Attempt, Problem, RecoveryRequest, RequestBody, ResponseBody};

pub(crate) struct Keyed<'a> {
    guard: &'a Guard,
    route: &'a Route,
    head: Parts,
    body: Buffered,
    key: String,
    scope: Option<Bytes>,
    credentials: Vec<u8>,
    fingerprint: Fingerprint,
    /// The method and path, for operators. The query is left out, since it may hold secrets.
    label: String,
}

impl<'a> Keyed<'a> {
    pub(super) fn new(
        guard: &'a Guard,
        route: &'a Route,
        head: Parts,
        body: Buffered,
        key: String,
        (scope, credentials): (Option<Bytes>, Vec<u8>),
        fingerprint: Fingerprint,
    ) -> Self {
        let label = [head.method.as_str(), " ", whole_uri(&head).path()].concat();
        Self { guard, route, head, body, key, scope, credentials, fingerprint, label }
    }

    pub(crate) fn replay<B>(&self, stored: &Stored) -> Response<ResponseBody<B>> {
        let readable = replay(stored, &self.guard.budget).and_then(|mut response| {
            if self.route.protocol == Protocol::Grpc {
                let limit = self.route.settings().response_limit;
                grpc::make_readable(&mut response, &self.head.headers, limit, &self.guard.budget)?;
            }
            Ok(response.map(ResponseBody::from))
        });
        readable.unwrap_or_else(|problem| problem.render(self.route).map(ResponseBody::whole))
    }

    pub(crate) fn refusal(&self, error: Error) -> Response<Bytes> {
        let own_answer = match (&error, &self.guard.fingerprinter.recipe) {
            (Error::NotRun(Refusal::RequestMismatch), Some(recipe)) => recipe.mismatch(&self.head),
            _ => None,
        };
        own_answer.unwrap_or_else(|| Problem::from(error).render(self.route))
    }

    /// The request for the handler, and its body's charge, to hold while that runs.
    pub(crate) fn into_request<B>(self, attempt: &onceward::Attempt) -> (Request<RequestBody<B>>, Charge) {
        let (body, charge) = self.body.into_body();
        let mut request = Request::from_parts(self.head, body);
        request.extensions_mut().insert(Attempt(attempt.clone()));
        (request, charge)
    }
}

impl Subject for Keyed<'_> {
    fn request(&self) -> raw::Request<'_> {
        let has_recipe =
            self.guard.fingerprinter.recipe.is_some() && self.route.settings().fingerprint.enabled;
        raw::Request {
            key: &self.key,
            scope: self.scope.as_deref(),
            credentials: &self.credentials,
            fingerprint: &self.fingerprint,
            compare: has_recipe.then_some(self as &dyn Compare),
            route: &self.label,
            recover: self.route.recover.is_some().then_some(self as &dyn Recover),
        }
    }
}

impl Compare for Keyed<'_> {
    fn is_retry_of(&self, first: &Fingerprint, retry: &Fingerprint) -> bool {
        self.guard.fingerprinter.recipe.as_ref().is_some_and(|recipe| recipe.matches(first, retry))
    }
}

impl Recover for Keyed<'_> {
    fn recover(&self, attempt: Unsettled) -> BoxFuture<'_, Result<Recovery<Stored>, BoxError>> {
        Box::pin(async move {
            let Some(hook) = &self.route.recover else { return Ok(Recovery::CantTell) };
            let request = Request::from_parts(self.head.clone(), self.body.bytes.clone());
            let recovery = hook(RecoveryRequest { attempt, request, scope: self.scope.clone() }).await?;
            Ok(recovery.map(|response| stored_within(&self.route.operation, &response)))
        })
    }
}
