//! How work can end, and what each ending does to its key under `on_error`.

use crate::base::{Nested, Outcome, Verdict};
use crate::format::{Cause, Stored};
use crate::policy::OnError;

/// How the work ended. For a result, use [`Stored::Omitted`] unless [`Operation::stores`](crate::Operation::stores)
/// agrees.
#[derive(Clone, Debug)]
pub enum Ending {
    /// Retries get this, and a transaction commits.
    Keep(Stored),
    /// Retries get this failure, and a transaction's writes roll back.
    KeepFailure(Stored),
    /// See [`Verdict::Release`].
    Release,
    /// See [`Verdict::PassedOn`].
    PassedOn,
    /// See [`Verdict::Undeclared`]. Retries are told the HTTP or gRPC status, if there is one.
    Undeclared(Option<u16>),
    /// See [`Verdict::Unknown`]. Retries are told the HTTP or gRPC status, if there is one.
    Unknown(Option<u16>),
}

/// What an ending came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    /// The key is done or released, as the ending said.
    Settled,
    /// The key is unknown: by the ending itself, by `on_error`, or because of a step or an earlier attempt.
    Unknown,
}

/// An ending with nothing left to decide.
pub(crate) enum Resolved {
    Keep(Stored),
    Release,
    Unknown(Cause),
}

impl Ending {
    /// The ending of a failure. `encode` is called if it is kept.
    pub fn of_failure(verdict: Verdict, status: Option<u16>, encode: impl FnOnce() -> Stored) -> Self {
        match verdict {
            Verdict::Keep => Self::KeepFailure(encode()),
            Verdict::Commit => Self::Keep(encode()),
            Verdict::Release => Self::Release,
            Verdict::PassedOn => Self::PassedOn,
            Verdict::Undeclared => Self::Undeclared(status),
            Verdict::Unknown => Self::Unknown(status),
        }
    }

    /// Takes in how the work's nested calls ended, which its error may no longer show.
    pub(crate) fn after(self, nested: Nested, resumable: bool) -> Self {
        match (self, nested) {
            (Self::Undeclared(status), Nested::Unknown) => Self::Unknown(status),
            (Self::PassedOn, Nested::Unknown) => Self::Unknown(None),
            (Self::PassedOn, Nested::Failed) if !resumable => Self::Undeclared(None),
            (ending, _) => ending,
        }
    }

    /// With `trusts_passed_on`, an error that was passed on speaks for the whole work.
    pub(crate) fn resolve(self, on_error: OnError, trusts_passed_on: bool) -> Resolved {
        let undeclared = |status| match on_error {
            OnError::Hold => Resolved::Unknown(Cause { undeclared: true, status }),
            OnError::Release => Resolved::Release,
        };
        match self {
            Self::Keep(stored) | Self::KeepFailure(stored) => Resolved::Keep(stored),
            Self::Release => Resolved::Release,
            Self::PassedOn if trusts_passed_on => Resolved::Release,
            Self::PassedOn => undeclared(None),
            Self::Undeclared(status) => undeclared(status),
            Self::Unknown(status) => Resolved::Unknown(Cause { undeclared: false, status }),
        }
    }

    /// What it comes to where there is no record to hold.
    pub(crate) fn unguarded(&self) -> Ended {
        if matches!(self, Self::Unknown(_)) { Ended::Unknown } else { Ended::Settled }
    }

    /// How the call ended, unless its key is unknown.
    pub(crate) fn outcome(&self) -> Outcome {
        match self {
            Self::Keep(Stored::Value(_) | Stored::Omitted(_)) => Outcome::Success,
            _ => Outcome::Failure,
        }
    }
}
