//! What an operation's error does to its key.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::Codec;
use crate::base::{BoxError, Error, Harmless, Verdict};

/// An operation's error. `impl Failure for MyError {}` says that each of them releases the key.
///
/// A catch-all ([`BoxError`], `anyhow::Error`, `io::Error`, a string or `()`) declares nothing, so `on_error` decides,
/// unless the error was marked as [harmless](crate::ResultExt::harmless).
///
/// To keep errors, implement [`SerdeFailure`] in its place, or `encode` and `decode` too.
///
/// ```
/// use onceward::{Failure, Verdict};
///
/// enum BankError { Unreachable, TimedOut }
///
/// impl Failure for BankError {
///     fn verdict(&self) -> Verdict {
///         match self {
///             Self::Unreachable => Verdict::Release,
///             Self::TimedOut => Verdict::Unknown,
///         }
///     }
/// }
/// ```
pub trait Failure: Sized {
    /// What this error does to the key.
    fn verdict(&self) -> Verdict {
        Verdict::Release
    }

    /// Encodes an error that is kept. Where this fails, the record says that the operation ran and no more.
    fn encode(&self, _codec: &impl Codec) -> Result<Vec<u8>, BoxError> {
        Err("the error is kept but has no encoding; implement SerdeFailure for it".into())
    }

    /// Decodes what [`encode`](Self::encode) gave.
    fn decode(_bytes: &[u8], _codec: &impl Codec) -> Result<Self, BoxError> {
        Err("an error was kept, but this error type has no decoding".into())
    }
}

/// A serializable error, which can therefore be kept.
pub trait SerdeFailure: Serialize + DeserializeOwned {
    /// What this error does to the key.
    fn verdict(&self) -> Verdict;
}

impl<E: SerdeFailure> Failure for E {
    fn verdict(&self) -> Verdict {
        SerdeFailure::verdict(self)
    }

    fn encode(&self, codec: &impl Codec) -> Result<Vec<u8>, BoxError> {
        codec.encode(self)
    }

    fn decode(bytes: &[u8], codec: &impl Codec) -> Result<Self, BoxError> {
        codec.decode(bytes)
    }
}

/// The error of a step or a nested call carries its verdict to the operation around it.
impl<E: Failure> Failure for Error<E> {
    fn verdict(&self) -> Verdict {
        match self {
            Self::NotRun(_) => Verdict::PassedOn,
            Self::Failed(error) => match error.verdict() {
                Verdict::Release | Verdict::Undeclared => Verdict::PassedOn,
                verdict => verdict,
            },
            Self::MayHaveRun(_) => Verdict::Unknown,
        }
    }

    fn encode(&self, codec: &impl Codec) -> Result<Vec<u8>, BoxError> {
        match self {
            Self::Failed(error) => error.encode(codec),
            Self::NotRun(_) | Self::MayHaveRun(_) => Err("only a failure is kept".into()),
        }
    }

    fn decode(bytes: &[u8], codec: &impl Codec) -> Result<Self, BoxError> {
        E::decode(bytes, codec).map(Self::Failed)
    }
}

/// Wraps another crate's error, for which you can't implement [`Failure`], so that it releases the key. `?` does the
/// wrapping.
#[derive(Debug, thiserror::Error, derive_more::From)]
#[error(transparent)]
pub struct Released<E>(pub E);

impl<E> Failure for Released<E> {}
impl Failure for std::convert::Infallible {}

macro_rules! catch_all {
    ($($(#[$meta:meta])* $kind:ty: |$error:pat_param| $verdict:expr,)*) => {$(
        $(#[$meta])*
        impl Failure for $kind {
            fn verdict(&self) -> Verdict {
                let $error = self;
                $verdict
            }
        }
    )*};
}

catch_all! {
    #[cfg(feature = "anyhow")]
    anyhow::Error: |error| Verdict::in_chain(&**error),
    BoxError: |error| Verdict::in_chain(&**error),
    Harmless: |error| Verdict::in_chain(error),
    std::io::Error: |error| Verdict::in_chain(error),
    String: |_| Verdict::Undeclared,
    &str: |_| Verdict::Undeclared,
    (): |_| Verdict::Undeclared,
}
