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

#[doc(hidden)]
#[path = "site.rs"]
pub mod __macro;
pub mod admin;
mod attempt;
mod call;
mod clock;
mod codec;
mod decision;
mod engine;
mod error;
mod failure;
pub mod fingerprint;
mod inbox;
mod listener;
#[cfg(feature = "metrics")]
pub mod metrics;
mod nesting;
mod operation;
pub mod policy;
pub mod raw;
mod record;
mod step;
pub mod store;
mod verdict;

pub use attempt::Attempt;
pub use call::Call;
pub use clock::{Clock, SystemClock, Timestamp};
pub use codec::{Codec, Json};
pub use engine::{Engine, EngineBuilder};
pub use error::{Doubt, Error, Refusal};
pub use failure::{Failure, Released, SerdeFailure};
pub use fingerprint::Fingerprint;
pub use inbox::{Handled, Inbox};
pub use listener::{Event, Listener, Outcome, Signal};
#[cfg(feature = "macros")]
pub use onceward_macros::idempotent;
pub use operation::{Conflict, ConflictAction, Operation};
pub use policy::{Policies, Policy};
pub use raw::{Recovery, Unsettled};
#[cfg(feature = "encryption")]
pub use record::{Keyring, KeyringError};
pub use step::{Step, StepCall};
pub use verdict::{Harmless, ResultExt, Verdict};

/// Any error, boxed.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
