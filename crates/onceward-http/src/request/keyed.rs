//! A request that has passed its checks, on its way to the engine.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response, header};
use onceward::raw::{self, Compare, First, KeySpace, Recover, Stored, Subject};
use onceward::{BoxError, Doubt, Error, Fingerprint, Recovery, Refusal, Unsettled};
use parking_lot::Mutex;

use super::Refused;
use super::body::Buffered;
use super::placement::{Placement, candidates};
use crate::binding::{Binding, Difference, Verbatim, format1};
use crate::budget::Charge;
use crate::grpc::{self, Protocol};
use crate::guard::{Guard, Route, whole_uri};
use crate::headers::remove_in_order;
use crate::key_space::OtherTable;
use crate::response::{make_acceptable, replay, stored_within};
use crate::{Attempt, Problem, RecoveryRequest, RequestBody, ResponseBody};

pub(crate) struct Keyed<'a> {
    guard: &'a Guard,
    route: &'a Route,
    head: Parts,
    body: Buffered,
    key: String,
    /// The caller, as the route names it.
    scope: Option<Bytes>,
    placement: Placement,
    fingerprint: Fingerprint,
    verbatim: Verbatim,
    binding: Vec<u8>,
    /// What the last comparison found, for the log if it ends in a refusal.
    difference: Mutex<Option<Box<Difference>>>,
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
        scope: Option<Bytes>,
        (fingerprint, verbatim): (Fingerprint, Verbatim),
    ) -> Self {
        let label = [head.method.as_str(), " ", whole_uri(&head).path()].concat();
        let binding = Vec::new();
        let placement = Placement { operation: None, is_scoped: scope.is_some(), scope: scope.clone() };
        let difference = Mutex::default();
        Self {
            guard,
            route,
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
    pub(super) async fn place(&mut self) -> Result<(), Refused> {
        let others =
            self.guard.key_spaces.others(&self.head).await.map_err(|error| self.refuse(error.into()))?;
        if others.is_some() || self.route.previous_scope.is_some() {
            self.placement = Box::pin(self.choose_placement(others.as_deref().unwrap_or_default())).await?;
        }
        let verbatim = self.guard.fingerprinter.recipe_of(self.route).is_none().then_some(self.verbatim);
        let mut binding = Binding::of(&self.head, &self.route.header_rules, &self.key, verbatim);
        binding.scope_source = self.route.scope_source.filter(|_| self.placement.is_scoped);
        self.binding = binding.encode();
        Ok(())
    }

    fn refuse(&self, refusal: Refusal) -> Problem {
        self.route.operation.report_refusal(&self.key, &refusal);
        refusal.into()
    }

    async fn choose_placement(&self, others: &[OtherTable]) -> Result<Placement, Refused> {
        let (operation, own) = (&self.route.operation, self.placement.clone());
        let (mut placements, own) = candidates(self.route, &self.head, own, others).await?;
        let spaces = Vec::from_iter(placements.iter().map(|placement| KeySpace {
            operation: placement.operation.as_deref().unwrap_or(operation.name()),
            scope: placement.scope.as_deref(),
        }));
        let chosen = operation
            .choose_key_space(&self.request(), &spaces, own)
            .await
            .map_err(|refusal| self.refuse(refusal))?;
        Ok(placements.swap_remove(chosen))
    }

    pub(crate) fn replay<B>(&self, stored: &Stored) -> Response<ResponseBody<B>> {
        let readable = replay(stored, &self.guard.budget).and_then(|mut response| {
            let adapt =
                if self.route.protocol == Protocol::Grpc { grpc::make_readable } else { make_acceptable };
            adapt(
                &mut response,
                &self.head.headers,
                self.route.settings().response_limit,
                &self.guard.budget,
            )?;
            Ok(response.map(ResponseBody::from))
        });
        readable.unwrap_or_else(|problem| problem.render(self.route).map(ResponseBody::whole))
    }

    pub(crate) fn refusal(&self, error: Error) -> Response<Bytes> {
        if matches!(error, Error::NotRun(Refusal::CallerMismatch | Refusal::RequestMismatch)) {
            let (route, key) = (&self.label, &self.key);
            match self.difference.lock().take() {
                Some(difference) => difference.log(route, key),
                None => tracing::warn!(?route, ?key, "a retry was refused: {error}"),
            }
        }
        let own_answer = match (&error, self.guard.fingerprinter.recipe_of(self.route)) {
            (Error::NotRun(Refusal::RequestMismatch), Some(recipe)) => recipe.mismatch(&self.head),
            _ => None,
        };
        own_answer.unwrap_or_else(|| Problem::from(error).render(self.route))
    }

    /// The request for the handler, and its body's charge, to hold while that runs.
    pub(crate) fn into_request<B>(self, attempt: &onceward::Attempt) -> (Request<RequestBody<B>>, Charge) {
        let (body, charge) = self.body.into_body();
        let mut request = Request::from_parts(self.head, body);
        // A tunnel could not be recorded, and a server is free to ignore the offer.
        remove_in_order(request.headers_mut(), &header::UPGRADE);
        request.extensions_mut().insert(Attempt(attempt.clone()));
        (request, charge)
    }
}

impl Subject for Keyed<'_> {
    fn request(&self) -> raw::Request<'_> {
        raw::Request {
            key: &self.key,
            scope: self.placement.scope.as_deref(),
            operation: self.placement.operation.as_deref(),
            binding: &self.binding,
            fingerprint: &self.fingerprint,
            compare: self,
            route: &self.label,
            recover: self.route.recover.is_some().then_some(self as &dyn Recover),
        }
    }
}

impl Compare for Keyed<'_> {
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error> {
        let (fingerprinter, stored) = (&self.guard.fingerprinter, first.fingerprint());
        let matches = |retry: &Fingerprint| match fingerprinter.recipe_of(self.route) {
            Some(recipe) => recipe.matches(&stored, retry),
            None => stored == *retry,
        };
        let is_same = if first.binding().is_empty() {
            let credentials =
                self.placement.scope.is_none().then(|| format1::credentials(self.route, &self.head.headers));
            if !first.had_credentials(&credentials.unwrap_or_default()) {
                return Err(Refusal::CallerMismatch.into());
            }
            matches(retry)
                || fingerprinter
                    .in_format1(self.route, &self.head, &self.body)
                    .is_some_and(|retry| matches(&retry))
        } else {
            let damaged = || Error::MayHaveRun(Doubt::Unreadable("it is damaged".into()));
            let (first, own) =
                Binding::decode(first.binding()).zip(Binding::decode(&self.binding)).ok_or_else(damaged)?;
            let is_scoped = own.scope_source.is_some() && own.scope_source == first.scope_source;
            let difference = Difference::between(&first, &own, &self.route.header_rules, is_scoped);
            let refusal = difference.as_ref().map(Difference::refusal);
            *self.difference.lock() = difference.map(Box::new);
            refusal.map_or(Ok(()), Err)?;
            first.verbatim == Some(self.verbatim) || matches(retry)
        };
        if is_same { Ok(()) } else { Err(Refusal::RequestMismatch.into()) }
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
