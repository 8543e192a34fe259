//! Replaying a compressed reply to a retry that does not accept its encoding.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header};
use onceward::policy::Code;

use super::frame::{self, Frame, GRPC_ENCODING};
use crate::protocol::interface::{Endpoint, Replay};
use crate::wire::{Charge, Problem, decompress, list, remove_in_order};

const GRPC_ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");

/// Decompresses the reply, within `limits.response`, if the retry could not read it as it is.
pub(super) fn adapt(endpoint: Endpoint, retry: &HeaderMap, reply: &mut Replay) -> Result<(), Problem> {
    let limit = endpoint.route.settings().response_limit;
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
    reply.body_mut().data = Charge::cover(endpoint.budget, plain.into())?;
    remove_in_order(reply.headers_mut(), &GRPC_ENCODING);
    remove_in_order(reply.headers_mut(), &header::CONTENT_LENGTH);
    Ok(())
}

fn inflate_all(mut body: Bytes, encoding: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    while !body.is_empty() {
        let Frame { is_compressed, mut payload } = Frame::take(&mut body)?;
        if is_compressed {
            payload = decompress(encoding, &payload, limit.saturating_sub(plain.len())).ok()?.into();
        }
        frame::append(&payload, &mut plain);
    }
    Some(plain)
}
