//! The transactional mode, in which a record commits together with its operation's writes.
//!
//! This layer is the same for all dialects. `database` hands out units of work, `unit` runs one, and `dialect` is the
//! trait through which they reach what differs.

mod connection;
mod database;
pub(crate) mod dialect;
mod location;
pub(crate) mod locks;
pub(crate) mod savepoints;
mod unit;
mod verify;

pub use self::database::SqlDatabase;
pub(crate) use self::database::impl_dialect;
pub use self::dialect::{Dialect, Isolation};
pub use self::unit::SqlTransaction;
