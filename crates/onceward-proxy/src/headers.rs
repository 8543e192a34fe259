//! How headers change on their way through the proxy.

use std::net::IpAddr;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use onceward_http::Attempt;
use onceward_http::headers::{is_hop_by_hop, list};

pub(crate) const IDEMPOTENCY_ATTEMPT: HeaderName = HeaderName::from_static("idempotency-attempt");
/// Marks a request to `recover_url` as the proxy's own.
pub(crate) const IDEMPOTENCY_RECOVERY: HeaderName = HeaderName::from_static("idempotency-recovery");
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Removes the hop-by-hop headers, and keeps the order of the rest.
pub(crate) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    drop_hop_by_hop_and(headers, |_| false);
}

fn drop_hop_by_hop_and(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    let none = HeaderMap::new();
    if !headers.keys().any(|name| is_hop_by_hop(name, &none) || is_unwanted(name)) {
        return;
    }
    // If both headers were sent, the body was framed by chunks and the length is wrong.
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    let mut kept = HeaderMap::with_capacity(headers.len() + 4);
    for (name, value) in &*headers {
        let is_stale = is_chunked && name == header::CONTENT_LENGTH;
        if !(is_hop_by_hop(name, headers) || is_unwanted(name) || is_stale) {
            kept.append(name, value.clone());
        }
    }
    *headers = kept;
}

/// Prepares a client's headers for forwarding over either version of HTTP.
pub(crate) fn prepare(request: &mut Parts) {
    let (is_guarded, headers) = (request.extensions.get::<Attempt>().is_some(), &mut request.headers);
    let accepts_trailers = list(headers, &header::TE).any(|coding| coding.eq_ignore_ascii_case(b"trailers"));
    drop_hop_by_hop_and(headers, |name| match name.as_str() {
        // The proxy sends `100 Continue` itself.
        "expect" => true,
        // An upstream that knew the client's deadline would cancel the call then, and leave its key unknown.
        "grpc-timeout" | "connect-timeout-ms" => is_guarded,
        _ => is_reserved(name),
    });
    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(host) = request.uri.authority().and_then(|authority| authority.as_str().try_into().ok()) {
        headers.insert(header::HOST, host);
    }
    // HTTP/2 splits cookies into lines that HTTP/1.1 servers do not expect.
    if headers.get_all(header::COOKIE).iter().nth(1).is_some() {
        join(headers, header::COOKIE, b"; ", None);
    }
}

/// Whether only the proxy may set this header. CGI-style servers read an underscore as a hyphen.
fn is_reserved(name: &HeaderName) -> bool {
    let word = name.as_str().strip_prefix("idempotency").and_then(|rest| rest.strip_prefix(['-', '_']));
    matches!(word, Some("attempt" | "recovery"))
}

pub(crate) fn peer_value(peer: IpAddr) -> HeaderValue {
    peer.to_string().try_into().expect("an address is visible ASCII")
}

/// Adds the peer to `X-Forwarded-For`. A host and protocol that an ingress has already set are kept.
pub(crate) fn add_forwarded(headers: &mut HeaderMap, peer: &HeaderValue) {
    if headers.contains_key(FORWARDED_FOR) {
        join(headers, FORWARDED_FOR, b", ", Some(peer));
    } else {
        headers.insert(FORWARDED_FOR, peer.clone());
    }
    if let Some(host) = headers.get(header::HOST).cloned() {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static("http"));
}

fn join(headers: &mut HeaderMap, name: HeaderName, separator: &[u8], last: Option<&HeaderValue>) {
    let lines: Vec<_> = headers.get_all(&name).iter().chain(last).map(HeaderValue::as_bytes).collect();
    if let Ok(joined) = HeaderValue::try_from(lines.join(separator)) {
        headers.insert(name, joined);
    }
}
