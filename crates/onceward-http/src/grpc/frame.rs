//! gRPC's framing: a flag for compression, a length in four big-endian bytes, and the message.

use std::io::{self, Read};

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

fn framed_length(body: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *body.first_chunk::<PREFIX>()?;
    Some((u32::from_be_bytes(length) as usize).saturating_add(PREFIX))
}

/// How far the request of a unary call has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Nothing,
    PartOfMessage,
    OneMessage,
    More,
}

impl Progress {
    pub(crate) fn of(body: &[u8]) -> Self {
        match framed_length(body) {
            _ if body.is_empty() => Self::Nothing,
            Some(length) if length == body.len() => Self::OneMessage,
            Some(length) if length < body.len() => Self::More,
            _ => Self::PartOfMessage,
        }
    }
}

pub(super) enum Packed {
    UnknownEncoding,
    TooLarge,
    Corrupt(io::Error),
}

/// The name of the encoding of compressed frames.
pub(super) fn encoding(headers: &HeaderMap) -> &[u8] {
    headers.get(GRPC_ENCODING).map_or(b"identity", |name| name.as_bytes().trim_ascii())
}

/// Decompresses a message of `limit` bytes at most.
pub(super) fn inflate(encoding: &[u8], payload: &[u8], limit: usize) -> Result<Vec<u8>, Packed> {
    let mut message = Vec::new();
    let decoder = decoder(encoding, payload).ok_or(Packed::UnknownEncoding)?;
    decoder.take(limit as u64 + 1).read_to_end(&mut message).map_err(Packed::Corrupt)?;
    if message.len() > limit { Err(Packed::TooLarge) } else { Ok(message) }
}

#[cfg_attr(not(feature = "grpc"), expect(unused_variables))]
fn decoder<'a>(encoding: &[u8], payload: &'a [u8]) -> Option<Box<dyn Read + 'a>> {
    match encoding {
        #[cfg(feature = "grpc")]
        b"gzip" => Some(Box::new(flate2::bufread::MultiGzDecoder::new(payload))),
        #[cfg(feature = "grpc")]
        b"deflate" => Some(Box::new(flate2::bufread::ZlibDecoder::new(payload))),
        _ => None,
    }
}
