//! Codecs, which turn results into stored bytes and back.

mod lossless;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::BoxError;

/// Encodes results for the store. A record written with one codec is unreadable with another.
#[auto_impl::auto_impl(&)]
pub trait Codec: Send + Sync {
    /// Encodes a result.
    fn encode<T: Serialize>(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// Decodes what [`encode`](Self::encode) gave.
    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BoxError>;
}

/// The default codec.
///
/// It refuses to encode a value that JSON would change, so that a retry gets
/// [`NotStored`](crate::Doubt::NotStored) and never another value. A result needs another codec if it holds, at any depth:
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
