//! The connections that the store and the cache send their commands over.
//!
//! The driver's cluster client takes one slot to a pipeline and resends commands whose reply was lost, and its
//! connection manager follows no sentinel. So its plain connections are used, and commands are routed here.

mod context;
mod discover;
mod node;
mod primary;
mod refresh;
mod route;
mod sentinel;
mod servers;

pub(crate) use self::context::ReplyContext;
pub(crate) use self::discover::is_whole_cluster;
pub(crate) use self::node::{Channel, Node};
pub(crate) use self::primary::Primary;
pub(crate) use self::route::{Answer, Replicas, Request};
pub(crate) use self::servers::Servers;
