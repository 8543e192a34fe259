//! Finding a request's key.

use http::request::Parts;
use http::{HeaderMap, HeaderName};
use onceward::policy::{Code, KeySource};
use sfv::ListEntry;

use crate::protocol::Endpoint;
use crate::route::KeyFrom;
use crate::wire::{Fields, FoundKey, Payload, Problem};

/// `body` is given if the key may be in it.
pub(crate) async fn find(
    endpoint: Endpoint<'_>,
    head: &Parts,
    body: Option<&Payload>,
) -> Result<Option<String>, Problem> {
    let Endpoint { route, protocol, .. } = endpoint;
    let found = match (&route.key, body) {
        (KeyFrom::Header(names), _) => in_headers(&head.headers, names),
        (KeyFrom::Query(wanted), _) => FoundKey::of(
            Fields::of_query(head).iter().filter(|(name, _)| *name == wanted.as_bytes()).map(|(_, key)| key),
        ),
        (KeyFrom::Field(paths), Some(body)) => protocol.find_key_field(paths, head, body).run().await?,
        (KeyFrom::Hook(hook), body) => {
            FoundKey::of(hook(head, body.map_or(&[], |body| body.as_sent())).as_deref().map(str::as_bytes))
        }
        (KeyFrom::Field(_), None) => FoundKey::of([]),
    };
    let invalid = |problem| {
        let detail = format!(
            "the idempotency key {problem}; send 1 to 255 printable ASCII characters, such as a UUID"
        );
        Problem::new(Code::KeyInvalid, detail)
    };
    let key = found.0.map_err(invalid)?;
    key.as_deref().map(|key| route.operation.check_key(key)).transpose()?;
    Ok(key)
}

pub(crate) fn missing(Endpoint { route, protocol, .. }: Endpoint) -> Problem {
    let place = match &route.settings().key_source {
        _ if matches!(route.key, KeyFrom::Hook(_)) => String::new(),
        KeySource::Header(names) => format!(" in the header {}", names.join(" or ")),
        KeySource::Query(name) => format!(" in the query's field {name}"),
        KeySource::Field(paths) => {
            format!(" in the field {}{}", paths.join(" and "), protocol.key_field_hint())
        }
    };
    let detail =
        format!("this request needs an idempotency key{place}; send a new UUID, and the same one in retries");
    Problem::new(Code::KeyMissing, detail)
}

fn in_headers(headers: &HeaderMap, names: &[HeaderName]) -> FoundKey {
    let (mut found, unquoted) =
        (FoundKey::of([]), FoundKey(Err("starts with a quote but is not a quoted string")));
    for line in names.iter().flat_map(|name| headers.get_all(name)).map(|line| line.as_bytes().trim_ascii()) {
        if !line.starts_with(b"\"") {
            found.add(without_repeats(line));
            continue;
        }
        let Ok(entries) = sfv::Parser::new(line).parse::<sfv::List>() else { return unquoted };
        for entry in entries {
            let ListEntry::Item(item) = entry else { return unquoted };
            let Some(key) = item.bare_item.as_string() else { return unquoted };
            found.add(key.as_str().as_bytes());
        }
    }
    found
}

/// Gives `k` for `k, k`, which comes from a client that appends the header in each retry. `k` may itself have commas.
fn without_repeats(line: &[u8]) -> &[u8] {
    let is_made_of = |key: &&[u8]| {
        let mut rest = &line[key.len()..];
        while let Some(more) = rest
            .trim_ascii_start()
            .strip_prefix(b",")
            .and_then(|rest| rest.trim_ascii_start().strip_prefix(*key))
        {
            rest = more;
        }
        rest.is_empty()
    };
    let ends = memchr::memchr_iter(b',', line).take_while(|end| *end <= FoundKey::MAX_LEN + 1);
    ends.map(|end| line[..end].trim_ascii_end())
        .filter(|key| !key.is_empty())
        .find(is_made_of)
        .unwrap_or(line)
}
