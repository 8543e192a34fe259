//! Finding a key in the fields of a body.
//!
//! The application's parser may be more lenient than these, and must not get a keyed request unguarded. So a key before
//! a syntax error counts, and a malformed body is keyless only if the field's name is nowhere in it.

use bytes::Bytes;
use jiter::{Jiter, JiterError, Peek};
use onceward::policy::Code;

use crate::wire::{BYTE_ORDER_MARK, Fields, FoundKey, Media, Problem, for_each_part};

const MAX_DEPTH: usize = 32;

#[derive(derive_more::From)]
enum SearchError {
    #[from]
    Json(JiterError),
    Parts,
    TooDeep,
    /// Each element may have a key, and the request can have only one.
    SeveralElements,
}

pub(super) fn unsearchable(cause: &str) -> Problem {
    let detail = format!("the body can't be searched for its idempotency key, since {cause}; nothing ran");
    Problem::new(Code::BodyInvalid, detail)
}

/// The key at these dotted paths. Clients mislabel bodies, so one is also read as what it looks like.
pub(super) fn find(declared: &Media, body: &Bytes, paths: &[String]) -> Result<FoundKey, Problem> {
    let apparent = Media::sniff(body);
    let at_path = |path: &String| match search(&apparent, body, path) {
        Ok(found) if !found.is_absent() => Ok(found),
        outcome if *declared == apparent => outcome,
        outcome => {
            search(declared, body, path).and_then(|found| if found.is_absent() { outcome } else { Ok(found) })
        }
    };
    paths.iter().map(at_path).collect::<Result<Vec<_>, _>>().map(FoundKey::joined)
}

fn search(media: &Media, body: &Bytes, path: &str) -> Result<FoundKey, Problem> {
    let mut found = FoundKey::of([]);
    let searched = match media {
        Media::Json => {
            let mut parser =
                Jiter::new(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)).with_allow_inf_nan();
            in_json(&mut parser, Some(path), &mut found, 0).and_then(|()| Ok(parser.finish()?))
        }
        Media::Form => {
            let fields = Fields::parse(body);
            return Ok(FoundKey::of(
                fields.iter().filter(|(name, _)| is_at(name, path)).map(|(_, value)| value),
            ));
        }
        Media::Multipart { boundary } => {
            let searched = for_each_part(body, boundary, |part| {
                if part.name.is_some_and(|name| is_at(name.as_bytes(), path)) {
                    found.add(&part.bytes);
                }
            });
            searched.ok_or(SearchError::Parts)
        }
        Media::Other => Ok(()),
    };
    let cause = match searched {
        Ok(()) => return Ok(found),
        Err(SearchError::SeveralElements) => {
            return Err(unsearchable(&format!("a list on the way to {path} has several elements")));
        }
        Err(SearchError::Json(error)) => format!("its JSON can't be read ({error})"),
        Err(SearchError::Parts) => "its parts are malformed".into(),
        Err(SearchError::TooDeep) => "it nests too deeply".into(),
    };
    let name = path.rsplit('.').next().unwrap_or(path).as_bytes();
    // In UTF-16 and UTF-32, the name would not be seen.
    let may_have_name =
        memchr::memmem::find(body, name).is_some() || body.iter().take(4).any(|byte| *byte == 0);
    if found.is_absent() && may_have_name { Err(unsearchable(&cause)) } else { Ok(found) }
}

/// Whether a form's field has this path: `a.b` is written so, or as `a[b]` or `a[0][b]`.
fn is_at(name: &[u8], path: &str) -> bool {
    let segments = name
        .split(|byte| matches!(byte, b'[' | b']'))
        .filter(|segment| !segment.iter().all(u8::is_ascii_digit));
    name == path.as_bytes() || segments.eq(path.split('.').map(str::as_bytes))
}

/// Reads one value. `path` leads from it to the key, and is `None` at the key itself.
fn in_json(
    parser: &mut Jiter<'_>,
    path: Option<&str>,
    found: &mut FoundKey,
    depth: usize,
) -> Result<(), SearchError> {
    match (parser.peek()?, path) {
        _ if depth > MAX_DEPTH => return Err(SearchError::TooDeep),
        (Peek::Object, Some(path)) => {
            let (wanted, rest) =
                path.split_once('.').map_or((path, None), |(first, rest)| (first, Some(rest)));
            let mut next = parser.known_object()?.map(|name| name == wanted);
            while let Some(is_wanted) = next {
                if is_wanted {
                    in_json(parser, rest, found, depth + 1)?
                } else {
                    parser.next_skip()?
                }
                next = parser.next_key()?.map(|name| name == wanted);
            }
        }
        (Peek::Array, _) => {
            if parser.known_array()?.is_some() {
                in_json(parser, path, found, depth + 1)?;
                if parser.array_step()?.is_some() {
                    return Err(SearchError::SeveralElements);
                }
            }
        }
        (peek, Some(_)) | (peek @ Peek::Null, None) => parser.known_skip(peek)?,
        (Peek::String, None) => found.add(parser.known_str()?.as_bytes()),
        (peek @ (Peek::Object | Peek::True | Peek::False), None) => {
            found.0 = Err("is neither a string nor a number");
            parser.known_skip(peek)?;
        }
        (peek, None) => found.add(parser.known_number_bytes(peek)?),
    }
    Ok(())
}
