//! Between typed results and stored bytes.

mod lossless;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::raw::{Ended, Ending, Stored};
use crate::store::Bytes;
use crate::{BoxError, Doubt, Error, Failure, Operation};

/// Encodes results for the store. A record written with one codec is unreadable with another.
pub trait Codec: Send + Sync {
    /// Encodes a result.
    fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// Decodes what [`encode`](Self::encode) gave.
    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError>;
}

impl<C: Codec> Codec for &C {
    fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        C::encode(self, value)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError> {
        C::decode(self, bytes)
    }
}

/// The default codec.
///
/// It refuses to encode a value that JSON would change, so that a retry gets [`Doubt::NotStored`] and never another
/// value. A result needs another codec if it holds, at any depth:
///
/// - a `Some` of what is written as `null`, such as `Some(())`, `Some(None)` or `Some(Value::Null)`;
/// - a NaN or an infinity;
/// - a map key that can't be written as text, is written as the same text as another, or is reserved by serde_json.
///
/// It can't see what a type's own serde code drops, such as a skipped field or which of two like untagged variants
/// was meant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl Codec for Json {
    fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        lossless::to_vec(value)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError> {
        // serde_json's own message quotes the value, which may be a secret.
        serde_json::from_slice(bytes).map_err(|error| {
            format!("its JSON does not fit {} (at column {})", std::any::type_name::<T>(), error.column())
                .into()
        })
    }
}

/// What a result does to its key.
pub(crate) fn ending_of<T: Serialize, E: Failure>(
    result: &Result<T, E>,
    encoder: &Encoder<'_, impl Codec>,
) -> Ending {
    match result {
        Ok(value) => Ending::Keep(encoder.value(value)),
        Err(error) => Ending::of_failure(error.verdict(), None, || encoder.failure(error)),
    }
}

/// What the caller that ran it gets.
pub(crate) fn answer_of<T, E>(result: Result<T, E>, ended: Ended) -> Result<T, Error<E>> {
    match (result, ended) {
        (Ok(value), Ended::Settled) => Ok(value),
        (Err(error), Ended::Settled) => Err(Error::Failed(error)),
        (Ok(_), Ended::Unknown) => Err(Error::MayHaveRun(Doubt::Unsettled)),
        (Err(error), Ended::Unknown) => Err(Error::MayHaveRun(Doubt::Reported(error))),
    }
}

/// What a retry gets.
pub(crate) fn restore<T: DeserializeOwned, E: Failure>(
    stored: &Stored,
    codec: &impl Codec,
) -> Result<T, Error<E>> {
    let unreadable = |cause: BoxError| Error::MayHaveRun(Doubt::Unreadable(cause.to_string()));
    match stored {
        Stored::Value(bytes) => codec.decode(bytes).map_err(unreadable),
        Stored::Failure(bytes) => Err(E::decode(bytes, codec).map_or_else(unreadable, Error::Failed)),
        Stored::Omitted(_) => Err(Error::MayHaveRun(Doubt::NotStored)),
    }
}

/// A codec, and the operation whose limits apply.
pub(crate) struct Encoder<'a, C>(pub(crate) &'a C, pub(crate) &'a Operation);

impl<C: Codec> Encoder<'_, C> {
    pub(crate) fn value(&self, value: &impl Serialize) -> Stored {
        self.or_omit(self.0.encode(value), Stored::Value)
    }

    fn failure(&self, error: &impl Failure) -> Stored {
        self.or_omit(error.encode(self.0), Stored::Failure)
    }

    /// The effect has happened, so a result that can't be stored still ends the key.
    fn or_omit(&self, encoded: Result<Vec<u8>, BoxError>, wrap: fn(Bytes) -> Stored) -> Stored {
        let encoded = encoded.inspect_err(|error| {
            tracing::error!(%error, "a result can't be encoded; its record will say only that it ran");
        });
        match encoded {
            Ok(bytes) if self.1.stores(bytes.len()) => wrap(bytes.into()),
            _ => Stored::Omitted(Bytes::new()),
        }
    }
}
