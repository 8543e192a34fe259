//! All that differs between protocols, behind the trait `Protocol`.

mod grpc;
mod http;
mod interface;
mod select;

pub use self::grpc::is_grpc;
pub(crate) use self::interface::{ChunkTimeout, Endpoint, KeyLocation, Protocol, Replay, Status};
pub(crate) use self::select::{Protocols, reports_failure, take_trailers};
