//! The entry points for tower and actix-web, and their builder.

#[cfg(feature = "actix")]
mod actix;
mod builder;
mod service;
mod transactional;

#[cfg(feature = "actix")]
pub use self::actix::{ActixIdempotency, ActixLayer};
pub use self::builder::LayerBuilder;
pub use self::service::{Idempotency, IdempotencyLayer, ResponseFuture};
pub use self::transactional::{Transactional, TransactionalLayer};
