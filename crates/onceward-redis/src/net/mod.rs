//! Routes commands to the right servers, over the driver's plain connections.
//!
//! A store needs three things: `WAIT` on the connection that wrote, no command sent again after its reply was lost,
//! and to leave a primary as soon as the sentinels depose it. The driver's own clients (redis 1.8) fall short.
//!
//! Its cluster client refuses a pipeline that spans slots, sends a pipeline again when the reply is lost, and repeats
//! a whole pipeline when one command is redirected. With retries off and pipelines addressed to nodes by hand it does
//! none of that, but then it follows no redirection either, and the slot map and redirections here are still needed.
//!
//! Its sentinel client looks the primary up only to make a connection, which stays on a deposed primary that goes on
//! acknowledging writes. Nor does it say which replicas could be promoted, which is the number that `WAIT` needs.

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
