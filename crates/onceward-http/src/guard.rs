//! What a layer knows after start-up: its routes, and which requests they guard.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, Uri};
use onceward::Operation;
use onceward::policy::{ScopeSource, Settings};

use crate::binding::{Rules, SourceTag};
use crate::budget::Budget;
use crate::grpc::{Method, Methods, Protocol};
use crate::hooks::{AuthHook, KeyHook, RecoverHook, ScopeHook};
use crate::key_space::KeySpaces;
use crate::patterns::Patterns;
use crate::request::{Fields, Fingerprinter};

/// Routes share it unless they name another, so that a key reused on another route is a mismatch.
pub(crate) const DEFAULT_OPERATION: &str = "http";

pub(crate) struct Guard {
    /// The first is for paths that match no pattern. Each is there once for each of [`Protocol::ALL`].
    pub(crate) routes: Vec<[Route; 3]>,
    pub(crate) patterns: Option<Patterns>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) fingerprinter: Fingerprinter,
    pub(crate) methods: Methods,
    pub(crate) key_spaces: KeySpaces,
}

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) protocol: Protocol,
    pub(crate) operation: Operation,
    pub(crate) key: KeyFrom,
    pub(crate) key_required: bool,
    pub(crate) scope: Option<ScopeFrom>,
    pub(crate) scope_source: Option<SourceTag>,
    pub(crate) previous_scope: Option<ScopeFrom>,
    pub(crate) header_rules: Arc<Rules>,
    pub(crate) recover: Option<RecoverHook>,
    /// Whether a retry can settle an unknown outcome.
    pub(crate) settles_itself: bool,
    /// `timeout`, unless the service inside enforces it.
    pub(crate) handler_timeout: Option<Duration>,
}

#[derive(Clone)]
pub(crate) enum KeyFrom {
    Header(Vec<HeaderName>),
    Query(String),
    Field(Arc<[String]>),
    Hook(KeyHook),
}

impl KeyFrom {
    /// Whether a request with this head may have a key.
    pub(crate) fn may_be_in(&self, request: &Parts) -> bool {
        match self {
            Self::Header(names) => names.iter().any(|name| request.headers.contains_key(name)),
            Self::Query(wanted) => {
                Fields::of_query(request).iter().any(|(name, _)| name == wanted.as_bytes())
            }
            Self::Field(_) | Self::Hook(_) => true,
        }
    }
}

#[derive(Clone)]
pub(crate) enum ScopeFrom {
    Header(HeaderName),
    Hook(ScopeHook),
    Client(ScopeSource, AuthHook),
}

impl Guard {
    pub(crate) fn route_of(&self, request: &Parts) -> &Route {
        &self.routes_at(whole_uri(request).path())[Protocol::of(&request.headers) as usize]
    }

    pub(crate) fn routes_at(&self, path: &str) -> &[Route; 3] {
        &self.routes[self.patterns.as_ref().and_then(|patterns| patterns.route_of(path)).unwrap_or(0)]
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
        route.settings().enabled && (route.key_required || route.key.may_be_in(request))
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
