//! Headers, bodies and problems. Nothing here knows of routes or protocols.

mod body;
mod budget;
mod compression;
mod form;
mod found_key;
pub(crate) mod headers;
mod job;
mod media;
mod problem;

pub use self::body::RequestBody;
pub(crate) use self::body::{ByteBody, FullBody, Message, Payload, PollFrame};
pub(crate) use self::budget::{Budget, Buffer, Charge, ResponseBudget, SMALL_BODY};
pub(crate) use self::compression::{DecodeError, codings, decode_all, decompress};
pub(crate) use self::form::{Fields, for_each_part};
pub(crate) use self::found_key::FoundKey;
pub(crate) use self::headers::{
    IDEMPOTENCY_OUTCOME, IDEMPOTENT_REPLAYED, check_host, content_length, is_hop_by_hop, list, original_uri,
    remove_in_order,
};
pub(crate) use self::job::Job;
pub(crate) use self::media::{BYTE_ORDER_MARK, Media, essence};
pub use self::problem::Problem;
