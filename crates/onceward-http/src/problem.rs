//! The engine's own answers, in both dialects.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use onceward::policy::{Dialect, OnUnknown, Size};
use onceward::{Doubt, Error, Refusal, Verdict};
use serde::Serialize;

use crate::Code;
use crate::grpc::{self, Protocol};
use crate::guard::Route;

/// An answer that the layer gives in place of the handler's. It is also among that response's extensions.
#[derive(Clone, Debug)]
pub struct Problem {
    code: Code,
    detail: Cow<'static, str>,
    status: Option<StatusCode>,
    original_status: Option<u16>,
    retryable: Option<bool>,
    /// Whether it was made from the refusal of a call, which may be a nested one.
    is_refusal: bool,
}

impl Problem {
    /// A problem whose `detail` names the cause and the remedy.
    pub fn new(code: Code, detail: impl Into<Cow<'static, str>>) -> Self {
        Self {
            code,
            detail: detail.into(),
            status: None,
            original_status: None,
            retryable: None,
            is_refusal: false,
        }
    }

    /// Replaces the code's usual status. The `statuses` setting still wins.
    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Says whether the same request may be sent again, where the code alone does not tell.
    pub fn with_retryable(self, retryable: bool) -> Self {
        Self { retryable: Some(retryable), ..self }
    }

    /// Its code.
    pub fn code(&self) -> Code {
        self.code
    }

    pub(crate) fn not_stored(original_status: Option<u16>) -> Self {
        let detail = "the request ran, but its response was not stored, being too large or withheld by policy; \
                      look its outcome up, and do not repeat it under a new key";
        Self { original_status, ..Self::new(Code::ResponseNotStored, detail) }
    }

    fn unknown(cause: &str, original_status: Option<u16>, advice: &str) -> Self {
        let detail = format!(
            "a request with this key {cause}, and may have had its effect. Do not repeat it under a new key: look its \
             outcome up, or retry with this key once it has been settled{advice}"
        );
        Self { original_status, ..Self::new(Code::OutcomeUnknown, detail) }
    }

    /// Whether it says that nothing ran, although it is only a nested call that was refused.
    pub(crate) fn is_refusal(&self) -> bool {
        self.is_refusal
    }

    pub(crate) fn too_large(limit: usize) -> Self {
        let detail = format!("a keyed request's body may have {} at most; nothing ran", Size(limit));
        Self::new(Code::RequestTooLarge, detail)
    }

    pub(crate) fn over_budget() -> Self {
        Self::new(
            Code::Overloaded,
            "too many bodies are being buffered; nothing ran, so retry with the same key",
        )
    }

    pub(crate) fn misconfigured(detail: &'static str) -> Self {
        tracing::error!("{detail}");
        Self::new(Code::Misconfigured, detail)
    }

    /// For where there is no route to give it a dialect.
    #[cfg(feature = "axum")]
    pub(crate) fn plainly(self) -> (StatusCode, Cow<'static, str>) {
        (StatusCode::INTERNAL_SERVER_ERROR, self.detail)
    }

    pub(crate) fn is_retryable(&self, route: &Route) -> bool {
        self.retryable.unwrap_or(match self.code {
            Code::InProgress
            | Code::UpstreamUnreachable
            | Code::StoreUnavailable
            | Code::AuthUnavailable
            | Code::Overloaded
            | Code::RequestTimeout => true,
            Code::OutcomeUnknown => route.settings().on_unknown == OnUnknown::Rerun || route.settles_itself,
            _ => false,
        })
    }

    /// What it does to the key when it comes from inside the layer, whatever status it is given.
    pub(crate) fn verdict(&self) -> Verdict {
        match self.code {
            Code::OutcomeUnknown | Code::ResponseNotStored | Code::RecordUnreadable => Verdict::Unknown,
            _ if self.is_refusal => Verdict::PassedOn,
            _ => Verdict::Release,
        }
    }

    pub(crate) fn render(self, route: &Route) -> Response<Bytes> {
        let mut response = match route.protocol {
            Protocol::Http => self.in_dialect(route),
            protocol => {
                // The note of a reply that was not stored is its HTTP status, which is always 200.
                let original_status = self.original_status.filter(|_| self.code == Code::OutcomeUnknown);
                grpc::status::refusal(
                    protocol,
                    self.code,
                    &self.detail,
                    self.is_retryable(route),
                    original_status,
                )
            }
        };
        response.extensions_mut().insert(self);
        response
    }

    fn in_dialect(&self, route: &Route) -> Response<Bytes> {
        let (settings, retryable) = (route.settings(), self.is_retryable(route));
        let is_mismatch = matches!(self.code, Code::RequestMismatch | Code::CallerMismatch);
        let is_stripe = settings.dialect == Dialect::Stripe;
        let status = (settings.statuses.get(&self.code).copied())
            .or(self.status.map(|status| status.as_u16()))
            .unwrap_or(if is_stripe && is_mismatch { 400 } else { self.code.default_status() });
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let (code, detail, original_status) = (self.code.name(), &*self.detail, self.original_status);

        let body = if is_stripe {
            let kind = match status.is_server_error() {
                _ if is_mismatch => "idempotency_error",
                true => "api_error",
                false => "invalid_request_error",
            };
            let code = if self.code == Code::InProgress { "idempotency_key_in_use" } else { code };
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
            set(
                header::HeaderName::from_static("stripe-should-retry"),
                if retryable { "true" } else { "false" },
            );
        }
        if self.code == Code::TokenInvalid {
            set(header::WWW_AUTHENTICATE, "Bearer error=\"invalid_token\"");
        }
        if matches!(
            self.code,
            Code::InProgress | Code::StoreUnavailable | Code::AuthUnavailable | Code::Overloaded
        ) {
            set(header::RETRY_AFTER, "1");
        }
        response
    }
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

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let (code, detail) = match &refusal {
            Refusal::InvalidKey(_) => (Code::KeyInvalid, refusal.to_string()),
            Refusal::InProgress => (Code::InProgress, refusal.to_string()),
            Refusal::RequestMismatch => (Code::RequestMismatch, refusal.to_string()),
            Refusal::CallerMismatch => (Code::CallerMismatch, refusal.to_string()),
            Refusal::Overloaded(cause) => {
                (Code::Overloaded, format!("{cause}; nothing ran, so retry with the same key"))
            }
            // The store's own words may name hosts and tables, so they go to the log alone.
            Refusal::Store(error) | Refusal::Restart(error) => {
                tracing::warn!(%error, "a request was refused because the store failed");
                let detail =
                    "the idempotency store failed, and the request had no effect; retry with the same key";
                (Code::StoreUnavailable, detail.into())
            }
            _ => (Code::Misconfigured, refusal.to_string()),
        };
        Self { is_refusal: true, ..Self::new(code, detail) }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::NotRun(refusal) => refusal.into(),
            Error::MayHaveRun(Doubt::NotStored) => Self::not_stored(None),
            Error::MayHaveRun(doubt @ Doubt::Unreadable(_)) => {
                tracing::error!(%doubt, "a record can't be read");
                Self::new(
                    Code::RecordUnreadable,
                    format!("{doubt}. The request may have run; ask the API's operator"),
                )
            }
            Error::MayHaveRun(Doubt::CommitUnconfirmed(error)) => {
                tracing::warn!(%error, "a commit was not confirmed");
                let detail = "the commit was not confirmed, so the request may have had its effect; \
                              a retry with the same key finds out";
                Self::new(Code::OutcomeUnknown, detail).with_retryable(true)
            }
            Error::MayHaveRun(Doubt::Undeclared { status }) => Self::unknown(
                "failed with an undeclared error",
                status,
                ". If that error means that nothing happened, the API can say so with `Idempotency-Outcome: release`, \
                 or set `on_error = \"release\"`",
            ),
            Error::MayHaveRun(Doubt::UnknownStatus(status)) => {
                Self::unknown("ended without an outcome", Some(status), "")
            }
            Error::MayHaveRun(_) => Self::unknown("ended without an outcome", None, ""),
        }
    }
}
