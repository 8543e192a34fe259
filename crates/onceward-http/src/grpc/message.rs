//! The one message of a unary call, out of its frame.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use onceward::policy::Size;

use super::Method;
use super::frame::{self, Frame};
use super::schema::Schema;
use crate::budget::{Budget, Charge, SMALL_BODY};
use crate::compression::{self, Undecoded};
use crate::guard::{Guard, KeyFrom, Route};
use crate::request::off_thread;
use crate::{Code, Problem};

/// A decoded message can take some fifty times its size. This is also what gRPC servers accept by default.
const LARGEST_DECODED: usize = 4 << 20;

pub(crate) struct Message {
    /// Decompressed, unless `packed_with` is set.
    pub(crate) content: Bytes,
    /// An encoding that is not known here.
    pub(crate) packed_with: Option<Vec<u8>>,
    /// Its one spelling, where it could be decoded.
    pub(crate) json: Option<Bytes>,
    /// What is at each path of `key.field`.
    pub(crate) key: Vec<KeyPart>,
}

/// What a field of the key holds if it is set, or what is wrong with that.
pub(crate) type KeyPart = Option<Result<Vec<u8>, &'static str>>;

/// What a schema finds in a message.
pub(super) struct Reading {
    pub(super) json: Vec<u8>,
    pub(super) key: Vec<KeyPart>,
}

/// All that opening a message needs, so that it can move to another thread.
struct Opener {
    encoding: Vec<u8>,
    limit: usize,
    budget: Arc<Budget>,
    schema: Option<Schema>,
    key: KeyFrom,
}

impl Message {
    pub(crate) async fn open(
        guard: &Guard,
        route: &Route,
        method: &Method,
        head: &Parts,
        mut body: Bytes,
    ) -> Result<Self, Problem> {
        let frame =
            Frame::take(&mut body).ok_or_else(|| invalid("it is missing, cut short or not framed"))?;
        let opener = Opener {
            encoding: frame::encoding(&head.headers).to_ascii_lowercase(),
            limit: route.settings().request_limit,
            budget: guard.budget.clone(),
            schema: method.schema(head).cloned(),
            key: route.key.clone(),
        };
        if frame.is_compressed || frame.payload.len() > SMALL_BODY {
            off_thread(move || opener.open(frame)).await
        } else {
            opener.open(frame)
        }
    }
}

impl Opener {
    fn open(self, frame: Frame) -> Result<Message, Problem> {
        let mut message = Message { content: frame.payload, packed_with: None, json: None, key: Vec::new() };
        if frame.is_compressed {
            match compression::decode(&self.encoding, &message.content, self.limit) {
                Ok(content) => message.content = Charge::cover(&self.budget, content.into())?,
                Err(Undecoded::TooLarge) => return Err(Problem::too_large(self.limit)),
                Err(Undecoded::Corrupt(error)) => return Err(invalid(error)),
                Err(Undecoded::UnknownCoding)
                    if matches!(self.key, KeyFrom::Header(_) | KeyFrom::Query(_)) =>
                {
                    return Ok(Message { packed_with: Some(self.encoding), ..message });
                }
                Err(Undecoded::UnknownCoding) => {
                    return Err(invalid("compress it with gzip or deflate, or not at all"));
                }
            }
        }
        let Some(schema) = &self.schema else { return Ok(message) };
        let key_paths = if let KeyFrom::Field(paths) = &self.key { &paths[..] } else { &[] };
        let reading = if message.content.len() > LARGEST_DECODED {
            let detail =
                format!("a message that holds its key may have {}; nothing ran", Size(LARGEST_DECODED));
            Err(Problem::new(Code::RequestTooLarge, detail))
        } else {
            schema.read(message.content.clone(), key_paths).map_err(invalid)
        };
        match reading {
            Ok(Reading { json, key }) => {
                Ok(Message { json: Some(Charge::cover(&self.budget, json.into())?), key, ..message })
            }
            // It may hold a key, so it must not run unguarded.
            Err(problem) if !key_paths.is_empty() => Err(problem),
            Err(_) => Ok(message),
        }
    }
}

fn invalid(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BodyInvalid, format!("the call's message can't be read ({cause}); nothing ran"))
}
