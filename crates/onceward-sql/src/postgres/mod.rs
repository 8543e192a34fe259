//! The PostgreSQL store.
//!
//! A batch is one call of a stored function, which `call` prepares. The leased mode sends it on the store's own
//! tokio-postgres connections from `pool`, and `transaction` sends it on the application's sqlx connection.

mod call;
mod durability;
mod error;
mod housekeeping;
mod pool;
mod schema;
mod session;
mod settings;
mod store;
mod tls;
mod transaction;

pub(crate) use self::schema::schema;
pub use self::store::PostgresStore;
