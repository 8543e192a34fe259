//! Decompresses a body, up to a limit on its size.

use std::io::{self, Read};

use bytes::Bytes;
use http::{HeaderMap, header};

use super::headers::list;

/// Each is undone up to the limit, so their number multiplies the work.
const MAX_CODINGS: usize = 2;

/// RFC 9659 allows a window of 8 MiB in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

pub(crate) enum DecodeError {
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
pub(crate) fn decode_all(codings: &[Vec<u8>], body: &Bytes, limit: usize) -> Result<Bytes, DecodeError> {
    if codings.len() > MAX_CODINGS {
        return Err(DecodeError::UnknownCoding);
    }
    codings
        .iter()
        .rev()
        .try_fold(body.clone(), |body, coding| decompress(coding, &body, limit).map(Bytes::from))
}

/// `coding` is in lower case.
pub(crate) fn decompress(coding: &[u8], compressed: &[u8], limit: usize) -> Result<Vec<u8>, DecodeError> {
    let decoder: Box<dyn Read> = match coding {
        b"gzip" | b"x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
        b"deflate" => Box::new(flate2::bufread::ZlibDecoder::new(compressed)),
        // A decoder fills its window before it gives anything. This extension of Brotli allows one of a gibibyte.
        b"br" if compressed.first().is_some_and(|byte| byte & 0x7f == 0x11) => {
            return Err(DecodeError::UnknownCoding);
        }
        b"br" => Box::new(brotli_decompressor::Decompressor::new(compressed, 4096)),
        b"zstd" => {
            let mut decoder = zstd::Decoder::with_buffer(compressed).map_err(DecodeError::Corrupt)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(DecodeError::Corrupt)?;
            Box::new(decoder)
        }
        _ => return Err(DecodeError::UnknownCoding),
    };
    let mut content = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut content).map_err(DecodeError::Corrupt)?;
    if content.len() > limit { Err(DecodeError::TooLarge) } else { Ok(content) }
}
