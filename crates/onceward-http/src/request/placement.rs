//! In which key space a request runs while its route has, or has had, another.

use bytes::Bytes;
use http::HeaderName;
use http::request::Parts;
use onceward::policy::PolicyError;

use super::{Refused, scope};
use crate::guard::{Guard, Route, ScopeFrom, whole_uri};
use crate::key_space::{OtherTable, ScopeKind, Space};
use crate::{Code, Problem};

const UNKNOWN_SCOPE: &str = "its scope has changed, and keys from before the change may still be kept, so their retries \
    would run again. Set `previous_scope` to what `scope` was, until those keys have expired";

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
        Some(_) => route.previous_scope.as_ref().map_or(Naming::Unknown, Naming::Previous),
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
    if others.iter().any(|other| is_lost(route, other, path)) {
        tracing::error!(?path, "a route refuses keyed requests: {UNKNOWN_SCOPE}");
        let detail = "the way that this API names its callers has changed, so nothing ran; tell its operator";
        return Err(Problem::new(Code::Misconfigured, detail).into());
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

/// Whether the route could not find the records that an earlier table has made for this path.
fn is_lost(route: &Route, other: &OtherTable, path: &str) -> bool {
    let is_unknown = |space| matches!(naming(route, &Space::of(route), space), Naming::Unknown);
    other.is_earlier && route.settings().enabled && other.space_of(path).is_some_and(is_unknown)
}

/// Refuses routes that could not find the records of an earlier table.
pub(crate) fn check_routes(guard: &Guard, others: &[OtherTable]) -> Result<(), PolicyError> {
    for other in others {
        let mut paths = other.table.sample_paths().chain(guard.key_spaces.table.sample_paths());
        if let Some(path) = paths.find(|path| is_lost(&guard.routes_at(path)[0], other, path)) {
            return Err(PolicyError::new(format!("the path {path}"), UNKNOWN_SCOPE));
        }
    }
    Ok(())
}
