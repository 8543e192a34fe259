//! A problem is an answer that the layer gives in place of the handler's. The request's protocol renders it.

use std::borrow::Cow;

use http::StatusCode;
use onceward::policy::{Code, Size};
use onceward::{Doubt, Error, Refusal, Verdict};

/// An answer that the layer gives in place of the handler's. It is also among that response's extensions.
#[derive(Clone, Debug)]
pub struct Problem {
    pub(crate) code: Code,
    pub(crate) detail: Cow<'static, str>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) original_status: Option<u16>,
    pub(crate) retryable: Option<bool>,
    /// Whether the engine refused a call. That call may be a nested one, so its caller may have had an effect.
    pub(crate) is_refusal: bool,
}

impl Problem {
    /// A problem whose `detail` names the cause and the remedy.
    pub fn new(code: Code, detail: impl Into<Cow<'static, str>>) -> Self {
        let detail = detail.into();
        Self { code, detail, status: None, original_status: None, retryable: None, is_refusal: false }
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

    /// What it does to the key when it comes from inside the layer, whatever status it is given.
    pub(crate) fn verdict(&self) -> Verdict {
        match self.code {
            Code::OutcomeUnknown | Code::ResponseNotStored | Code::RecordUnreadable => Verdict::Unknown,
            _ if self.is_refusal => Verdict::PassedOn,
            _ => Verdict::Release,
        }
    }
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
