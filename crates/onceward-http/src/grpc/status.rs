//! gRPC statuses: what a handler's does to its key, and the layer's own.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use onceward::Verdict;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Protocol;
use crate::Code;
use crate::headers::{IDEMPOTENCY_CODE, IDEMPOTENCY_ORIGINAL_STATUS, IDEMPOTENCY_RETRYABLE};

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

const OK: u16 = 0;
const CANCELLED: u16 = 1;
const UNKNOWN: u16 = 2;
const INVALID_ARGUMENT: u16 = 3;
const DEADLINE_EXCEEDED: u16 = 4;
const NOT_FOUND: u16 = 5;
const ALREADY_EXISTS: u16 = 6;
const PERMISSION_DENIED: u16 = 7;
const RESOURCE_EXHAUSTED: u16 = 8;
const FAILED_PRECONDITION: u16 = 9;
const ABORTED: u16 = 10;
const OUT_OF_RANGE: u16 = 11;
const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;
const UNAUTHENTICATED: u16 = 16;

/// The status among these fields, if there is one and it is a number.
pub(crate) fn code(fields: &HeaderMap) -> Option<u16> {
    fields.get(GRPC_STATUS)?.to_str().ok()?.trim().parse().ok()
}

/// What the status among these fields does to the key, if there is one.
pub(crate) fn verdict(fields: &HeaderMap) -> Option<Verdict> {
    fields.contains_key(GRPC_STATUS).then(|| match code(fields) {
        Some(OK) => Verdict::Keep,
        Some(CANCELLED | DEADLINE_EXCEEDED) | None => Verdict::Unknown,
        Some(
            INVALID_ARGUMENT | NOT_FOUND | ALREADY_EXISTS | FAILED_PRECONDITION | ABORTED | OUT_OF_RANGE
            | PERMISSION_DENIED | UNAUTHENTICATED | UNIMPLEMENTED,
        ) => Verdict::Release,
        // Libraries raise the others after the handler has run, as for an exception or a reply that is too large.
        Some(_) => Verdict::Undeclared,
    })
}

/// Whether these fields have a status other than OK.
pub(crate) fn is_error(fields: &HeaderMap) -> bool {
    verdict(fields).is_some_and(|verdict| verdict != Verdict::Keep)
}

/// One of the layer's own answers, as a trailers-only reply.
pub(crate) fn refusal(
    protocol: Protocol,
    code: Code,
    detail: &str,
    retryable: bool,
    original_status: Option<u16>,
) -> Response<Bytes> {
    let status = match code {
        Code::KeyMissing
        | Code::KeyInvalid
        | Code::BodyEmpty
        | Code::BodyInvalid
        | Code::HostInvalid
        | Code::RequestMismatch
        | Code::CallerMismatch => INVALID_ARGUMENT,
        Code::InProgress
        | Code::RequestTimeout
        | Code::UpstreamUnreachable
        | Code::StoreUnavailable
        | Code::AuthUnavailable
        | Code::Overloaded => UNAVAILABLE,
        Code::ScopeMissing | Code::TokenInvalid => UNAUTHENTICATED,
        Code::RequestTooLarge => RESOURCE_EXHAUSTED,
        Code::ResponseNotStored => FAILED_PRECONDITION,
        Code::OutcomeUnknown => UNKNOWN,
        Code::RolledBack => ABORTED,
        _ => INTERNAL,
    };
    let media = if protocol == Protocol::GrpcWeb { "application/grpc-web+proto" } else { "application/grpc" };
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media));
    headers.insert(GRPC_STATUS, status.into());
    if let Ok(message) = utf8_percent_encode(detail, ESCAPED).to_string().try_into() {
        headers.insert(GRPC_MESSAGE, message);
    }
    headers.insert(IDEMPOTENCY_CODE, HeaderValue::from_static(code.name()));
    headers.insert(IDEMPOTENCY_RETRYABLE, HeaderValue::from_static(if retryable { "true" } else { "false" }));
    headers.extend(original_status.map(|status| (IDEMPOTENCY_ORIGINAL_STATUS, status.into())));
    response
}

/// The trailers of a reply that was written as headers and a body. Its status is OK unless the headers have one.
pub(crate) fn split_off_trailers(headers: &mut HeaderMap) -> HeaderMap {
    let status = headers.remove(GRPC_STATUS).unwrap_or_else(|| OK.into());
    let message = headers.remove(GRPC_MESSAGE).map(|message| (GRPC_MESSAGE, message));
    [(GRPC_STATUS, status)].into_iter().chain(message).collect()
}
