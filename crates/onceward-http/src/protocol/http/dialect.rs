//! Renders a problem as an HTTP response, in the IETF's dialect or in Stripe's.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use onceward::policy::{Code, Dialect};
use serde::Serialize;

use crate::route::Route;
use crate::wire::Problem;

const SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");

pub(super) fn render(problem: &Problem, route: &Route) -> Response<Bytes> {
    let (settings, retryable) = (route.settings(), route.is_retryable(problem));
    let is_mismatch = matches!(problem.code, Code::RequestMismatch | Code::CallerMismatch);
    let is_stripe = settings.dialect == Dialect::Stripe;
    let status = (settings.statuses.get(&problem.code).copied())
        .or(problem.status.map(|status| status.as_u16()))
        .unwrap_or(if is_stripe && is_mismatch { 400 } else { problem.code.default_status() });
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let (code, detail, original_status) = (problem.code.name(), &*problem.detail, problem.original_status);

    let body = if is_stripe {
        let kind = match status.is_server_error() {
            _ if is_mismatch => "idempotency_error",
            true => "api_error",
            false => "invalid_request_error",
        };
        let code = if problem.code == Code::InProgress { "idempotency_key_in_use" } else { code };
        Body::Stripe { error: StripeError { kind, code, message: detail, original_status } }
    } else {
        let (kind, title) = ("about:blank", status.canonical_reason().unwrap_or("Error"));
        Body::Ietf { kind, title, status: status.as_u16(), detail, code, retryable, original_status }
    };
    let mut response = Response::new(serde_json::to_vec(&body).unwrap_or_default().into());
    *response.status_mut() = status;
    let mut set = |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
    set(header::CONTENT_TYPE, if is_stripe { "application/json" } else { "application/problem+json" });
    set(header::CACHE_CONTROL, "no-store");
    if is_stripe {
        set(SHOULD_RETRY, if retryable { "true" } else { "false" });
    }
    if problem.code == Code::TokenInvalid {
        set(header::WWW_AUTHENTICATE, "Bearer error=\"invalid_token\"");
    }
    if let Code::InProgress | Code::StoreUnavailable | Code::AuthUnavailable | Code::Overloaded = problem.code
    {
        set(header::RETRY_AFTER, "1");
    }
    response
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Ietf {
        #[serde(rename = "type")]
        kind: &'a str,
        title: &'a str,
        status: u16,
        detail: &'a str,
        code: &'a str,
        retryable: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        original_status: Option<u16>,
    },
    Stripe {
        error: StripeError<'a>,
    },
}

#[derive(Serialize)]
struct StripeError<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    code: &'a str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    original_status: Option<u16>,
}
