//! Undoing a compression, within a bound.

use std::io::{self, Read};

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::headers::list;

/// Each is undone up to the limit, so their number multiplies the work.
const MAX_CODINGS: usize = 2;

/// RFC 9659 allows a window of 8 MiB in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

pub(crate) enum Undecoded {
    UnknownCoding,
    TooLarge,
    Corrupt(io::Error),
}

/// The codings in `Content-Encoding`, in the order in which they were applied.
pub(crate) fn codings(headers: &HeaderMap) -> Vec<Vec<u8>> {
    let named =
        list(headers, &header::CONTENT_ENCODING).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    named.map(<[u8]>::to_ascii_lowercase).collect()
}

/// The content under these codings, if it has `limit` bytes at most.
pub(crate) fn decode_all(codings: &[Vec<u8>], body: &Bytes, limit: usize) -> Result<Bytes, Undecoded> {
    if codings.len() > MAX_CODINGS {
        return Err(Undecoded::UnknownCoding);
    }
    codings.iter().rev().try_fold(body.clone(), |body, coding| decode(coding, &body, limit).map(Bytes::from))
}

/// `coding` is in lower case.
pub(crate) fn decode(coding: &[u8], packed: &[u8], limit: usize) -> Result<Vec<u8>, Undecoded> {
    let decoder: Box<dyn Read> = match coding {
        b"gzip" | b"x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        b"deflate" => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        // A decoder fills its window before it gives anything. This extension of Brotli allows one of a gibibyte.
        b"br" if packed.first().is_some_and(|byte| byte & 0x7f == 0x11) => {
            return Err(Undecoded::UnknownCoding);
        }
        b"br" => Box::new(brotli_decompressor::Decompressor::new(packed, 4096)),
        b"zstd" => {
            let mut decoder = zstd::Decoder::with_buffer(packed).map_err(Undecoded::Corrupt)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(Undecoded::Corrupt)?;
            Box::new(decoder)
        }
        _ => return Err(Undecoded::UnknownCoding),
    };
    let mut content = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut content).map_err(Undecoded::Corrupt)?;
    if content.len() > limit { Err(Undecoded::TooLarge) } else { Ok(content) }
}
