//! The parts of a header's value that count. Their digests are stored, so this is a storage format.

use std::borrow::Cow;
use std::net::IpAddr;

use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use crate::wire::original_uri;

pub(super) type Values<'a> = SmallVec<[Cow<'a, [u8]>; 2]>;

/// What counts of this header's lines. With none, it is as if the header were absent.
pub(super) fn of_header<'a>(request: &'a Parts, name: &HeaderName) -> Values<'a> {
    let lines = request.headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii());
    let other_hosts = |hosts: &mut dyn Iterator<Item = &'a [u8]>| -> Values<'a> {
        let (own, hosts) = (of_host(request), Values::from_iter(hosts.filter_map(host_name)));
        if hosts.iter().all(|host| own.contains(host)) { Values::new() } else { hosts }
    };
    let mut values: Values<'a> = match name.as_str() {
        "x-forwarded-host" => other_hosts(&mut lines.flat_map(|line| split(line, b','))),
        "forwarded" => {
            let pairs = lines.flat_map(|line| split(line, b',')).flat_map(pairs);
            other_hosts(
                &mut pairs.filter(|(name, _)| name.eq_ignore_ascii_case(b"host")).map(|(_, host)| host),
            )
        }
        "x-forwarded-client-cert" => lines
            .flat_map(|line| split(line, b','))
            .map(|element| certificate_identity(element).into())
            .collect(),
        "x-original-url"
        | "x-original-uri"
        | "x-rewrite-url"
        | "x-forwarded-uri"
        | "x-envoy-original-path"
        | "x-envoy-original-url"
        | "x-waws-unencoded-url" => {
            // The fingerprint judges the request's own query, of which some fields may not count.
            let query = original_uri(request).query().unwrap_or_default().as_bytes();
            lines
                .map(|url| {
                    url.strip_suffix(query).and_then(|rest| rest.strip_suffix(b"?")).unwrap_or(url).into()
                })
                .collect()
        }
        _ => lines.map(Cow::Borrowed).collect(),
    };
    values.dedup();
    values
}

/// The host's name, from `:authority` and `Host`. An application may read either where they differ.
pub(super) fn of_host(request: &Parts) -> Values<'_> {
    let authority = request.uri.authority().map(|authority| authority.as_str().as_bytes());
    let lines = request.headers.get_all(header::HOST).into_iter().map(|line| line.as_bytes().trim_ascii());
    let mut names: Values<'_> = authority.into_iter().chain(lines).filter_map(host_name).collect();
    names.dedup();
    names
}

/// A host without its port and case. An address tells only which instance was reached, so it has no name.
fn host_name(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    let Ok(authority) = Authority::try_from(text) else { return (!text.is_empty()).then_some(text.into()) };
    let host = authority.host().trim_end_matches('.');
    let is_address =
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
    (!is_address).then(|| host.to_ascii_lowercase().into_bytes().into())
}

/// Who an element of Envoy's header says that the client is. A mesh renews its certificates, and with them the hash.
fn certificate_identity(element: &[u8]) -> Vec<u8> {
    let named = |wanted: &[&str]| {
        let is_wanted =
            |name: &[u8]| wanted.iter().any(|wanted| name.eq_ignore_ascii_case(wanted.as_bytes()));
        let found = pairs(element).filter(|(name, value)| is_wanted(name) && !value.is_empty());
        // No header contains a line break, so one separates the fields safely.
        let spelling = Vec::from_iter(found.flat_map(|(name, value)| [name, b"\n", value, b"\n"].concat()));
        (!spelling.is_empty()).then_some(spelling)
    };
    named(&["uri", "subject", "dns"]).or_else(|| named(&["hash"])).unwrap_or_else(|| element.into())
}

/// The pairs in `a=1;b="2"`, without their quotes.
fn pairs(element: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    split(element, b';').map(name_and_value).map(|(name, value)| match value {
        [b'"', quoted @ .., b'"'] => (name, quoted),
        bare => (name, bare),
    })
}

/// Splits at each separator outside quotes.
fn split(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let pieces = text.split(move |byte| {
        is_quoted ^= *byte == b'"' && !is_escaped;
        is_escaped = is_quoted && *byte == b'\\' && !is_escaped;
        *byte == separator && !is_quoted
    });
    pieces.map(<[u8]>::trim_ascii)
}

/// Text with no `=` is a value with no name.
fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'=', pair) {
        Some(at) => (pair[..at].trim_ascii(), pair[at + 1..].trim_ascii()),
        None => (&[], pair),
    }
}

/// Each cookie's name and value.
pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let lines = headers.get_all(header::COOKIE).into_iter().map(|line| line.as_bytes());
    // Some proxies join lines with a comma and a space, and a login must not hide in an ignored cookie's value then.
    let pairs = lines.flat_map(|line| {
        let mut last = 0;
        line.split(move |byte| *byte == b';' || (std::mem::replace(&mut last, *byte), *byte) == (b',', b' '))
    });
    let pairs = pairs.map(|pair| pair.strip_suffix(b",").unwrap_or(pair).trim_ascii());
    pairs.filter(|pair| !pair.is_empty()).map(name_and_value)
}
