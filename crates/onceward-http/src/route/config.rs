//! A route: the merged settings and hooks that apply to a set of paths.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;
use onceward::Operation;
use onceward::policy::{Code, OnUnknown, ScopeSource, Settings};

use super::binding::{HeaderRules, SourceTag};
use super::hooks::{AuthHook, Canonicalizer, KeyHook, Recipe, RecoverHook, ScopeHook};
use crate::wire::{Fields, Problem};

#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) operation: Operation,
    pub(crate) key: KeyFrom,
    pub(crate) key_required: bool,
    pub(crate) scope: Option<ScopeFrom>,
    pub(crate) scope_source: Option<SourceTag>,
    pub(crate) previous_scope: Option<ScopeFrom>,
    pub(crate) header_rules: Arc<HeaderRules>,
    /// The application's own recipe, unless the route has its fingerprint disabled.
    pub(crate) recipe: Option<Arc<dyn Recipe>>,
    pub(crate) canonicalizers: Vec<(String, Canonicalizer)>,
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

impl Route {
    pub(crate) fn settings(&self) -> &Settings {
        self.operation.settings()
    }

    pub(crate) fn is_retryable(&self, problem: &Problem) -> bool {
        problem.retryable.unwrap_or(match problem.code {
            Code::InProgress
            | Code::UpstreamUnreachable
            | Code::StoreUnavailable
            | Code::AuthUnavailable
            | Code::Overloaded
            | Code::RequestTimeout => true,
            Code::OutcomeUnknown => self.settings().on_unknown == OnUnknown::Rerun || self.settles_itself,
            _ => false,
        })
    }
}
