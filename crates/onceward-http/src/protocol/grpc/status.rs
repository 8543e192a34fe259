//! Maps a handler's gRPC status to a verdict, and a problem to a gRPC status.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use onceward::Verdict;
use onceward::policy::Code;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::protocol::interface::Status;
use crate::wire::Problem;

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const IDEMPOTENCY_CODE: HeaderName = HeaderName::from_static("idempotency-code");
const IDEMPOTENCY_RETRYABLE: HeaderName = HeaderName::from_static("idempotency-retryable");
const IDEMPOTENCY_ORIGINAL_STATUS: HeaderName = HeaderName::from_static("idempotency-original-status");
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

/// The status among these headers or trailers. It has no verdict if there is none.
pub(crate) fn of(fields: &HeaderMap) -> Status {
    let Some(value) = fields.get(GRPC_STATUS) else { return Status::default() };
    let code = value.to_str().ok().and_then(|text| text.trim().parse().ok());
    let verdict = Some(match code {
        Some(OK) => Verdict::Keep,
        Some(CANCELLED | DEADLINE_EXCEEDED) | None => Verdict::Unknown,
        Some(
            INVALID_ARGUMENT | NOT_FOUND | ALREADY_EXISTS | FAILED_PRECONDITION | ABORTED | OUT_OF_RANGE
            | PERMISSION_DENIED | UNAUTHENTICATED | UNIMPLEMENTED,
        ) => Verdict::Release,
        // Libraries raise the others after the handler has run, as for an exception or a reply that is too large.
        Some(_) => Verdict::Undeclared,
    });
    Status { verdict, code, is_failure: code != Some(OK), is_replayable: true, is_head_only: false }
}

/// Renders a problem as a trailers-only reply.
pub(super) fn render(problem: &Problem, media: &'static str, retryable: bool) -> Response<Bytes> {
    let (code, detail) = (problem.code, &problem.detail);
    // The note of a reply that was not stored is its HTTP status, which is always 200.
    let original_status = problem.original_status.filter(|_| code == Code::OutcomeUnknown);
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
