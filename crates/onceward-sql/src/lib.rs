//! SQL stores for Onceward, and its transactional mode on [`sqlx`].
//!
//! | Feature | Store | URL |
//! |---|---|---|
//! | `sqlite` | `SqliteStore` | `sqlite://onceward.db` |
//! | `postgres` | `PostgresStore` | `postgres://user:password@host/database` |
//! | `mysql` | `MysqlStore` | `mysql://user:password@host/database`, also for MariaDB |
//!
//! No feature is on by default. Each store makes its schema on first use, and serves the leased mode on connections
//! of its own. For the transactional mode, `store.database(pool)` lets the engine begin transactions, and
//! `store.join(&mut transaction)` puts records into yours. Both modes use one table.
//!
//! ```
//! # #[cfg(feature = "sqlite")]
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let store = onceward_sql::SqliteStore::open("sqlite://onceward.db").await?;
//! let database = store.database(store.pool());
//! # Ok(())
//! # }
//! ```
#![cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]

mod any;
mod common;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod transaction;

pub use sqlx;

pub use self::any::SqlStore;
pub use self::common::table::Table;
#[cfg(feature = "mysql")]
pub use self::mysql::MysqlStore;
#[cfg(feature = "postgres")]
pub use self::postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
pub use self::transaction::{Dialect, Isolation, SqlDatabase, SqlTransaction};
