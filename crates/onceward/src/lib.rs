//! An idempotency engine: a keyed operation runs once, and every retry gets the first answer.
//!
//! **While its key is kept, an operation runs again only when it is known not to have had its effect.**
//!
//! ```
//! use onceward::{Engine, Fingerprint, store::MemoryStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), onceward::BoxError> {
//! let engine = Engine::new(MemoryStore::new());
//! for receipt in [1, 2] {
//!     let charge = |_attempt| async move { Ok::<u32, std::io::Error>(receipt) };
//!     assert_eq!(engine.run("order-7", Fingerprint::of(&100)?, charge).await?, 1);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! An [`Engine`] holds the store and the [`policy`]. An [`Operation`] is a name and its settings, and a [`Call`] is
//! one use of it under a key. The [`Inbox`] does the same for events, and [`admin`] is for operators.

// The layers, lowest first. Each imports only from those before it.
mod base;

mod format;

pub mod policy;

pub mod store;

mod runtime;

mod run;

mod api;

#[doc(hidden)]
pub use api::macro_support as __macro;
#[cfg(feature = "metrics")]
pub use api::metrics;
pub use api::{
    Call, Codec, Failure, Handled, Inbox, Json, Released, SerdeFailure, Step, StepCall, admin, raw,
};
pub use base::{
    BoxError, Clock, Doubt, Error, Event, Harmless, Listener, Outcome, Refusal, ResultExt, Signal,
    SystemClock, Timestamp, Verdict,
};
pub use format::fingerprint::{self, Fingerprint};
#[cfg(feature = "encryption")]
pub use format::{Keyring, KeyringError};
#[cfg(feature = "macros")]
pub use onceward_macros::idempotent;
pub use policy::{Policies, Policy};
pub use run::{Attempt, Recovery, Unsettled};
pub use runtime::{Conflict, ConflictAction, Engine, EngineBuilder, Operation};
