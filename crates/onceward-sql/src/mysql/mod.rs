//! The MySQL and MariaDB store.
//!
//! `script` builds the statements, and `changes` decides what a batch changes. `leased` runs a batch on a connection
//! from `pool`, and `transaction` runs one in an application's transaction.

mod durability;
mod error;
mod leased;
mod pool;
mod schema;
mod script;
mod store;
mod transaction;
mod url;
mod writes;

pub(crate) use self::schema::schema;
pub use self::store::MysqlStore;
