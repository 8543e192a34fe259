//! Which key space each path of a layer has. Its JSON is a storage format.

use std::sync::atomic::AtomicBool;

use onceward::policy::{HTTP_OPERATION, ScopeSource};
use serde::{Deserialize, Serialize};

use crate::route::binding::{SourceTag, digest};
use crate::route::config::{Route, ScopeFrom};
use crate::route::patterns::RoutePatterns;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Space {
    pub(crate) operation: String,
    pub(crate) scope: Option<ScopeKind>,
}

/// As much of a scope's source as changes the names that it gives.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ScopeKind {
    Header(String),
    Closure,
    AuthUrl,
    Jwt(Vec<String>),
}

impl ScopeKind {
    pub(crate) fn of(source: &ScopeFrom) -> Self {
        match source {
            ScopeFrom::Header(name) => Self::Header(name.as_str().into()),
            ScopeFrom::Hook(_) => Self::Closure,
            ScopeFrom::Client(ScopeSource::Jwt(jwt), _) => Self::Jwt(jwt.claim.clone()),
            ScopeFrom::Client(..) => Self::AuthUrl,
        }
    }

    /// Its JSON, which also serves to tell an operator.
    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// A new issuer keeps the key space, since it may keep the names. It changes the tag, since it may reassign them.
pub(crate) fn source_tag(source: &ScopeFrom) -> SourceTag {
    let issuer = if let ScopeFrom::Client(ScopeSource::Jwt(jwt), _) = source { &*jwt.issuer } else { "" };
    digest(&ScopeKind::of(source).to_json(), [issuer.as_bytes()])
}

impl Space {
    /// The key space of a route with no settings.
    pub(super) fn plain() -> Self {
        Self { operation: HTTP_OPERATION.into(), scope: None }
    }

    pub(crate) fn of(route: &Route) -> Self {
        let scope = route.scope.as_ref().map(ScopeKind::of);
        Self { operation: route.operation.name().into(), scope }
    }
}

/// A disabled route has no key space.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Table {
    default: Option<Space>,
    routes: Vec<(String, Option<Space>)>,
}

impl Table {
    pub(crate) fn new<'a>(default: &Route, routes: impl Iterator<Item = (&'a str, &'a Route)>) -> Self {
        let space = |route: &Route| route.settings().enabled.then(|| Space::of(route));
        let default = space(default);
        let mut routes = Vec::from_iter(routes.map(|(pattern, route)| (pattern.to_owned(), space(route))));
        // Most changes to the routes then leave the table as it is.
        if routes.iter().all(|(_, space)| space.is_none() || *space == default) {
            routes.clear();
        }
        Self { default, routes }
    }

    pub(super) fn plain() -> Self {
        Self { default: Some(Space::plain()), routes: Vec::new() }
    }

    /// A path for each of its patterns, and one that is unlikely to match any. A pattern matches its own text.
    pub(crate) fn sample_paths(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().map(|(pattern, _)| pattern.as_str()).chain(["/(any other path)"])
    }
}

/// The table of other instances, or of an earlier deployment.
pub(crate) struct OtherTable {
    pub(crate) table: Table,
    patterns: RoutePatterns,
    /// Whether it was entered first. Its instances may then know nothing of this layer's key spaces.
    pub(crate) is_earlier: bool,
    /// Whether the log has said that its keys can't be answered here.
    pub(crate) has_warned: AtomicBool,
}

impl OtherTable {
    pub(super) fn new(table: Table, is_earlier: bool) -> Self {
        let mut patterns = RoutePatterns::default();
        for (pattern, space) in &table.routes {
            // The layer that entered it has accepted each pattern.
            let _ = patterns.push(pattern, space.is_some());
        }
        Self { table, patterns, is_earlier, has_warned: false.into() }
    }

    pub(crate) fn space_of(&self, path: &str) -> Option<&Space> {
        self.patterns.find(path).map_or(&self.table.default, |index| &self.table.routes[index].1).as_ref()
    }
}
