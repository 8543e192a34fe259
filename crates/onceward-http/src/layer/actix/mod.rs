//! The entry point for actix-web.

mod convert;
mod middleware;

pub use self::middleware::{ActixIdempotency, ActixLayer};
