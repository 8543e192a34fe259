//! The connections that the store and the cache send their commands over.
//!
//! The driver's cluster client takes one slot to a pipeline and resends commands whose reply was lost, and its
//! connection manager follows no sentinel. So its plain connections are used, and commands are routed here.

mod discover;
mod link;
mod primary;
mod receipt;
mod renewable;
mod route;
mod sentinel;
mod servers;

use onceward::store::StoreError;
use redis::Value;

pub(crate) use self::discover::is_whole_cluster;
pub(crate) use self::link::{Lane, Link};
pub(crate) use self::primary::Primary;
pub(crate) use self::receipt::Receipt;
pub(crate) use self::route::{Answer, Replicas, Request};
pub(crate) use self::servers::Servers;

pub(crate) const USE_CLUSTER_URL: &str = "is a node of a cluster: write redis+cluster://";

/// Whom the connections serve.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Checks each server, reads its clock with each pipeline, and waits for a connection.
    Store { volatile: bool },
    /// Takes any server, and does not wait for one that has just failed.
    Cache,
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
fn without_arguments(message: &str) -> &str {
    message.split_once(", with args").map_or(message, |(start, _)| start)
}
