//! SQL stores for Onceward.
#![cfg(feature = "sqlite")]

mod any;
mod row;
#[cfg(feature = "sqlite")]
mod sqlite;
mod table;
mod target;

pub use self::any::SqlStore;
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
pub use self::table::Table;
