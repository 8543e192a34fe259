//! Replaying a compressed reply to a retry that does not accept its encoding.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Response, header};

use super::frame::{self, Frame, GRPC_ENCODING};
use crate::budget::{Budget, Charge};
use crate::headers::{list, remove_in_order};
use crate::response::Whole;
use crate::{Code, Problem, compression};

const GRPC_ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// Decompresses the reply, to `limit` bytes at most, if the retry could not read it as it is.
pub(crate) fn make_readable(
    reply: &mut Response<Whole>,
    retry: &HeaderMap,
    limit: usize,
    budget: &Arc<Budget>,
) -> Result<(), Problem> {
    let encoding = frame::encoding(reply.headers()).to_ascii_lowercase();
    let is_accepted = list(retry, &GRPC_ACCEPT_ENCODING).any(|name| name.eq_ignore_ascii_case(&encoding));
    if encoding == b"identity" || is_accepted {
        return Ok(());
    }
    let plain = inflate_all(reply.body().data.clone(), &encoding, limit).ok_or_else(|| {
        let detail = format!(
            "the call ran, and its reply is compressed with {}, which can't be undone here; retry with the same key \
             and that in grpc-accept-encoding",
            encoding.escape_ascii()
        );
        Problem::new(Code::RecordUnreadable, detail)
    })?;
    reply.body_mut().data = Charge::cover(budget, plain.into())?;
    remove_in_order(reply.headers_mut(), &GRPC_ENCODING);
    remove_in_order(reply.headers_mut(), &header::CONTENT_LENGTH);
    Ok(())
}

fn inflate_all(mut body: Bytes, encoding: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    while !body.is_empty() {
        let Frame { is_compressed, mut payload } = Frame::take(&mut body)?;
        if is_compressed {
            payload = compression::decode(encoding, &payload, limit.saturating_sub(plain.len())).ok()?.into();
        }
        frame::append(&payload, &mut plain);
    }
    Some(plain)
}
