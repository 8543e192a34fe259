//! The table `payments`, in each SQL dialect.

use onceward_sql::{Dialect, MysqlStore, PostgresStore, SqliteStore};
use sqlx::{Database, Pool, QueryBuilder};

use crate::payment::Payment;

/// The sum is text because SQLite has no exact decimal type.
macro_rules! create_table {
    ($options:literal) => {
        concat!(
            "CREATE TABLE IF NOT EXISTS payments (
                payment_id VARCHAR(36) NOT NULL PRIMARY KEY,
                customer_id VARCHAR(255) NOT NULL,
                currency VARCHAR(3) NOT NULL,
                sum VARCHAR(40) NOT NULL,
                created_at VARCHAR(24) NOT NULL,
                updated_at VARCHAR(24) NOT NULL
            ) ",
            $options
        )
    };
}

/// Queries for the database of a store.
pub(crate) trait PaymentsTable: Dialect {
    fn create(pool: &Pool<Self::Db>) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn insert(
        connection: &mut <Self::Db as Database>::Connection,
        payment: &Payment,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;
}

macro_rules! payments_table {
    ($store:ty, $options:literal) => {
        impl PaymentsTable for $store {
            async fn create(pool: &Pool<Self::Db>) -> sqlx::Result<()> {
                sqlx::query(create_table!($options)).execute(pool).await.map(drop)
            }

            async fn insert(
                connection: &mut <Self::Db as Database>::Connection,
                payment: &Payment,
            ) -> sqlx::Result<()> {
                let mut insert = QueryBuilder::new(
                    "INSERT INTO payments (payment_id, customer_id, currency, sum, created_at, updated_at) ",
                );
                insert.push_values([payment], |mut row, payment| {
                    row.push_bind(&payment.payment_id)
                        .push_bind(&payment.customer_id.value)
                        .push_bind(&payment.currency.value)
                        .push_bind(payment.sum.value.to_string())
                        .push_bind(&payment.created_at)
                        .push_bind(&payment.updated_at);
                });
                insert.build().execute(connection).await.map(drop)
            }
        }
    };
}

payments_table!(SqliteStore, "");
payments_table!(PostgresStore, "");
payments_table!(MysqlStore, "ENGINE = InnoDB CHARACTER SET utf8mb4");
