//! The SQLite store.
//!
//! The leased mode uses rusqlite on three threads: one writes, one reads, and one checkpoints the log. `transaction`
//! writes through the application's sqlx connection. The other modules look after the file.

mod file;
mod identity;
mod lock;
mod records;
mod reserve;
mod store;
mod transaction;
mod wal;
mod worker;
mod writer;

pub(crate) use self::file::schema;
pub use self::store::SqliteStore;
