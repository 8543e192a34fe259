//! An idempotency engine.

mod clock;
pub mod store;

pub use clock::{Clock, SystemClock, Timestamp};

/// Any error, boxed.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
