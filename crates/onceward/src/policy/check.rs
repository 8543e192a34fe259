//! What is wrong with one layer, whatever lies under it.

use std::time::Duration;

use super::{BodyStrategy, Policy, Size, statuses};

/// Below this a lease would lapse before its first renewal could land.
const SHORTEST_LEASE: Duration = Duration::from_millis(50);
/// Stores count a result's length in 32 bits, and some take half of that.
const LARGEST_LIMIT: usize = 1 << 30;

pub(super) fn layer(policy: &Policy) -> Result<(), String> {
    let Policy { key, wait, fingerprint, limits, scope, .. } = policy;
    one_choice("key.header", &key.header, "key.field", &key.field)?;
    one_choice("fingerprint.include", &fingerprint.include, "fingerprint.exclude", &fingerprint.exclude)?;
    one_choice("scope.header", &scope.header, "scope.auth_url", &scope.auth_url)?;

    let millisecond = Duration::from_millis(1);
    for (name, span, least) in [
        ("ttl", policy.ttl, millisecond),
        ("lease", policy.lease, SHORTEST_LEASE),
        ("timeout", policy.timeout, millisecond),
        ("recover_timeout", policy.recover_timeout, millisecond),
        ("wait.delay", wait.delay, millisecond),
    ] {
        require(span.is_none_or(|span| span.0 >= least), || format!("{name} must be at least {least:?}"))?;
    }
    for (name, size) in [("limits.request", limits.request), ("limits.response", limits.response)] {
        require(size.is_none_or(|size| size.0 <= LARGEST_LIMIT), || {
            format!("{name} must be at most {}", Size(LARGEST_LIMIT))
        })?;
    }
    require(wait.multiplier.is_none_or(|factor| factor.is_finite() && factor >= 1.0), || {
        "wait.multiplier must be 1 or more".into()
    })?;

    let credentials = policy.credentials.iter().flat_map(|names| names.headers.iter().chain(&names.cookies));
    for name in key.header.iter().chain(&scope.header).chain(credentials) {
        require(is_token(name), || {
            format!("{name:?} is not a header or cookie name; write it as X-User-Id")
        })?;
    }
    require(fingerprint.include.as_ref().is_none_or(|paths| !paths.is_empty()), || {
        "fingerprint.include is empty, so no part of a body would count; name paths, or set exclude = []"
            .into()
    })?;
    let has_paths = fingerprint.include.iter().chain(&fingerprint.exclude).any(|paths| !paths.is_empty());
    require(!has_paths || fingerprint.body.is_none_or(|body| body == BodyStrategy::Canonical), || {
        "fingerprint.include and exclude need fingerprint.body = \"canonical\"; set that, or exclude = []"
            .into()
    })?;
    for path in fingerprint.include.iter().chain(&fingerprint.exclude).flatten().chain(&key.field) {
        require(path.split('.').all(|part| !part.is_empty()), || {
            format!("{path:?} is not a dotted path; write it as meta.traceId")
        })?;
    }
    for (name, url) in [("scope.auth_url", &scope.auth_url), ("recover_url", &policy.recover_url)] {
        let is_http =
            |url: &str| url::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        require(url.as_deref().is_none_or(is_http), || format!("{name} must be a whole http or https URL"))?;
    }
    for (code, status) in &policy.statuses {
        require((400..600).contains(status), || {
            format!("statuses.{} must be from 400 to 599, or a client would take it for success", code.name())
        })?;
    }
    statuses::check(policy.keep.as_deref().unwrap_or_default(), policy.unknown.as_deref().unwrap_or_default())
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn one_choice<T>(one: &str, first: &Option<T>, other: &str, second: &Option<T>) -> Result<(), String> {
    require(first.is_none() || second.is_none(), || {
        format!("{one} and {other} are both set; keep one of them")
    })
}

fn is_token(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}
