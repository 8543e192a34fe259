//! gRPC.
//!
//! A call is recognised without the feature `grpc` too, so that it is refused there and not judged by its HTTP status,
//! which is 200 for errors as well.

mod call;
#[cfg(feature = "grpc")]
mod canonical;
mod frame;
mod kind;
mod message;
mod replay;
#[cfg_attr(not(feature = "grpc"), path = "no_schema.rs")]
mod schema;
pub(crate) mod status;

pub(crate) use self::call::Methods;
pub use self::call::is_grpc;
