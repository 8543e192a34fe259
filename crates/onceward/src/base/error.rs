//! How a call ends other than with a result.

use std::convert::Infallible;
use std::fmt;

use super::store_error::{StoreError, StoreErrorKind};
use super::verdict::Mark;

/// A call that gave no result. The three cases need three different reactions.
#[derive(Debug, derive_more::Display, derive_more::From)]
pub enum Error<E = Infallible> {
    /// This call did not run the operation, or all that it did was rolled back.
    #[from]
    NotRun(Refusal),
    /// The operation ran and reported this failure. If it asked to be kept, retries get it too.
    Failed(E),
    /// The effect may have happened, now or in an earlier attempt. Do not repeat it under a new key.
    MayHaveRun(Doubt<E>),
}

/// Its source carries its verdict, which therefore survives boxing.
// `E` need not be an error, or `Error<BoxError>` and `Error<anyhow::Error>` would be none, and `?` of no use.
impl<E: fmt::Display + fmt::Debug> std::error::Error for Error<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        static MARKS: [Mark; 2] = [Mark::PassedOn, Mark::Unknown];
        Some(&MARKS[usize::from(matches!(self, Self::MayHaveRun(_)))])
    }
}

/// Why a call did not run its operation.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The key can't be used.
    #[error("the idempotency key {0}")]
    InvalidKey(String),
    /// Something else about the call can't be used.
    #[error("{0}")]
    Invalid(String),
    /// An earlier call with this key is still running. Retry with the same key.
    #[error("a call with this key is still in progress; retry with the same key")]
    InProgress,
    /// The key was used with another fingerprint.
    #[error(
        "this key was used for a different request; send the same request, or use a new key for a new one"
    )]
    RequestMismatch,
    /// The key was used with other credentials, or other headers that may name a caller.
    #[error(
        "this key was used with other credentials, headers or cookies. That request may have run, so a new key is no \
         remedy: send it again exactly as it was, or look its outcome up"
    )]
    CallerMismatch,
    /// The store failed. Retry with the same key.
    #[error("the idempotency store failed: {0}")]
    Store(StoreError),
    /// A bound is reached, or the engine is shutting down. Retry with the same key.
    #[error("{0}")]
    Overloaded(&'static str),
    /// The transaction lost a conflict. Roll it back and run it again from its start.
    #[error("the transaction lost a conflict and must be restarted: {0}")]
    Restart(StoreError),
}

/// Why there is no result although the effect may have happened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Doubt<E = Infallible> {
    /// The operation ran just now, and failed with this error. The outcome is unknown: the error says so or declares
    /// nothing, or a step or an earlier attempt has no outcome.
    #[error("the outcome is unknown: {0}")]
    Reported(E),
    /// An attempt, or a step of it, ended without an outcome, and that is not settled yet.
    #[error("an attempt with this key ended without an outcome, and may have had its effect")]
    Unsettled,
    /// An attempt failed with an error that does not say whether it had its effect, and `on_error` holds the key.
    #[error(
        "an attempt with this key failed with an undeclared error, and may have had its effect. If that error means \
         that nothing happened, mark it with `.harmless()` or give it a verdict, or set `on_error = \"release\"`"
    )]
    Undeclared {
        /// The HTTP or gRPC status of that attempt's answer.
        status: Option<u16>,
    },
    /// An attempt was answered with this HTTP or gRPC status, which leaves its outcome unknown.
    #[error("an attempt with this key ended with the status {0}, and may have had its effect")]
    UnknownStatus(u16),
    /// The operation had started when a step or a nested call of it was refused. It comes from [`Error::flatten`].
    #[error("the operation had started when a step or a nested call was refused: {0}")]
    Interrupted(Refusal),
    /// It ran, but its result was too large or could not be encoded.
    #[error("the operation ran, but its result was not stored")]
    NotStored,
    /// The key has a record that can't be decoded.
    #[error("this key has a record that can't be read: {0}")]
    Unreadable(String),
    /// The commit was sent and not confirmed. A retry with the same key is safe, and finds out.
    #[error("the commit was not confirmed; retry with the same key: {0}")]
    CommitUnconfirmed(StoreError),
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        if error.kind() == StoreErrorKind::Restart { Self::Restart(error) } else { Self::Store(error) }
    }
}

impl<E> From<Unreadable> for Error<E> {
    fn from(Unreadable(cause): Unreadable) -> Self {
        Self::MayHaveRun(Doubt::Unreadable(cause))
    }
}

impl<E> Error<E> {
    /// Converts the operation's own error, where there is one.
    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> Error<F> {
        match self.split() {
            Ok((error, true)) => Error::Failed(convert(error)),
            Ok((error, false)) => Error::MayHaveRun(Doubt::Reported(convert(error))),
            Err(other) => other,
        }
    }

    /// The operation's own error and whether it is certain, or else this error for any other operation.
    fn split<F>(self) -> Result<(E, bool), Error<F>> {
        let doubt = match self {
            Self::NotRun(refusal) => return Err(Error::NotRun(refusal)),
            Self::Failed(error) => return Ok((error, true)),
            Self::MayHaveRun(Doubt::Reported(error)) => return Ok((error, false)),
            Self::MayHaveRun(Doubt::Unsettled) => Doubt::Unsettled,
            Self::MayHaveRun(Doubt::Undeclared { status }) => Doubt::Undeclared { status },
            Self::MayHaveRun(Doubt::UnknownStatus(status)) => Doubt::UnknownStatus(status),
            Self::MayHaveRun(Doubt::Interrupted(refusal)) => Doubt::Interrupted(refusal),
            Self::MayHaveRun(Doubt::NotStored) => Doubt::NotStored,
            Self::MayHaveRun(Doubt::Unreadable(cause)) => Doubt::Unreadable(cause),
            Self::MayHaveRun(Doubt::CommitUnconfirmed(cause)) => Doubt::CommitUnconfirmed(cause),
        };
        Err(Error::MayHaveRun(doubt))
    }
}

impl<E> Error<Error<E>> {
    /// Merges the error of an operation that passed on the error of a step or a nested call. A doubt of either
    /// one stays, and the inner one's refusal becomes [`Doubt::Interrupted`], since the outer one did run.
    pub fn flatten(self) -> Error<E> {
        match self.split() {
            Ok((Error::NotRun(refusal), _)) => Error::MayHaveRun(Doubt::Interrupted(refusal)),
            Ok((Error::Failed(error), false)) => Error::MayHaveRun(Doubt::Reported(error)),
            Ok((error, _)) | Err(error) => error,
        }
    }
}

impl Error {
    /// The same error, for an operation with any error type.
    pub fn widen<E>(self) -> Error<E> {
        self.map(|never| match never {})
    }
}

/// Why a stored record can't be used.
#[derive(Clone, Debug)]
pub(crate) struct Unreadable(pub(crate) String);

impl From<postcard::Error> for Unreadable {
    fn from(_: postcard::Error) -> Self {
        Self("it is damaged".into())
    }
}
