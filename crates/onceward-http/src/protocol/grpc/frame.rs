//! gRPC's framing: a flag for compression, a length in four big-endian bytes, and the message.

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

pub(super) const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const PREFIX: usize = 5;

pub(super) struct Frame {
    pub(super) is_compressed: bool,
    pub(super) payload: Bytes,
}

impl Frame {
    /// Takes the first frame off `body`, unless that is cut short or malformed.
    pub(super) fn take(body: &mut Bytes) -> Option<Self> {
        let (length, flag) = (framed_length(body)?, body[0]);
        (flag <= 1 && length <= body.len())
            .then(|| Self { is_compressed: flag == 1, payload: body.split_to(length).slice(PREFIX..) })
    }
}

/// Appends a frame that is not compressed. `limits` keep a message's length within 32 bits.
pub(super) fn append(message: &[u8], body: &mut Vec<u8>) {
    body.push(0);
    body.extend_from_slice(&(message.len() as u32).to_be_bytes());
    body.extend_from_slice(message);
}

/// The length of the first frame with its prefix, once that prefix is there.
pub(super) fn framed_length(body: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *body.first_chunk::<PREFIX>()?;
    Some((u32::from_be_bytes(length) as usize).saturating_add(PREFIX))
}

/// The name of the encoding of compressed frames.
pub(super) fn encoding(headers: &HeaderMap) -> &[u8] {
    headers.get(GRPC_ENCODING).map_or(b"identity", |name| name.as_bytes().trim_ascii())
}
