//! Errors that carry an exit code.

use std::process::ExitCode;

use onceward::admin::AdminError;

/// The exit codes that scripts can tell from a plain failure, which is 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    /// Clap uses the same code for its own errors.
    Usage = 2,
    NotFound = 3,
    Refused = 4,
    Ambiguous = 5,
}

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct ExitError(Exit, String);

impl Exit {
    pub(crate) fn because(self, message: impl Into<String>) -> anyhow::Error {
        ExitError(self, message.into()).into()
    }
}

/// Distinguishes a change that was refused from one that may have been made.
pub(crate) fn change_failed(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::Store(cause) => {
            anyhow::anyhow!("{cause}; the change may have been made, so look at the key again")
        }
        refusal => Exit::Refused.because(refusal.to_string()),
    }
}

pub(crate) fn code(error: &anyhow::Error) -> ExitCode {
    error.downcast_ref().map_or(ExitCode::FAILURE, |ExitError(exit, _)| ExitCode::from(*exit as u8))
}

/// An error with its causes, like `{:#}`. A store's error already names its cause, so its sources are left out.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let count = error
        .chain()
        .position(|cause| cause.is::<onceward::store::StoreError>())
        .map_or(usize::MAX, |at| at + 1);
    error.chain().take(count).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
