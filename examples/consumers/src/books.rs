//! The application's tables, in each SQL dialect. An application on one database needs no such trait.

use onceward_sql::{Dialect, MysqlStore, PostgresStore, SqlTransaction, SqliteStore};
use sqlx::{Database, Pool, QueryBuilder, Transaction};

use crate::Deposit;

type Connection<S> = <<S as Dialect>::Db as Database>::Connection;

/// The tables `deposits` and `rejects`, in a store's database.
#[allow(async_fn_in_trait, reason = "the consumers spawn no tasks, so they need no `Send` bound")]
pub trait Books: Dialect {
    /// Makes the tables, and gives a pool on them.
    async fn open_books(&self) -> sqlx::Result<Pool<Self::Db>>;

    /// The store's `join`.
    fn within<'t>(&self, transaction: &'t mut Transaction<'_, Self::Db>) -> SqlTransaction<'t, Self>;

    /// The effect. No unique index guards it: only the inbox keeps it from happening twice.
    async fn book(connection: &mut Connection<Self>, group: &str, deposit: &Deposit) -> sqlx::Result<()>;

    /// Sets a message aside that can never be handled, so that it is not lost and holds up no others.
    async fn reject(
        connection: &mut Connection<Self>,
        group: &str,
        reason: &str,
        payload: &[u8],
    ) -> sqlx::Result<()>;
}

macro_rules! books {
    ($store:ty, $bytes:literal, $options:literal) => {
        impl Books for $store {
            async fn open_books(&self) -> sqlx::Result<Pool<Self::Db>> {
                let pool = self.pool();
                for table in [
                    concat!(
                        "CREATE TABLE IF NOT EXISTS deposits (consumer_group TEXT, event_id TEXT, cents BIGINT) ",
                        $options
                    ),
                    concat!(
                        "CREATE TABLE IF NOT EXISTS rejects (consumer_group TEXT, reason TEXT, payload ",
                        $bytes,
                        ") ",
                        $options
                    ),
                ] {
                    // On PostgreSQL it fails if another consumer makes the table at the same moment.
                    if sqlx::query(table).execute(&pool).await.is_err() {
                        sqlx::query(table).execute(&pool).await?;
                    }
                }
                Ok(pool)
            }

            fn within<'t>(&self, transaction: &'t mut Transaction<'_, Self::Db>) -> SqlTransaction<'t, Self> {
                self.join(transaction)
            }

            async fn book(connection: &mut Connection<Self>, group: &str, deposit: &Deposit) -> sqlx::Result<()> {
                let mut insert = QueryBuilder::new("INSERT INTO deposits ");
                insert.push_values([deposit], |mut row, deposit| {
                    row.push_bind(group).push_bind(&deposit.id).push_bind(deposit.cents);
                });
                insert.build().execute(connection).await.map(drop)
            }

            async fn reject(
                connection: &mut Connection<Self>,
                group: &str,
                reason: &str,
                payload: &[u8],
            ) -> sqlx::Result<()> {
                // A parser's message may quote the payload, at any length.
                let reason = format!("{reason:.200}");
                let mut insert = QueryBuilder::new("INSERT INTO rejects ");
                insert.push_values([payload], |mut row, payload| {
                    row.push_bind(group).push_bind(&reason).push_bind(payload);
                });
                insert.build().execute(connection).await.map(drop)
            }
        }
    };
}

books!(SqliteStore, "BLOB", "");
books!(PostgresStore, "BYTEA", "");
books!(MysqlStore, "LONGBLOB", "ENGINE = InnoDB CHARACTER SET utf8mb4");
