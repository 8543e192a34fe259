//! What the engine writes into a store's opaque fields. All of it is a storage format.

#[cfg(feature = "encryption")]
mod encryption;
mod head;
mod identity;
mod journal;
mod marker;
mod result;

#[cfg(feature = "encryption")]
pub use self::encryption::{Keyring, KeyringError};
pub(crate) use self::head::Head;
pub(crate) use self::identity::{Namespace, caller_digest, downstream_key};
pub(crate) use self::journal::{Cause, Entry, Journal, OPERATION, OpenRuns, Run, StepState};
pub(crate) use self::marker::{is_marker, marker};
pub use self::result::Stored;
pub(crate) use self::result::{REOPENED, Sealer};

/// Why a stored record can't be used.
#[derive(Clone, Debug)]
pub(crate) struct Unreadable(pub(crate) String);

impl From<postcard::Error> for Unreadable {
    fn from(_: postcard::Error) -> Self {
        Self("it is damaged".into())
    }
}
