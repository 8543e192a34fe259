//! What the engine writes into a store's opaque fields, and the digests that name and compare requests. All of it is a
//! storage format.

#[cfg(feature = "encryption")]
mod encryption;
pub mod fingerprint;
mod head;
mod identity;
mod journal;
mod result;

#[cfg(feature = "encryption")]
pub use self::encryption::{Keyring, KeyringError};
pub(crate) use self::head::{Head, Run};
pub use self::identity::RecordId;
pub(crate) use self::identity::{Namespace, caller_digest, downstream_key};
pub(crate) use self::journal::{Cause, Entry, Journal, OPERATION, OpenRuns, StepState};
pub use self::result::Stored;
pub(crate) use self::result::{REOPENED, Sealer};
