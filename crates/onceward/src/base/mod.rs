//! What every layer speaks of: time, errors, verdicts and signals.

mod aliases;
mod clock;
mod detached;
mod error;
mod listener;
pub(crate) mod nesting;
mod store_error;
mod verdict;

pub use self::aliases::{BoxError, BoxFuture, Bytes};
pub use self::clock::{Clock, FOREVER, SystemClock, Timestamp};
pub use self::detached::Detached;
pub(crate) use self::error::Unreadable;
pub use self::error::{Doubt, Error, Refusal};
pub use self::listener::{Event, Listener, Outcome, Signal};
pub(crate) use self::listener::{KeyName, Listeners};
pub(crate) use self::nesting::Nested;
pub use self::store_error::{StoreError, StoreErrorKind};
pub use self::verdict::{Harmless, ResultExt, Verdict};
