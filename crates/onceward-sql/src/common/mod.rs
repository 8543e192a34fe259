//! The lowest layer: what the dialects and the transactional mode share.

pub(crate) mod batch;
pub(crate) mod error;
pub(crate) mod row;
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) mod server;
pub(crate) mod table;
pub(crate) mod url;
