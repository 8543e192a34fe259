//! Types that every layer names.

pub use bytes::Bytes;
pub use futures_util::future::BoxFuture;

/// Any error, boxed.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
