//! What is particular to gRPC: its frames, its statuses and the shapes of its methods. The flow is HTTP's.
//!
//! A call is recognised without the feature `grpc` too, so that it is refused there and not judged by its HTTP status,
//! which is 200 for errors as well.

mod frame;
mod message;
mod method;
mod replay;
#[cfg_attr(not(feature = "grpc"), path = "no_schema.rs")]
mod schema;
pub(crate) mod status;

use http::HeaderMap;

pub(crate) use self::frame::Progress;
pub(crate) use self::message::Message;
pub(crate) use self::method::{Method, Methods};
pub(crate) use self::replay::make_readable;
use crate::request::essence;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    Grpc,
    /// Its status is inside the body, so it is never guarded.
    GrpcWeb,
}

impl Protocol {
    pub(crate) const ALL: [Self; 3] = [Self::Http, Self::Grpc, Self::GrpcWeb];

    pub(crate) fn of(headers: &HeaderMap) -> Self {
        match subtype(headers) {
            Some([] | [b'+', ..]) => Self::Grpc,
            Some(rest) if rest.first_chunk::<4>().is_some_and(|web| web.eq_ignore_ascii_case(b"-web")) => {
                Self::GrpcWeb
            }
            _ => Self::Http,
        }
    }
}

/// What follows `application/grpc` in the media type.
fn subtype(headers: &HeaderMap) -> Option<&[u8]> {
    let value = headers.get(http::header::CONTENT_TYPE)?.as_bytes().trim_ascii_start();
    value.first_chunk::<16>()?.eq_ignore_ascii_case(b"application/grpc").then(|| &essence(headers)[16..])
}
