//! Converts between gRPC messages and the plain HTTP that `auth_url` and `recover_url` speak.

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};

pub(super) const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const MEDIA_TYPE: HeaderValue = HeaderValue::from_static("application/grpc");
const PERMISSION_DENIED: u16 = 7;
const UNAUTHENTICATED: u16 = 16;

/// A 401 or 403 as a trailers-only reply, whose metadata is its headers.
pub(super) fn refusal(answer: Response<Bytes>) -> Response<Bytes> {
    let mut head = answer.into_parts().0;
    let (status, message) = match std::mem::take(&mut head.status) {
        StatusCode::FORBIDDEN => (PERMISSION_DENIED, "the caller may not make this call"),
        _ => (UNAUTHENTICATED, "the credentials were refused"),
    };
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers.insert(header::CONTENT_TYPE, MEDIA_TYPE);
    head.headers.insert(GRPC_STATUS, status.into());
    head.headers.entry(GRPC_MESSAGE).or_insert(HeaderValue::from_static(message));
    Response::from_parts(head, Bytes::new())
}

/// The message in a unary call's body, and whether it is compressed.
pub(super) fn message(body: &[u8]) -> (&[u8], bool) {
    body.split_first_chunk::<5>().map_or((&[], false), |(prefix, message)| (message, prefix[0] != 0))
}

/// Frames the response's body as a gRPC message. A reply with an error in `grpc-status` has no message.
pub(super) fn reply(mut response: Response<Bytes>) -> anyhow::Result<Response<Bytes>> {
    let (message, headers) = (std::mem::take(response.body_mut()), response.headers_mut());
    headers.insert(header::CONTENT_TYPE, MEDIA_TYPE);
    let status = headers.get(GRPC_STATUS).map_or(Some(0), |text| text.to_str().ok()?.parse::<u8>().ok());
    if status.context("grpc-status must be a number")? == 0 {
        let length = u32::try_from(message.len())?.to_be_bytes();
        *response.body_mut() = [&[0], &length[..], &message].concat().into();
    }
    Ok(response)
}
