//! What is wrong with one layer, whatever lies under it.

use std::time::Duration;

use super::layer::{Key, Policy, Scope};
use super::reserved::{HTTP_OPERATION, check_unreserved};
use super::statuses;
use super::values::{BodyStrategy, KeyFormat, OneOrMany, Size};

/// Below this a lease would lapse before its first renewal could land.
const MIN_LEASE: Duration = Duration::from_millis(50);
/// Stores count a result's length in 32 bits, and some take half of that.
const MAX_LIMIT: usize = 1 << 30;

const MAX_OPERATION_LENGTH: usize = 100;

pub(super) fn layer(policy: &Policy) -> Result<(), String> {
    let Policy { key, wait, fingerprint, limits, scope, .. } = policy;
    check_key(key)?;
    check_scope("scope", scope)?;
    check_scope("previous_scope", &policy.previous_scope)?;
    one_choice(
        "fingerprint",
        [("include", fingerprint.include.is_some()), ("exclude", fingerprint.exclude.is_some())],
    )?;
    if let Some(name) = &policy.operation {
        require((1..=MAX_OPERATION_LENGTH).contains(&name.len()) && name.trim() == name, || {
            format!("operation must be a name of 1 to {MAX_OPERATION_LENGTH} bytes, such as \"billing\"")
        })?;
        // A route may name the key space that routes share by default.
        if name != HTTP_OPERATION {
            check_unreserved(name)?;
        }
    }

    let millisecond = Duration::from_millis(1);
    for (name, span, least) in [
        ("ttl", policy.ttl, millisecond),
        ("lease", policy.lease, MIN_LEASE),
        ("timeout", policy.timeout, millisecond),
        ("recover_timeout", policy.recover_timeout, millisecond),
        ("wait.delay", wait.delay, millisecond),
    ] {
        require(span.is_none_or(|span| span.0 >= least), || format!("{name} must be at least {least:?}"))?;
    }
    for (name, size) in [("limits.request", limits.request), ("limits.response", limits.response)] {
        require(size.is_none_or(|size| size.0 <= MAX_LIMIT), || {
            format!("{name} must be at most {}", Size(MAX_LIMIT))
        })?;
    }
    require(wait.multiplier.is_none_or(|factor| factor.is_finite() && factor >= 1.0), || {
        "wait.multiplier must be 1 or more".into()
    })?;

    let credentials = policy.credentials.iter().flat_map(|names| names.headers.iter().chain(&names.cookies));
    credentials.chain(each(&fingerprint.headers)).try_for_each(|name| check_name(name))?;
    each(&policy.ignore_headers).try_for_each(|name| check_name(name))?;
    for pattern in each(&policy.ignore_headers).chain(each(&policy.ignore_cookies)) {
        let text = pattern.strip_prefix('*').or(pattern.strip_suffix('*')).unwrap_or(pattern);
        require(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"*=;".contains(&byte)),
            || {
                format!(
                    "{pattern:?} can't be ignored; write a name, perhaps with one * at its start or its end"
                )
            },
        )?;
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
    for path in fingerprint.include.iter().chain(&fingerprint.exclude).flatten().chain(each(&key.field)) {
        require(path.split('.').all(|part| !part.is_empty()), || {
            format!("{path:?} is not a dotted path; write it as meta.traceId")
        })?;
    }
    check_url("recover_url", policy.recover_url.as_deref())?;
    for (code, status) in &policy.statuses {
        require((400..600).contains(status), || {
            format!("statuses.{} must be from 400 to 599, or a client would take it for success", code.name())
        })?;
    }
    statuses::check(policy.keep.as_deref().unwrap_or_default(), policy.unknown.as_deref().unwrap_or_default())
}

/// A profile or the defaults may serve routes too, so only a call site's own layer is checked.
pub(super) fn no_http_settings(policy: &Policy) -> Result<(), String> {
    let Policy { key, fingerprint, .. } = policy;
    let settings = [
        ("key.header", key.header.is_some()),
        ("key.query", key.query.is_some()),
        ("key.field", key.field.is_some()),
        ("key.required", key.required.is_some()),
        ("keep", policy.keep.is_some()),
        ("unknown", policy.unknown.is_some()),
        ("fingerprint.body", fingerprint.body.is_some()),
        ("fingerprint.empty_body", fingerprint.empty_body.is_some()),
        ("fingerprint.headers", fingerprint.headers.is_some()),
        ("limits.request", policy.limits.request.is_some()),
        ("operation", policy.operation.is_some()),
        ("scope", policy.scope != Scope::default()),
        ("previous_scope", policy.previous_scope != Scope::default()),
        ("credentials", policy.credentials.is_some()),
        ("ignore_headers", policy.ignore_headers.is_some()),
        ("ignore_cookies", policy.ignore_cookies.is_some()),
        ("recover_url", policy.recover_url.is_some()),
        ("timeout", policy.timeout.is_some()),
        ("dialect", policy.dialect.is_some()),
        ("statuses", !policy.statuses.is_empty()),
    ];
    let first = settings.into_iter().find(|(_, is_set)| *is_set);
    first.map_or(Ok(()), |(name, _)| {
        Err(format!("{name} applies only to HTTP and gRPC routes; remove it here"))
    })
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn check_key(key: &Key) -> Result<(), String> {
    one_choice(
        "key",
        [("header", key.header.is_some()), ("query", key.query.is_some()), ("field", key.field.is_some())],
    )?;
    let is_empty = key.header.iter().chain(&key.field).any(|names| names.0.is_empty());
    require(!is_empty && key.query.as_deref() != Some(""), || {
        "key names no place to look in; name one".into()
    })?;
    require(key.format != Some(KeyFormat::Uuid) || each(&key.field).count() < 2, || {
        "a key made of several fields is no UUID; remove key.format".into()
    })?;
    each(&key.header).try_for_each(|name| check_name(name))
}

fn check_scope(section: &str, Scope { header, auth_url, jwt }: &Scope) -> Result<(), String> {
    one_choice(
        section,
        [("header", header.is_some()), ("auth_url", auth_url.is_some()), ("jwt", jwt.is_some())],
    )?;
    header.as_deref().map_or(Ok(()), check_name)?;
    check_url(&format!("{section}.auth_url"), auth_url.as_deref())?;
    let Some(jwt) = jwt else { return Ok(()) };
    check_url(&format!("{section}.jwt.jwks_url"), Some(&jwt.jwks_url))?;
    let is_blank =
        [&jwt.issuer].into_iter().chain(&jwt.audience).chain(&jwt.claim).any(|text| text.trim().is_empty());
    require(!is_blank && !jwt.claim.is_empty(), || {
        format!("{section}.jwt has an empty issuer, audience or claim; fill it in")
    })
}

fn check_url(setting: &str, url: Option<&str>) -> Result<(), String> {
    let is_http = |url| url::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    require(url.is_none_or(is_http), || format!("{setting} must be a whole http or https URL"))
}

fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
    require(!name.is_empty() && name.bytes().all(is_allowed), || {
        format!("{name:?} is not a header or cookie name; write it as X-User-Id")
    })
}

fn each(names: &Option<OneOrMany>) -> impl Iterator<Item = &String> {
    names.iter().flat_map(|names| &names.0)
}

fn one_choice<const N: usize>(section: &str, settings: [(&str, bool); N]) -> Result<(), String> {
    let mut set = settings.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name);
    match (set.next(), set.next()) {
        (Some(one), Some(other)) => {
            Err(format!("{section}.{one} and {section}.{other} are both set; keep one of them"))
        }
        _ => Ok(()),
    }
}
