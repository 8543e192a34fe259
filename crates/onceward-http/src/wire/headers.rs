//! Header names, and helpers that read a request's head.

use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use http::{Uri, Version};
use onceward::policy::Code;

use super::problem::Problem;

/// Marks a replay, with the value `true`.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// In a response, `keep`, `commit`, `release` or `unknown` overrides what its status does to the key. It is not passed on.
pub const IDEMPOTENCY_OUTCOME: HeaderName = HeaderName::from_static("idempotency-outcome");

/// Whether a header of `headers` is about one connection only, so that it is neither stored nor forwarded.
pub fn is_hop_by_hop(name: &HeaderName, headers: &HeaderMap) -> bool {
    let name = name.as_str();
    matches!(name, "connection" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade")
        || list(headers, &header::CONNECTION).any(|named| named.eq_ignore_ascii_case(name.as_bytes()))
}

/// Whether a request asks to leave HTTP, as for a WebSocket. An offer of `h2c` or TLS does not: some clients add one
/// to every request.
pub fn is_upgrade(headers: &HeaderMap) -> bool {
    let stays_http = |protocol: &[u8]| {
        let name = protocol.split(|byte| *byte == b'/').next().unwrap_or_default();
        [&b"h2c"[..], b"tls", b"http"].iter().any(|known| name.eq_ignore_ascii_case(known))
    };
    list(headers, &header::UPGRADE).any(|protocol| !stays_http(protocol))
        && list(headers, &header::CONNECTION).any(|option| option.eq_ignore_ascii_case(b"upgrade"))
}

/// Refuses a request with several `Host` lines, of which servers read different ones. With `is_from_client`, it also
/// refuses one in HTTP/1.1 with none.
pub fn check_host(request: &Parts, is_from_client: bool) -> Result<(), Problem> {
    match request.headers.get_all(header::HOST).iter().count() {
        0 if is_from_client && request.version == Version::HTTP_11 => {}
        0 | 1 => return Ok(()),
        _ => {}
    }
    Err(Problem::new(Code::HostInvalid, "a request needs exactly one Host header; nothing ran"))
}

/// The items of a comma-separated header, across its lines.
pub fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let items =
        headers.get_all(name).into_iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Removes a header. [`HeaderMap::remove`] would move the last one into its place.
pub(crate) fn remove_in_order(headers: &mut HeaderMap, unwanted: &HeaderName) {
    if headers.contains_key(unwanted) {
        let rest = headers.iter().filter(|(name, _)| name != unwanted);
        *headers = rest.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}

/// The URI as the client sent it. A nested axum router cuts its own prefix off, which would make two routes one.
pub(crate) fn original_uri(request: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri;
    }
    &request.uri
}
