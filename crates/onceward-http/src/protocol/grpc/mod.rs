//! gRPC as a protocol. What a call may do with a key follows from its method's kind and schema.
//!
//! A call is recognised without the feature `grpc` too, so that it is refused there and not judged by its HTTP status,
//! which is 200 for errors as well.

#[cfg(feature = "grpc")]
mod canonical;
mod frame;
mod kind;
mod message;
mod replay;
#[cfg_attr(not(feature = "grpc"), path = "no_schema.rs")]
mod schema;
pub(crate) mod status;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response, StatusCode, response};
use onceward::Verdict;
use onceward::policy::Code;

use self::kind::MethodKind;
use self::schema::Schema;
use super::interface::{ChunkTimeout, Endpoint, Fallible, KeyLocation, Protocol, Replay, Status};
use crate::route::{KeyFrom, Route};
use crate::wire::{FoundKey, Job, Payload, Problem, essence};

/// A unary call sends its message and its end together. One that pauses this long around the message is a stream.
const UNARY_TIMEOUT: Duration = Duration::from_secs(3);

/// The described methods, by `package.Service/Method`. Each has a call in gRPC and one in gRPC-Web.
pub(crate) struct Methods(HashMap<String, [Call; 2]>);

pub(crate) struct Call {
    kind: MethodKind,
    input: Option<Schema>,
    /// gRPC-Web has its status inside the body, so it is never guarded.
    is_web: bool,
}

impl Methods {
    pub(crate) fn new(descriptors: &[Vec<u8>]) -> Result<Self, String> {
        let methods = schema::methods(descriptors)?.into_iter().map(|(name, kind, input)| {
            (name, [false, true].map(|is_web| Call { kind, input: input.clone(), is_web }))
        });
        Ok(Self(methods.collect()))
    }

    /// The request's call, if it is in gRPC or gRPC-Web.
    pub(crate) fn find(&self, head: &Parts) -> Option<&Call> {
        const fn without_schema(kind: MethodKind) -> [Call; 2] {
            [Call { kind, input: None, is_web: false }, Call { kind, input: None, is_web: true }]
        }
        static UNDESCRIBED: [Call; 2] = without_schema(MethodKind::Undescribed);
        static BUILT_IN: [Call; 2] = without_schema(MethodKind::Read);

        let is_web = subtype(&head.headers)?.get(..4).is_some_and(|web| web.eq_ignore_ascii_case(b"-web"));
        if !is_web && !is_grpc(&head.headers) {
            return None;
        }
        // A gateway may put a prefix before the service.
        let path = head.uri.path();
        let name = path.rmatch_indices('/').nth(1).map_or(path, |(slash, _)| &path[slash + 1..]);
        let is_built_in =
            ["grpc.health.", "grpc.reflection.", "grpc.channelz."].map(|own| name.starts_with(own));
        let calls =
            if is_built_in.contains(&true) { &BUILT_IN } else { self.0.get(name).unwrap_or(&UNDESCRIBED) };
        Some(&calls[usize::from(is_web)])
    }
}

impl Call {
    /// The schema of the call's message, unless that is in another codec than protobuf.
    fn schema(&self, head: &Parts) -> Option<&Schema> {
        let is_protobuf = |codec: &[u8]| codec.is_empty() || codec.eq_ignore_ascii_case(b"+proto");
        self.input.as_ref().filter(|_| subtype(&head.headers).is_some_and(is_protobuf))
    }

    fn may_have_field(&self, paths: &[String]) -> bool {
        self.input.as_ref().is_none_or(|input| input.has_field(paths))
    }
}

impl Protocol for Call {
    fn may_guard(&self, route: &Route, head: &Parts) -> bool {
        let may_have_key = || match &route.key {
            KeyFrom::Field(paths) => self.may_have_field(paths),
            other => other.may_be_in(head),
        };
        self.kind != MethodKind::Read && (self.requires_key(route) || may_have_key())
    }

    fn key_location(&self, route: &Route, head: &Parts) -> Result<KeyLocation, Problem> {
        let streams = self.kind == MethodKind::StreamsRequests;
        match &route.key {
            KeyFrom::Header(_) | KeyFrom::Query(_) => Ok(KeyLocation::Head),
            KeyFrom::Field(paths) if !self.may_have_field(paths) => Ok(KeyLocation::Head),
            _ if self.is_web => Err(grpc_web()),
            KeyFrom::Hook(_) if streams => Ok(KeyLocation::Head),
            KeyFrom::Field(_) if streams => Err(Problem::misconfigured(
                "key.field names a field of this method's streamed messages, where a key can't be honoured, so \
                 nothing ran; set enabled = false for its route",
            )),
            KeyFrom::Field(_) if self.schema(head).is_none() => Err(Problem::misconfigured(
                "key.field needs a protobuf message and this method's descriptors, so nothing ran; give the \
                 descriptors, or take the key from metadata",
            )),
            KeyFrom::Field(_) | KeyFrom::Hook(_) => Ok(KeyLocation::Body),
        }
    }

    fn check_partial_body(&self, received: &[u8]) -> Result<Option<ChunkTimeout>, Problem> {
        let length = frame::framed_length(received);
        if length.is_some_and(|length| length < received.len()) {
            return Err(streaming("this call sent a second message"));
        }
        let is_between_messages = received.is_empty() || length == Some(received.len());
        let problem = || streaming("this call did not send one message and end its request");
        let may_be_stream = self.kind == MethodKind::Undescribed && is_between_messages;
        Ok(may_be_stream.then_some(ChunkTimeout { timeout: UNARY_TIMEOUT, problem }))
    }

    fn decode(&self, endpoint: Endpoint, head: &Parts, bytes: Bytes) -> Fallible<Payload> {
        message::decode(endpoint, self.schema(head).cloned(), head, bytes)
    }

    fn find_key_field(&self, _: &Arc<[String]>, _: &Parts, body: &Payload) -> Fallible<FoundKey> {
        Job::Done(Ok(body.message.as_ref().map(|message| message.key.clone()).unwrap_or_default()))
    }

    /// Every call is a POST, so the layer's own default asks for a key only where it knows of a unary write.
    fn requires_key(&self, route: &Route) -> bool {
        match self.kind {
            MethodKind::Unary => route.key_required,
            MethodKind::Undescribed | MethodKind::Repeatable => route.settings().key_required == Some(true),
            MethodKind::Read | MethodKind::StreamsReplies | MethodKind::StreamsRequests => false,
        }
    }

    fn accept_key(&self) -> Result<(), Problem> {
        match self.kind {
            MethodKind::StreamsReplies | MethodKind::StreamsRequests => Err(streaming("this method streams")),
            _ if self.is_web => Err(grpc_web()),
            _ if cfg!(feature = "grpc") => Ok(()),
            _ => Err(Problem::misconfigured(
                "guarding gRPC needs the feature `grpc` of onceward-http; nothing ran",
            )),
        }
    }

    fn status(&self, route: &Route, head: &response::Parts) -> Status {
        match status::of(&head.headers) {
            // An HTTP error is not a reply that could be replayed.
            _ if head.status != StatusCode::OK => {
                Status { is_replayable: false, ..Status::of_http(route, head) }
            }
            Status { verdict: None, .. } if self.is_web => Status::of_http(route, head),
            status => Status { is_replayable: true, is_head_only: status.verdict.is_some(), ..status },
        }
    }

    fn final_status(&self, trailers: Option<&HeaderMap>, had_data: bool) -> Status {
        let status = trailers.map(status::of).unwrap_or_default();
        let verdict = match status.verdict {
            // A stream that fails after some replies has done part of its work.
            Some(Verdict::Release | Verdict::Undeclared) if had_data => Verdict::Unknown,
            verdict => verdict.unwrap_or(Verdict::Unknown),
        };
        Status { verdict: Some(verdict), ..status }
    }

    fn render(&self, route: &Route, problem: &Problem) -> Response<Bytes> {
        let media = if self.is_web { "application/grpc-web+proto" } else { "application/grpc" };
        status::render(problem, media, route.is_retryable(problem))
    }

    fn adapt_replay(&self, endpoint: Endpoint, retry: &Parts, reply: &mut Replay) -> Result<(), Problem> {
        replay::adapt(endpoint, &retry.headers, reply)
    }
}

/// Whether a request is a gRPC call. One in gRPC-Web is not.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    matches!(subtype(headers), Some([] | [b'+', ..]))
}

/// What follows `application/grpc` in the media type.
fn subtype(headers: &HeaderMap) -> Option<&[u8]> {
    let value = headers.get(http::header::CONTENT_TYPE)?.as_bytes().trim_ascii_start();
    value.first_chunk::<16>()?.eq_ignore_ascii_case(b"application/grpc").then(|| &essence(headers)[16..])
}

fn streaming(sign: &str) -> Problem {
    let detail = format!("an idempotency key is honoured on unary calls only, and {sign}; nothing ran");
    Problem::new(Code::KeyInvalid, detail)
}

fn grpc_web() -> Problem {
    Problem::misconfigured(
        "an idempotency key can't be honoured on gRPC-Web, so nothing ran; translate it to gRPC in front of the layer",
    )
}
