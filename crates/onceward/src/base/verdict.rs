//! Verdicts, and how one travels inside a boxed error.
//!
//! A boxed error can't be downcast to a generic type, and a conversion between `anyhow` and `Box` hides its own type.
//! Its chain of sources survives both, so the verdict is a link in that chain.

use std::error::Error;

use super::aliases::BoxError;
use super::nesting::{self, FrameId};

/// No honest chain is this long, and a circular one would never end.
const MAX_CHAIN_LENGTH: usize = 256;

/// What a failure does to its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is final, and every retry gets it: a declined card. In a transaction, the operation's writes roll back.
    Keep,
    /// The same, but in a transaction the operation's writes commit with it: a declined card that is booked as such.
    Commit,
    /// Nothing happened, and a retry runs: a refused connection.
    Release,
    /// The effect may have happened: a timeout at the bank.
    Unknown,
    /// The error does not say what happened, so `on_error` decides. That is the verdict of a catch-all error.
    Undeclared,
    /// A step or a nested call failed, and its error was passed on. After a step, and in a resumable operation, the
    /// key is released. Otherwise this is undeclared, since the operation may have had an effect before that call.
    PassedOn,
}

impl Verdict {
    /// Whether retries get the failure.
    pub fn is_kept(self) -> bool {
        matches!(self, Self::Keep | Self::Commit)
    }

    /// The verdict of a catch-all error. An unknown outcome anywhere in its chain wins, and then the outermost mark.
    pub(crate) fn in_chain(error: &(dyn Error + 'static)) -> Self {
        let chain = std::iter::successors(Some(error), |error| (*error).source()).take(MAX_CHAIN_LENGTH);
        let verdicts = chain.filter_map(|link| link.downcast_ref::<Mark>()).map(Mark::verdict);
        verdicts
            .reduce(|outer, inner| if inner == Self::Unknown { inner } else { outer })
            .unwrap_or(Self::Undeclared)
    }
}

/// The link that carries a verdict.
#[derive(Debug, derive_more::Display)]
pub(crate) enum Mark {
    #[display("it may have had its effect")]
    Unknown,
    #[display("a keyed call or step failed")]
    PassedOn,
    #[display("it had no effect")]
    Harmless { error: BoxError, made_in: Option<FrameId> },
}

impl Mark {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Unknown => Verdict::Unknown,
            // A mark speaks only for the operation or step that made it.
            Self::Harmless { made_in, .. } if made_in.is_none() || *made_in == nesting::current() => {
                Verdict::Release
            }
            Self::Harmless { .. } | Self::PassedOn => Verdict::PassedOn,
        }
    }
}

impl Error for Mark {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Harmless { error, .. } => error.source(),
            Self::Unknown | Self::PassedOn => None,
        }
    }
}

/// An error that was marked by [`ResultExt::harmless`]. It reads as that error does.
#[derive(Debug, derive_more::Display)]
#[display("{}", self.get_ref())]
pub struct Harmless(Mark);

impl Harmless {
    /// The error that was marked.
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        match &self.0 {
            Mark::Harmless { error, .. } => &**error,
            other => other,
        }
    }
}

impl Error for Harmless {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl From<Harmless> for std::io::Error {
    fn from(harmless: Harmless) -> Self {
        let kind = harmless.get_ref().downcast_ref().map_or(std::io::ErrorKind::Other, Self::kind);
        Self::new(kind, harmless)
    }
}

/// Marks one `?` as harmless.
pub trait ResultExt<T> {
    /// Declares that if this failed, the operation or step has had no effect so far. Its key is then released, and
    /// a retry runs. The mark survives `?` into a [`BoxError`], an `io::Error` or an `anyhow::Error`, and `context`.
    ///
    /// ```
    /// use onceward::{BoxError, ResultExt};
    ///
    /// fn charge(amount: &str, bank: impl Fn(u32) -> std::io::Result<String>) -> Result<String, BoxError> {
    ///     let cents = amount.parse().harmless()?;
    ///     Ok(bank(cents)?)
    /// }
    /// ```
    fn harmless(self) -> Result<T, Harmless>;
}

impl<T, E: Into<BoxError>> ResultExt<T> for Result<T, E> {
    fn harmless(self) -> Result<T, Harmless> {
        self.map_err(|error| Harmless(Mark::Harmless { error: error.into(), made_in: nesting::current() }))
    }
}
