//! Between the typed result of an operation or a step, and what the run loop records.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec::Codec;
use super::failure::Failure;
use crate::base::{BoxError, Doubt, Error};
use crate::format::Stored;
use crate::run::{Ended, Ending};
use crate::runtime::Operation;
use crate::store::Bytes;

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
