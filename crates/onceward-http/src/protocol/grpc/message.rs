//! Takes the message of a unary call out of its frame, decompresses it, and parses it if it has a schema.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use onceward::policy::{Code, Size};

use super::frame::{self, Frame};
use super::schema::Schema;
use crate::protocol::interface::{Endpoint, Fallible};
use crate::route::KeyFrom;
use crate::wire::{Charge, DecodeError, FoundKey, Job, Message, Payload, Problem, SMALL_BODY, decompress};

/// A decoded message can take some fifty times its size. This is also what gRPC servers accept by default.
const MAX_DECODED_SIZE: usize = 4 << 20;

pub(super) fn decode(
    endpoint: Endpoint,
    schema: Option<Schema>,
    head: &Parts,
    bytes: Bytes,
) -> Fallible<Payload> {
    let Some(frame) = Frame::take(&mut bytes.clone()) else {
        return Job::Done(Err(invalid("it is missing, cut short or not framed")));
    };
    let (key, limit) = (endpoint.route.key.clone(), endpoint.route.settings().request_limit);
    let (encoding, budget) = (frame::encoding(&head.headers).to_ascii_lowercase(), endpoint.budget.clone());
    Job::new(!frame.is_compressed && frame.payload.len() <= SMALL_BODY, move || {
        let mut message = Message { content: frame.payload, ..Message::default() };
        if frame.is_compressed {
            match decompress(&encoding, &message.content, limit) {
                Ok(content) => message.content = Charge::cover(&budget, content.into())?,
                Err(DecodeError::TooLarge) => return Err(Problem::too_large(limit)),
                Err(DecodeError::Corrupt(error)) => return Err(invalid(error)),
                Err(DecodeError::UnknownCoding) if matches!(key, KeyFrom::Field(_) | KeyFrom::Hook(_)) => {
                    return Err(invalid("compress it with gzip or deflate, or not at all"));
                }
                Err(DecodeError::UnknownCoding) => message.unknown_encoding = Some(encoding),
            }
        }
        if let Some(schema) = schema.filter(|_| message.unknown_encoding.is_none()) {
            let key_paths = if let KeyFrom::Field(paths) = &key { &paths[..] } else { &[] };
            match parse(&schema, &message.content, key_paths) {
                Ok((json, key)) => {
                    (message.json, message.key) = (Some(Charge::cover(&budget, json.into())?), key)
                }
                // It may contain a key, so it must not run unguarded.
                Err(problem) if !key_paths.is_empty() => return Err(problem),
                Err(_) => {}
            }
        }
        Ok(Payload { bytes, decompressed: None, message: Some(Arc::new(message)) })
    })
}

fn parse(schema: &Schema, content: &Bytes, key_paths: &[String]) -> Result<(Vec<u8>, FoundKey), Problem> {
    if content.len() > MAX_DECODED_SIZE {
        let detail = format!("a message that holds its key may have {}; nothing ran", Size(MAX_DECODED_SIZE));
        return Err(Problem::new(Code::RequestTooLarge, detail));
    }
    schema.read(content.clone(), key_paths).map_err(invalid)
}

fn invalid(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BodyInvalid, format!("the call's message can't be read ({cause}); nothing ran"))
}
