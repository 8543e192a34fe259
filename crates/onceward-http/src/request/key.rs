//! Finding a request's key.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, header};
use jiter::{Jiter, JiterError, Peek};

use super::body::Buffered;
use super::form::{Fields, for_each_part};
use super::{Media, off_thread};
use crate::budget::SMALL_BODY;
use crate::grpc::Protocol;
use crate::guard::{KeyFrom, Route};
use crate::headers::list;
use crate::{Code, Problem};

const LONGEST_KEY: usize = 255;

/// The key that a request states, perhaps several times, or what is wrong with it.
struct Stated(Result<Option<String>, &'static str>);

impl Stated {
    fn new() -> Self {
        Self(Ok(None))
    }

    fn once(key: Option<&[u8]>) -> Self {
        let mut stated = Self::new();
        key.inspect(|key| stated.add(key));
        stated
    }

    fn add(&mut self, key: &[u8]) {
        let problem = match &self.0 {
            Err(_) => return,
            Ok(Some(first)) if first.as_bytes() == key => return,
            Ok(Some(_)) => "is given twice, with different values",
            _ if key.is_empty() => "is empty",
            _ if key.len() > LONGEST_KEY => "is longer than 255 characters",
            _ if key.iter().fold(false, |any, byte| any | !(0x20..=0x7e).contains(byte)) => {
                "has a character that is not printable ASCII"
            }
            _ => return self.0 = Ok(str::from_utf8(key).ok().map(String::from)),
        };
        self.0 = Err(problem);
    }
}

/// `body` is there if the key may be in it.
pub(super) async fn find(
    route: &Route,
    head: &Parts,
    body: Option<&Buffered>,
) -> Result<Option<String>, Problem> {
    let stated = match (&route.key, body) {
        (KeyFrom::Header(name), _) => in_header(&head.headers, name),
        (KeyFrom::Field(_), Some(Buffered { message: Some(message), .. })) => match &message.key {
            Some(Err(problem)) => Stated(Err(problem)),
            key => Stated::once(key.as_ref().and_then(|key| key.as_deref().ok())),
        },
        (KeyFrom::Field(_), Some(_)) if is_compressed(&head.headers) => {
            return Err(unsearchable("it has a Content-Encoding"));
        }
        (KeyFrom::Field(path), Some(Buffered { bytes: body, .. })) if body.len() > SMALL_BODY => {
            let (media, body, path) = (Media::of(&head.headers), body.clone(), path.clone());
            Box::pin(off_thread(move || in_body(&media, &body, &path))).await?
        }
        (KeyFrom::Field(path), Some(body)) => in_body(&Media::of(&head.headers), &body.bytes, path)?,
        (KeyFrom::Hook(hook), body) => {
            Stated::once(hook(head, body.map_or(&[], |body| body.content())).as_deref().map(str::as_bytes))
        }
        (KeyFrom::Field(_), None) => Stated::new(),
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
    let place = match (&route.key, &route.settings().key_source) {
        (KeyFrom::Hook(_), _) => String::new(),
        (_, onceward::policy::KeySource::Header(name)) => format!(" in the header {name}"),
        (KeyFrom::Field(path), _) if route.protocol != Protocol::Http => format!(" in the field {path}"),
        (_, onceward::policy::KeySource::Field(path)) => {
            format!(" in the field {path} of a JSON or form body")
        }
    };
    let detail =
        format!("this request needs an idempotency key{place}; send a new UUID, and the same one in retries");
    Problem::new(Code::KeyMissing, detail)
}

fn is_compressed(headers: &HeaderMap) -> bool {
    list(headers, &header::CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
}

/// The application may be able to read such a body, and must not get it unguarded if it has a key.
fn unsearchable(cause: &str) -> Problem {
    let detail = format!("the body can't be searched for its idempotency key, since {cause}; nothing ran");
    Problem::new(Code::BodyInvalid, detail)
}

fn in_header(headers: &HeaderMap, name: &HeaderName) -> Stated {
    let mut stated = Stated::new();
    for line in headers.get_all(name) {
        match line.as_bytes().trim_ascii() {
            [b'"', quoted @ ..] => match unquote(quoted) {
                Some(key) => stated.add(&key),
                None => return Stated(Err("starts with a quote but is not a quoted string")),
            },
            bare => stated.add(bare),
        }
    }
    stated
}

/// The rest of a structured-field string after its opening quote.
fn unquote(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut key = Vec::with_capacity(rest.len());
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'"'] => return Some(key),
            [b'\\', escaped @ (b'"' | b'\\'), rest @ ..] => (*escaped, rest),
            [] | [b'"' | b'\\', ..] => return None,
            [plain, rest @ ..] => (*plain, rest),
        };
        key.push(byte);
    }
}

fn in_body(media: &Media, body: &Bytes, path: &str) -> Result<Stated, Problem> {
    let mut stated = Stated::new();
    let flaw = match media {
        Media::Json => {
            let json = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body);
            let searched = in_json(&mut Jiter::new(json).with_allow_inf_nan(), Some(path), &mut stated);
            searched.err().map(|flaw| format!("its JSON can't be read ({flaw})"))
        }
        Media::Form => {
            let fields = Fields::parse(body);
            fields
                .iter()
                .filter(|(name, _)| *name == path.as_bytes())
                .for_each(|(_, value)| stated.add(value));
            None
        }
        Media::Multipart { boundary } => {
            let searched = for_each_part(body, boundary, |part| {
                if part.name.as_deref() == Some(path) {
                    stated.add(&part.bytes);
                }
            });
            searched.is_none().then(|| "its parts are malformed".into())
        }
        Media::Other => None,
    };
    // The application's parser may be more lenient than this one. So a key before a flaw counts, and a flawed body is
    // keyless only if the field's name is nowhere in it.
    let name = path.rsplit('.').next().unwrap_or(path).as_bytes();
    match flaw {
        Some(flaw) if stated.0 == Ok(None) && memchr::memmem::find(body, name).is_some() => {
            Err(unsearchable(&flaw))
        }
        _ => Ok(stated),
    }
}

/// Reads one value. `path` leads from it to the key, and is `None` at the key itself.
fn in_json(parser: &mut Jiter<'_>, path: Option<&str>, stated: &mut Stated) -> Result<(), JiterError> {
    match (parser.peek()?, path) {
        (Peek::Object, Some(path)) => {
            let (wanted, rest) =
                path.split_once('.').map_or((path, None), |(first, rest)| (first, Some(rest)));
            let mut next = parser.known_object()?.map(|name| name == wanted);
            while let Some(is_wanted) = next {
                if is_wanted {
                    in_json(parser, rest, stated)?
                } else {
                    parser.next_skip()?
                }
                next = parser.next_key()?.map(|name| name == wanted);
            }
        }
        (peek, Some(_)) | (peek @ Peek::Null, None) => parser.known_skip(peek)?,
        (Peek::String, None) => stated.add(parser.known_str()?.as_bytes()),
        (peek @ (Peek::Object | Peek::Array | Peek::True | Peek::False), None) => {
            stated.0 = Err("is neither a string nor a number");
            parser.known_skip(peek)?;
        }
        (peek, None) => stated.add(parser.known_number_bytes(peek)?),
    }
    Ok(())
}
