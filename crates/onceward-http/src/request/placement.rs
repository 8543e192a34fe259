//! In which key space a request runs while its route has, or has had, another.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::HeaderName;
use http::request::Parts;
use onceward::policy::PolicyError;

use super::{Refused, scope};
use crate::guard::{Guard, Route, ScopeFrom, whole_uri};
use crate::key_space::{OtherTable, ScopeKind, Space};
use crate::{Code, Problem};

/// A request's key space.
#[derive(Clone)]
pub(super) struct Placement {
    /// The route's own, if it is not set.
    pub(super) operation: Option<String>,
    pub(super) scope: Option<Bytes>,
    /// Whether the route trusts that scope to name the caller. An earlier source may no longer be guarded.
    pub(super) is_scoped: bool,
}

/// How a route finds a caller's name in another key space.
enum Naming<'a> {
    Same,
    Unscoped,
    Header(HeaderName),
    Previous(&'a ScopeFrom),
    Unknown,
}

fn naming<'a>(route: &'a Route, own: &Space, other: &Space) -> Naming<'a> {
    match &other.scope {
        same if *same == own.scope => Naming::Same,
        None => Naming::Unscoped,
        Some(ScopeKind::Header(name)) if let Ok(name) = name.parse() => Naming::Header(name),
        Some(kind) => match &route.previous_scope {
            Some(source) if matches!(source, ScopeFrom::Hook(_)) || ScopeKind::of(source) == *kind => {
                Naming::Previous(source)
            }
            _ => Naming::Unknown,
        },
    }
}

/// All key spaces that may hold the request's record, oldest first, and which of them is the route's own.
pub(super) async fn candidates(
    route: &Route,
    head: &Parts,
    own: Placement,
    others: &[OtherTable],
) -> Result<(Vec<Placement>, usize), Refused> {
    let (own_space, path) = (Space::of(route), whole_uri(head).path());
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
    let mut namings = Vec::from_iter(spaces.iter().map(|space| (*space, naming(route, &own_space, space))));
    // The store may not know of the previous scope, as when a closure has changed.
    let is_noted = namings.iter().any(|(_, naming)| matches!(naming, Naming::Previous(_)));
    if let Some(source) = route.previous_scope.as_ref().filter(|_| !is_noted) {
        namings.insert(0, (&own_space, Naming::Previous(source)));
    }

    let (mut placements, mut own_index) = (Vec::new(), 0);
    for (space, naming) in namings {
        let operation = Some(space.operation.clone());
        let scope = match naming {
            Naming::Same => {
                own_index = if *space == own_space { placements.len() } else { own_index };
                placements.push(Placement { operation, ..own.clone() });
                continue;
            }
            Naming::Unscoped => Some(None),
            Naming::Header(name) => scope::find_earlier(&ScopeFrom::Header(name), head).await?.map(Some),
            Naming::Previous(source) => scope::find_earlier(source, head).await?.map(Some),
            // Its instances mark their keys in the route's own space. No later one can be used without marking it.
            Naming::Unknown => break,
        };
        placements.extend(scope.map(|scope| Placement { operation, scope, is_scoped: false }));
    }
    Ok((placements, own_index))
}

/// What is wrong, if the route could not find the records that another table has made for this path.
fn unknown_scope(route: &Route, other: &OtherTable, path: &str) -> Option<String> {
    let is_unknown = |space: &&Space| matches!(naming(route, &Space::of(route), space), Naming::Unknown);
    let kind =
        other.space_of(path).filter(is_unknown)?.scope.as_ref().filter(|_| route.settings().enabled)?;
    Some(format!(
        "it has also been served under the scope {}, and keys from then may still be kept. Set `previous_scope` to that \
         scope until they have expired",
        kind.spelling()
    ))
}

/// Refuses routes that could not find the records of an earlier table.
pub(crate) fn check_routes(guard: &Guard, others: &[OtherTable]) -> Result<(), PolicyError> {
    for other in others.iter().filter(|other| other.is_earlier) {
        for path in other.table.sample_paths().chain(guard.key_spaces.table.sample_paths()) {
            if let Some(problem) = unknown_scope(&guard.routes_at(path)[0], other, path) {
                return Err(PolicyError::new(format!("the path {path}"), problem));
            }
        }
    }
    Ok(())
}
