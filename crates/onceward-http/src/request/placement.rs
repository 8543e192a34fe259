//! Lists the key spaces that may contain a request's record, after its route's `scope` or `operation` has changed.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::HeaderName;
use http::request::Parts;
use onceward::policy::Code;

use super::scope::{self, Rejection};
use crate::route::{OtherTable, Route, ScopeFrom, ScopeKind, Space};
use crate::wire::{Problem, original_uri};

/// A request's key space.
#[derive(Clone)]
pub(crate) struct Placement {
    /// `None` stands for the route's own operation.
    pub(crate) operation: Option<String>,
    pub(crate) scope: Option<Bytes>,
    /// Whether the route trusts that scope to name the caller. Clients may be able to forge an earlier source.
    pub(crate) is_scoped: bool,
}

/// How a route finds a caller's name in another key space.
enum ScopeLookup<'a> {
    Same,
    Unscoped,
    Header(HeaderName),
    Previous(&'a ScopeFrom),
    Unknown,
}

fn scope_lookup<'a>(route: &'a Route, own: &Space, other: &Space) -> ScopeLookup<'a> {
    match &other.scope {
        same if *same == own.scope => ScopeLookup::Same,
        None => ScopeLookup::Unscoped,
        Some(ScopeKind::Header(name)) if let Ok(name) = name.parse() => ScopeLookup::Header(name),
        Some(kind) => match &route.previous_scope {
            Some(source) if matches!(source, ScopeFrom::Hook(_)) || ScopeKind::of(source) == *kind => {
                ScopeLookup::Previous(source)
            }
            _ => ScopeLookup::Unknown,
        },
    }
}

/// All key spaces that may contain the request's record, oldest first, and which of them is the route's own.
pub(crate) async fn candidates(
    route: &Route,
    head: &Parts,
    own: Placement,
    others: &[OtherTable],
) -> Result<(Vec<Placement>, usize), Rejection> {
    let (own_space, path) = (Space::of(route), original_uri(head).path());
    for other in others {
        match unknown_scope(route, other, path) {
            Some(problem) if other.is_earlier => {
                tracing::error!(?path, "a route refuses keyed requests: {problem}");
                let detail =
                    "the way that this API names its callers has changed, so nothing ran; tell its operator";
                return Err(Problem::new(Code::Misconfigured, detail).into());
            }
            Some(problem) if !other.has_warned.swap(true, Relaxed) => {
                tracing::warn!(?path, "a route answers some keys with in_progress: {problem}");
            }
            _ => {}
        }
    }
    let of_tables = |is_earlier| {
        others
            .iter()
            .filter(move |other| other.is_earlier == is_earlier)
            .filter_map(|other| other.space_of(path))
    };
    let mut spaces = Vec::new();
    for space in of_tables(true).chain([&own_space]).chain(of_tables(false)) {
        spaces.extend((!spaces.contains(&space)).then_some(space));
    }
    let mut lookups =
        Vec::from_iter(spaces.iter().map(|space| (*space, scope_lookup(route, &own_space, space))));
    // The store may not know of the previous scope, as when a closure has changed.
    let is_noted = lookups.iter().any(|(_, scope_lookup)| matches!(scope_lookup, ScopeLookup::Previous(_)));
    if let Some(source) = route.previous_scope.as_ref().filter(|_| !is_noted) {
        lookups.insert(0, (&own_space, ScopeLookup::Previous(source)));
    }

    let (mut placements, mut own_index) = (Vec::new(), 0);
    for (space, scope_lookup) in lookups {
        let operation = Some(space.operation.clone());
        let scope = match scope_lookup {
            ScopeLookup::Same => {
                own_index = if *space == own_space { placements.len() } else { own_index };
                placements.push(Placement { operation, ..own.clone() });
                continue;
            }
            ScopeLookup::Unscoped => Some(None),
            ScopeLookup::Header(name) => scope::find_earlier(&ScopeFrom::Header(name), head).await?.map(Some),
            ScopeLookup::Previous(source) => scope::find_earlier(source, head).await?.map(Some),
            // Its instances mark their keys in the route's own space. No later one can be used without marking it.
            ScopeLookup::Unknown => break,
        };
        placements.extend(scope.map(|scope| Placement { operation, scope, is_scoped: false }));
    }
    Ok((placements, own_index))
}

/// What is wrong, if the route could not find the records that another table has made for this path.
pub(crate) fn unknown_scope(route: &Route, other: &OtherTable, path: &str) -> Option<String> {
    let is_unknown =
        |space: &&Space| matches!(scope_lookup(route, &Space::of(route), space), ScopeLookup::Unknown);
    let kind =
        other.space_of(path).filter(is_unknown)?.scope.as_ref().filter(|_| route.settings().enabled)?;
    Some(format!(
        "it has also been served under the scope {}, and keys from then may still be kept. Set `previous_scope` to that \
         scope until they have expired",
        kind.to_json()
    ))
}
