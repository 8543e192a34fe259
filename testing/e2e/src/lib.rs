//! What the tests and their `bank` service need to treat the three SQL databases alike.

use onceward::store::{BoxFuture, StoreError};
use onceward_sql::{Dialect, MysqlStore, PostgresStore, SqlDatabase, SqlTransaction, SqliteStore};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Database, Executor, Row, Transaction};

/// The application's connection to the database of a store.
pub type Connection<S> = <<S as Dialect>::Db as Database>::Connection;

/// A SQL store, and plain queries on its database.
pub trait Backend: Dialect {
    /// Opens the store.
    fn open(url: &str) -> BoxFuture<'_, Result<Self, StoreError>>;

    /// Its database, with a new pool of this size.
    fn with_pool(&self, size: u32) -> SqlDatabase<Self>;

    /// The store's `join`.
    fn unit<'t>(&self, transaction: &'t mut Transaction<'_, Self::Db>) -> SqlTransaction<'t, Self>;

    /// Runs statements, and gives the first column of their rows, which is a 64-bit integer.
    fn query(connection: &mut Connection<Self>, script: String) -> BoxFuture<'_, sqlx::Result<Vec<i64>>>;
}

macro_rules! backends {
    ($($store:ty: $pool_options:expr),*) => {$(
        impl Backend for $store {
            fn open(url: &str) -> BoxFuture<'_, Result<Self, StoreError>> {
                Box::pin(<$store>::open(url))
            }

            fn with_pool(&self, size: u32) -> SqlDatabase<Self> {
                self.database($pool_options(self).max_connections(size).connect_lazy_with(self.connect_options()))
            }

            fn unit<'t>(&self, transaction: &'t mut Transaction<'_, Self::Db>) -> SqlTransaction<'t, Self> {
                self.join(transaction)
            }

            fn query(connection: &mut Connection<Self>, script: String) -> BoxFuture<'_, sqlx::Result<Vec<i64>>> {
                Box::pin(async {
                    connection.fetch_all(AssertSqlSafe(script)).await?.iter().map(|row| row.try_get(0)).collect()
                })
            }
        }
    )*};
}

backends!(
    SqliteStore: |_| PoolOptions::new(),
    PostgresStore: |_| PoolOptions::new(),
    MysqlStore: MysqlStore::pool_options
);
