//! Finding a request's key.

use http::request::Parts;
use http::{HeaderMap, HeaderName};
use onceward::policy::KeySource;
use sfv::ListEntry;

use super::body::Buffered;
use super::form::Fields;
use super::stated::Stated;
use super::{Media, key_field, off_thread};
use crate::budget::SMALL_BODY;
use crate::compression::codings;
use crate::grpc::Protocol;
use crate::guard::{KeyFrom, Route};
use crate::{Code, Problem};

/// `body` is there if the key may be in it.
pub(super) async fn find(
    route: &Route,
    head: &Parts,
    body: Option<&Buffered>,
) -> Result<Option<String>, Problem> {
    let stated = match (&route.key, body) {
        (KeyFrom::Header(names), _) => in_headers(&head.headers, names),
        (KeyFrom::Query(wanted), _) => Stated::of(
            Fields::of_query(head).iter().filter(|(name, _)| *name == wanted.as_bytes()).map(|(_, key)| key),
        ),
        (KeyFrom::Field(_), Some(Buffered { message: Some(message), .. })) => {
            Stated::joined(message.key.iter().map(|part| match part {
                Some(Err(problem)) => Stated(Err(problem)),
                part => Stated::of(part.iter().flatten().map(Vec::as_slice)),
            }))
        }
        (KeyFrom::Field(_), Some(Buffered { bytes, decoded: None, .. }))
            if !bytes.is_empty() && !codings(&head.headers).is_empty() =>
        {
            return Err(key_field::unsearchable("its Content-Encoding can't be undone"));
        }
        (KeyFrom::Field(paths), Some(body)) => {
            let (media, body, paths) = (Media::of(&head.headers), body.content().clone(), paths.clone());
            let is_small = body.len() <= SMALL_BODY;
            let search = move || key_field::find(&media, &body, &paths);
            if is_small { search()? } else { Box::pin(off_thread(search)).await? }
        }
        (KeyFrom::Hook(hook), body) => {
            Stated::of(hook(head, body.map_or(&[], |body| body.as_sent())).as_deref().map(str::as_bytes))
        }
        (KeyFrom::Field(_), None) => Stated::of([]),
    };
    let invalid = |problem| {
        let detail = format!(
            "the idempotency key {problem}; send 1 to 255 printable ASCII characters, such as a UUID"
        );
        Problem::new(Code::KeyInvalid, detail)
    };
    let key = stated.0.map_err(invalid)?;
    key.as_deref().map(|key| route.operation.check_key(key)).transpose()?;
    Ok(key)
}

pub(super) fn missing(route: &Route) -> Problem {
    let place = match &route.settings().key_source {
        _ if matches!(route.key, KeyFrom::Hook(_)) => String::new(),
        KeySource::Header(names) => format!(" in the header {}", names.join(" or ")),
        KeySource::Query(name) => format!(" in the query's field {name}"),
        KeySource::Field(paths) if route.protocol != Protocol::Http => {
            format!(" in the field {}", paths.join(" and "))
        }
        KeySource::Field(paths) => format!(" in the field {} of a JSON or form body", paths.join(" and ")),
    };
    let detail =
        format!("this request needs an idempotency key{place}; send a new UUID, and the same one in retries");
    Problem::new(Code::KeyMissing, detail)
}

fn in_headers(headers: &HeaderMap, names: &[HeaderName]) -> Stated {
    let (mut stated, unquoted) =
        (Stated::of([]), Stated(Err("starts with a quote but is not a quoted string")));
    for line in names.iter().flat_map(|name| headers.get_all(name)).map(|line| line.as_bytes().trim_ascii()) {
        if !line.starts_with(b"\"") {
            stated.add(without_repeats(line));
            continue;
        }
        let Ok(entries) = sfv::Parser::new(line).parse::<sfv::List>() else { return unquoted };
        for entry in entries {
            let ListEntry::Item(item) = entry else { return unquoted };
            let Some(key) = item.bare_item.as_string() else { return unquoted };
            stated.add(key.as_str().as_bytes());
        }
    }
    stated
}

/// `k` for `k, k`, which a client sends that appends the header in each retry. `k` may itself have commas.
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
    let ends = memchr::memchr_iter(b',', line).take_while(|end| *end <= Stated::LONGEST + 1);
    ends.map(|end| line[..end].trim_ascii_end())
        .filter(|key| !key.is_empty())
        .find(is_made_of)
        .unwrap_or(line)
}
