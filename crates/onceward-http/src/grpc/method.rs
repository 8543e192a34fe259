//! What is known of a call's method, and what follows from that for its key.

use std::collections::HashMap;

use http::request::Parts;
use onceward::policy::PolicyError;

use super::schema::{self, Schema};
use super::{Protocol, subtype};
use crate::guard::{KeyFrom, Route};
use crate::{Code, Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "grpc"), expect(dead_code, reason = "only descriptors tell most shapes"))]
pub(super) enum Shape {
    /// It is not in the descriptors, so it may be any of the others.
    Undescribed,
    Unary,
    /// Unary, with `idempotency_level = IDEMPOTENT`.
    Repeatable,
    /// It has no side effects, and passes through as a GET does.
    Read,
    StreamsReplies,
    StreamsRequests,
}

pub(crate) struct Method {
    pub(super) shape: Shape,
    pub(super) input: Option<Schema>,
}

/// The described methods, by `package.Service/Method`.
pub(crate) struct Methods(HashMap<String, Method>);

impl Methods {
    pub(crate) fn from_descriptors(sets: &[Vec<u8>]) -> Result<Self, PolicyError> {
        schema::methods(sets).map(Self).map_err(|problem| PolicyError::new("descriptors", problem))
    }

    pub(crate) fn of(&self, request: &Parts) -> &Method {
        static UNDESCRIBED: Method = Method { shape: Shape::Undescribed, input: None };
        static BUILT_IN: Method = Method { shape: Shape::Read, input: None };
        // A gateway may put a prefix before the service.
        let path = request.uri.path();
        let name = path.rmatch_indices('/').nth(1).map_or(path, |(slash, _)| &path[slash + 1..]);
        if ["grpc.health.", "grpc.reflection.", "grpc.channelz."].iter().any(|own| name.starts_with(own)) {
            return &BUILT_IN;
        }
        self.0.get(name).unwrap_or(&UNDESCRIBED)
    }
}

impl Method {
    pub(crate) fn may_guard(&self, route: &Route, request: &Parts) -> bool {
        let may_have_key = || match &route.key {
            KeyFrom::Field(path) => self.input.as_ref().is_none_or(|input| input.has_field(path)),
            other => other.may_be_in(request),
        };
        self.shape != Shape::Read && (self.requires_key(route) || may_have_key())
    }

    /// Every call is a POST, so the layer's own default asks for a key only where it knows of a unary write.
    pub(crate) fn requires_key(&self, route: &Route) -> bool {
        match self.shape {
            Shape::Unary => route.key_required,
            Shape::Undescribed | Shape::Repeatable => route.settings().key_required == Some(true),
            Shape::Read | Shape::StreamsReplies | Shape::StreamsRequests => false,
        }
    }

    /// Whether the message must be read to find the key. It fails where a key in it would go unseen.
    pub(crate) fn has_key_in_message(&self, route: &Route, request: &Parts) -> Result<bool, Problem> {
        let streams = self.shape == Shape::StreamsRequests;
        match &route.key {
            KeyFrom::Header(_) | KeyFrom::Query(_) => Ok(false),
            KeyFrom::Field(path) if self.input.as_ref().is_some_and(|input| !input.has_field(path)) => {
                Ok(false)
            }
            _ if route.protocol == Protocol::GrpcWeb => Err(grpc_web()),
            KeyFrom::Hook(_) => Ok(!streams),
            KeyFrom::Field(_) if streams => Err(Problem::misconfigured(
                "key.field names a field of this method's streamed messages, where a key can't be honoured, so \
                 nothing ran; set enabled = false for its route",
            )),
            KeyFrom::Field(_) if self.schema(request).is_none() => Err(Problem::misconfigured(
                "key.field needs a protobuf message and this method's descriptors, so nothing ran; give the \
                 descriptors, or take the key from metadata",
            )),
            KeyFrom::Field(_) => Ok(true),
        }
    }

    /// Refuses a key that can't be honoured.
    pub(crate) fn admit_key(&self, route: &Route) -> Result<(), Problem> {
        match self.shape {
            Shape::StreamsReplies | Shape::StreamsRequests => Err(streaming("this method streams")),
            _ if route.protocol == Protocol::GrpcWeb => Err(grpc_web()),
            _ if cfg!(feature = "grpc") => Ok(()),
            _ => Err(Problem::misconfigured(
                "guarding gRPC needs the feature `grpc` of onceward-http; nothing ran",
            )),
        }
    }

    pub(crate) fn may_stream(&self) -> bool {
        self.shape == Shape::Undescribed
    }

    pub(crate) fn second_message() -> Problem {
        streaming("this call sent a second message")
    }

    pub(crate) fn unended() -> Problem {
        streaming("this call did not send one message and end its request")
    }

    /// The schema of the call's message, unless that is in another codec than protobuf.
    pub(super) fn schema(&self, request: &Parts) -> Option<&Schema> {
        let is_protobuf = |codec: &[u8]| codec.is_empty() || codec.eq_ignore_ascii_case(b"+proto");
        self.input.as_ref().filter(|_| subtype(&request.headers).is_some_and(is_protobuf))
    }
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
