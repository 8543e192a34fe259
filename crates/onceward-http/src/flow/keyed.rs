//! A request with its key, caller and fingerprint. The engine asks it to compare itself with a stored record.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response, header};
use onceward::raw::{self, Compare, First, KeySpace, Recover, Stored, Subject};
use onceward::{BoxError, Doubt, Error, Fingerprint, Recovery, Refusal, Unsettled};
use parking_lot::Mutex;

use super::attempt::Attempt;
use crate::protocol::Endpoint;
use crate::request::{BufferedBody, Placement, Rejection, candidates, fingerprint, format1};
use crate::response::stored_within;
use crate::route::{Binding, Difference, KeySpaces, OtherTable, RecoveryRequest, Verbatim};
use crate::wire::{Charge, Problem, RequestBody, original_uri, remove_in_order};

pub(crate) struct KeyedRequest<'a> {
    endpoint: Endpoint<'a>,
    pub(super) head: Parts,
    body: BufferedBody,
    key: String,
    /// The caller, as the route names it.
    scope: Option<Bytes>,
    placement: Placement,
    fingerprint: Fingerprint,
    verbatim: Verbatim,
    binding: Vec<u8>,
    /// What the last comparison found, for the log if it ends in a refusal.
    difference: Mutex<Option<Box<Difference>>>,
    /// The method and path, for operators. The query is left out, since it may contain secrets.
    label: String,
}

impl<'a> KeyedRequest<'a> {
    pub(super) fn new(
        endpoint: Endpoint<'a>,
        head: Parts,
        body: BufferedBody,
        key: String,
        scope: Option<Bytes>,
        (fingerprint, verbatim): (Fingerprint, Verbatim),
    ) -> Self {
        let label = [head.method.as_str(), " ", original_uri(&head).path()].concat();
        let placement = Placement { operation: None, is_scoped: scope.is_some(), scope: scope.clone() };
        let (binding, difference) = Default::default();
        Self {
            endpoint,
            head,
            body,
            key,
            scope,
            placement,
            fingerprint,
            verbatim,
            binding,
            difference,
            label,
        }
    }

    /// Moves the request to another key space if its record is there, and binds it to its headers.
    pub(super) async fn bind(&mut self, key_spaces: &KeySpaces) -> Result<(), Rejection> {
        let others = key_spaces.others(&self.head).await.map_err(|error| self.refuse(error.into()))?;
        if others.is_some() || self.endpoint.route.previous_scope.is_some() {
            self.placement = Box::pin(self.choose_placement(others.as_deref().unwrap_or_default())).await?;
        }
        let verbatim = self.endpoint.route.recipe.is_none().then_some(self.verbatim);
        let mut binding = Binding::of(&self.head, &self.endpoint.route.header_rules, &self.key, verbatim);
        binding.scope_source = self.endpoint.route.scope_source.filter(|_| self.placement.is_scoped);
        self.binding = binding.encode();
        Ok(())
    }

    fn refuse(&self, refusal: Refusal) -> Problem {
        self.endpoint.route.operation.report_refusal(&self.key, &refusal);
        refusal.into()
    }

    async fn choose_placement(&self, others: &[OtherTable]) -> Result<Placement, Rejection> {
        let (operation, own) = (&self.endpoint.route.operation, self.placement.clone());
        let (mut placements, own) = candidates(self.endpoint.route, &self.head, own, others).await?;
        let spaces = Vec::from_iter(placements.iter().map(|placement| KeySpace {
            operation: placement.operation.as_deref().unwrap_or(operation.name()),
            scope: placement.scope.as_deref(),
        }));
        let chosen = operation.choose_key_space(&self.request(), &spaces, own).await;
        Ok(placements.swap_remove(chosen.map_err(|refusal| self.refuse(refusal))?))
    }

    pub(crate) fn refusal(&self, error: Error) -> Response<Bytes> {
        if matches!(error, Error::NotRun(Refusal::CallerMismatch | Refusal::RequestMismatch)) {
            let (route, key) = (&self.label, &self.key);
            match self.difference.lock().take() {
                Some(difference) => difference.log(route, key),
                None => tracing::warn!(?route, ?key, "a retry was refused: {error}"),
            }
        }
        let own_answer = match (&error, &self.endpoint.route.recipe) {
            (Error::NotRun(Refusal::RequestMismatch), Some(recipe)) => recipe.mismatch(&self.head),
            _ => None,
        };
        own_answer.unwrap_or_else(|| self.endpoint.render(error.into()))
    }

    /// The request for the handler, and its body's charge, which is to be kept while the handler runs.
    pub(crate) fn into_request<B>(self, attempt: &onceward::Attempt) -> (Request<RequestBody<B>>, Charge) {
        let BufferedBody { payload, trailers, charge } = self.body;
        let mut request = Request::from_parts(self.head, RequestBody::full(payload.bytes, trailers));
        // A tunnel could not be recorded, and a server is free to ignore the offer.
        remove_in_order(request.headers_mut(), &header::UPGRADE);
        request.extensions_mut().insert(Attempt(attempt.clone()));
        (request, charge)
    }
}

impl Subject for KeyedRequest<'_> {
    fn request(&self) -> raw::Request<'_> {
        raw::Request {
            key: &self.key,
            scope: self.placement.scope.as_deref(),
            operation: self.placement.operation.as_deref(),
            binding: &self.binding,
            fingerprint: &self.fingerprint,
            compare: self,
            route: &self.label,
            recover: self.endpoint.route.recover.is_some().then_some(self as &dyn Recover),
        }
    }
}

impl Compare for KeyedRequest<'_> {
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error> {
        let (route, stored) = (self.endpoint.route, first.fingerprint());
        let matches = |retry: &Fingerprint| match &route.recipe {
            Some(recipe) => recipe.matches(&stored, retry),
            None => stored == *retry,
        };
        let is_same = if first.binding().is_empty() {
            let credentials =
                self.placement.scope.is_none().then(|| format1::credentials(route, &self.head.headers));
            if !first.had_credentials(&credentials.unwrap_or_default()) {
                return Err(Refusal::CallerMismatch.into());
            }
            let in_format1 = || fingerprint::in_format1(route, &self.head, &self.body.payload);
            matches(retry) || in_format1().is_some_and(|retry| matches(&retry))
        } else {
            let damaged = || Error::MayHaveRun(Doubt::Unreadable("it is damaged".into()));
            let (first, own) =
                Binding::decode(first.binding()).zip(Binding::decode(&self.binding)).ok_or_else(damaged)?;
            let is_scoped = own.scope_source.is_some() && own.scope_source == first.scope_source;
            let difference = Difference::between(&first, &own, &route.header_rules, is_scoped);
            let refusal = difference.as_ref().map(Difference::refusal);
            *self.difference.lock() = difference.map(Box::new);
            refusal.map_or(Ok(()), Err)?;
            first.verbatim == Some(self.verbatim) || matches(retry)
        };
        if is_same { Ok(()) } else { Err(Refusal::RequestMismatch.into()) }
    }
}

impl Recover for KeyedRequest<'_> {
    fn recover(&self, attempt: Unsettled) -> BoxFuture<'_, Result<Recovery<Stored>, BoxError>> {
        Box::pin(async move {
            let Some(hook) = &self.endpoint.route.recover else { return Ok(Recovery::CantTell) };
            let request = Request::from_parts(self.head.clone(), self.body.payload.bytes.clone());
            let recovery = hook(RecoveryRequest { attempt, request, scope: self.scope.clone() }).await?;
            Ok(recovery.map(|response| stored_within(&self.endpoint.route.operation, &response)))
        })
    }
}
