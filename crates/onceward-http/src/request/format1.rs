//! The credentials that a record in format 1 is bound to. It stores only their digest, so this rule must never change.

use http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use crate::route::{KeyFrom, Route};

const HEADER_WORDS: [&str; 11] = [
    "auth",
    "api-key",
    "apikey",
    "token",
    "secret",
    "session",
    "subscription",
    "client-cert",
    "tenant",
    "account",
    "user",
];
const COOKIE_WORDS: [&str; 8] = ["sess", "sid", "auth", "token", "jwt", "user", "login", "identity"];
/// These change from one request to the next, and name nobody.
const NEVER: [&str; 2] = ["csrf", "xsrf"];

/// `h` for a header or `c` for a cookie, its name and its value.
type Credential<'a> = (u8, &'a [u8], &'a [u8]);

/// The request's credentials in one spelling, whatever their order.
pub(crate) fn credentials(route: &Route, headers: &HeaderMap) -> Vec<u8> {
    let named = route.settings().credentials.as_ref();
    let is_among =
        |names: &[String], name: &[u8]| names.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()));
    // The key's own header may be called `Client-Token`, and its two spellings are one key.
    let is_key = |name| matches!(&route.key, KeyFrom::Header(keys) if keys.first() == Some(name));

    let mut found: SmallVec<[Credential<'_>; 4]> = SmallVec::new();
    for (name, value) in headers {
        if named.map_or_else(
            || is_credential_header(name) && !is_key(name),
            |named| is_among(&named.headers, name.as_ref()),
        ) {
            found.push((b'h', name.as_ref(), value.as_bytes().trim_ascii()));
        }
    }
    let cookies_where = |wanted: fn(&str) -> bool| {
        cookies(headers).filter(move |(_, name, _)| {
            let name = String::from_utf8_lossy(name).to_ascii_lowercase();
            wanted(&name) && !has_any(&name, &NEVER)
        })
    };
    match named {
        Some(named) => found.extend(cookies(headers).filter(|(_, name, _)| is_among(&named.cookies, name))),
        None if !headers.contains_key(header::COOKIE) => {}
        None => {
            found.extend(cookies_where(|name| has_any(name, &COOKIE_WORDS)));
            if found.is_empty() {
                // One leading underscore marks analytics cookies; two mark `__Host-` and `__Secure-`.
                found.extend(cookies_where(|name| !name.starts_with('_') || name.starts_with("__")));
            }
        }
    }
    found.sort_by_key(|&(kind, name, _)| (kind, name));
    let mut spelling = Vec::new();
    for (kind, name, value) in found {
        // No header contains a line break, so one separates the fields safely.
        [&[kind], name, b"\n", value, b"\n"].iter().for_each(|piece| spelling.extend_from_slice(piece));
    }
    spelling
}

fn is_credential_header(name: &HeaderName) -> bool {
    match name.as_str() {
        // Nearly every request has these, so they skip the search.
        "host" | "content-type" | "content-length" | "accept" | "accept-encoding" | "user-agent"
        | "connection" | "idempotency-key" => false,
        name => name.split("user-agent").any(|piece| has_any(piece, &HEADER_WORDS)) && !has_any(name, &NEVER),
    }
}

fn has_any(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.contains(word))
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = Credential<'_>> {
    let pairs = headers
        .get_all(header::COOKIE)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    pairs.filter(|pair| !pair.trim_ascii().is_empty()).map(|pair| {
        let mut halves = pair.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
        (b'c', halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
    })
}
