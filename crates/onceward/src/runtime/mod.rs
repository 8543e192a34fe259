//! The engine's machinery: batching, leases, delivering results, and watching the store. It decides nothing about a key.

mod abandoned;
mod batch;
mod batcher;
mod builder;
mod cache;
mod canaries;
mod claim_state;
mod delivery;
mod drain;
mod engine;
mod lease_status;
mod monitor;
mod operation;
mod operation_config;
mod progress;
mod renewer;
mod single_flight;
mod sweeper;
mod timeout;
mod waiters;

pub(crate) use self::abandoned::{Abandoned, LATE_CLAIM_WINDOW};
pub(crate) use self::batcher::QueuedClaim;
pub use self::builder::EngineBuilder;
pub use self::canaries::trial_write;
pub(crate) use self::claim_state::{ClaimMode, ClaimState};
pub use self::delivery::ResultBudget;
pub(crate) use self::delivery::{Completion, Delivery};
pub use self::engine::Engine;
pub(crate) use self::engine::InFlightGuard;
pub use self::monitor::Unhealthy;
pub use self::operation::Operation;
pub use self::operation_config::{Conflict, ConflictAction};
pub(crate) use self::progress::{Earlier, Progress};
pub(crate) use self::renewer::Leaseholder;
pub(crate) use self::timeout::{STORE_TIMEOUT, with_timeout};
pub(crate) use self::waiters::Waiter;
