//! Errors for replies that can't be used.

use onceward::store::StoreError;
use redis::{FromRedisValue, Value};

pub(crate) const USE_CLUSTER_URL: &str = "is a node of a cluster: write redis+cluster://";

pub(crate) fn parse_reply<T: FromRedisValue>(reply: &Value) -> Result<T, StoreError> {
    T::from_redis_value_ref(reply).map_err(|_| unexpected(reply))
}

/// The error for a reply that the caller can't use. Other commands of its pipeline may have been applied.
pub(crate) fn unexpected(reply: &Value) -> StoreError {
    match reply {
        Value::ServerError(error) => StoreError::uncertain(format!(
            "Redis answered {} {}",
            error.code(),
            without_arguments(error.details().unwrap_or_default())
        )),
        _ => StoreError::uncertain("Redis gave a reply of an unexpected type"),
    }
}

/// A server quotes the arguments of a command that it does not know, and they may be a password or a result.
pub(crate) fn without_arguments(message: &str) -> &str {
    message.split_once(", with args").map_or(message, |(start, _)| start)
}
