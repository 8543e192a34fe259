//! What a layer knows after start-up: its routes, and which requests they guard.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, Uri};
use onceward::Operation;
use onceward::policy::Settings;

use crate::budget::Budget;
use crate::grpc::{Method, Methods, Protocol};
use crate::headers::is_upgrade;
use crate::hooks::{AuthUrlHook, KeyHook, RecoverHook, ScopeHook};
use crate::patterns::Patterns;
use crate::request::{Fingerprinter, Media};

pub(crate) struct Guard {
    /// The first is for paths that match no pattern. Each is there once for each of [`Protocol::ALL`].
    pub(crate) routes: Vec<[Route; 3]>,
    pub(crate) patterns: Option<Patterns>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) fingerprinter: Fingerprinter,
    pub(crate) methods: Methods,
}

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) protocol: Protocol,
    pub(crate) operation: Operation,
    pub(crate) key: KeyFrom,
    pub(crate) key_required: bool,
    pub(crate) scope: Option<ScopeFrom>,
    pub(crate) recover: Option<RecoverHook>,
    /// Whether a retry can settle an unknown outcome.
    pub(crate) settles_itself: bool,
    /// `timeout`, unless the service inside enforces it.
    pub(crate) handler_timeout: Option<Duration>,
}

#[derive(Clone)]
pub(crate) enum KeyFrom {
    Header(HeaderName),
    Field(String),
    Hook(KeyHook),
}

#[derive(Clone)]
pub(crate) enum ScopeFrom {
    Header(HeaderName),
    Hook(ScopeHook),
    AuthUrl(String, AuthUrlHook),
}

impl Guard {
    pub(crate) fn route_of(&self, request: &Parts) -> &Route {
        let matched =
            self.patterns.as_ref().and_then(|patterns| patterns.route_of(whole_uri(request).path()));
        &self.routes[matched.unwrap_or(0)][Protocol::of(&request.headers) as usize]
    }

    /// The method, if the request is a gRPC call.
    pub(crate) fn method_of(&self, route: &Route, request: &Parts) -> Option<&Method> {
        (route.protocol != Protocol::Http).then(|| self.methods.of(request))
    }

    /// Whether a request needs a closer look. Any other passes through with its body untouched.
    pub(crate) fn may_guard(&self, request: &Parts) -> bool {
        if !is_guarded_method(request.method.as_str()) {
            return false;
        }
        let route = self.route_of(request);
        if let Some(method) = self.method_of(route, request) {
            return route.settings().enabled && method.may_guard(route, request);
        }
        let may_have_key = || match &route.key {
            KeyFrom::Header(name) => request.headers.contains_key(name),
            KeyFrom::Field(_) => Media::of(&request.headers).has_fields(),
            KeyFrom::Hook(_) => true,
        };
        route.settings().enabled && (route.key_required || may_have_key()) && !is_upgrade(&request.headers)
    }
}

impl Route {
    pub(crate) fn settings(&self) -> &Settings {
        self.operation.settings()
    }
}

pub(crate) fn is_guarded_method(method: &str) -> bool {
    matches!(method, "POST" | "PUT" | "PATCH" | "DELETE")
}

/// The URI as the client sent it. A nested axum router cuts its own prefix off, which would make two routes one.
pub(crate) fn whole_uri(request: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri;
    }
    &request.uri
}
