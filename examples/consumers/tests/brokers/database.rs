use onceward_servers::{Mysql, Postgres};
use onceward_sql::SqlStore;
use sqlx::AssertSqlSafe;
use tempfile::TempDir;

pub struct Database {
    pub url: String,
    pub store: SqlStore,
    _folder: Option<TempDir>,
}

macro_rules! on_pool {
    ($database:expr, |$pool:ident| $query:expr) => {
        on_pool!($database, $pool, $query, Sqlite Postgres Mysql)
    };
    ($database:expr, $pool:ident, $query:expr, $($kind:ident)*) => {
        match &$database.store {
            $(SqlStore::$kind(store) => {
                let $pool = store.pool();
                let answer = $query.await.unwrap();
                $pool.close().await;
                answer.into()
            })*
        }
    };
}

impl Database {
    pub async fn sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        Self::open(format!("sqlite://{}/books.db", folder.path().display()), Some(folder)).await
    }

    pub async fn postgres() -> Self {
        Self::open(Postgres::shared().new_database(), None).await
    }

    pub async fn mysql() -> Self {
        Self::open(Mysql::shared().new_database(), None).await
    }

    async fn open(url: String, _folder: Option<TempDir>) -> Self {
        Self { store: SqlStore::open(&url).await.unwrap(), url, _folder }
    }

    pub async fn execute(&self, statement: &'static str) {
        on_pool!(self, |pool| async { sqlx::query(statement).execute(&pool).await.map(drop) })
    }

    /// A group's rows, in order of their ids.
    pub async fn deposits(&self, group: &str) -> Vec<(String, i64)> {
        let query = || {
            AssertSqlSafe(format!("SELECT event_id, cents FROM deposits WHERE consumer_group = '{group}'"))
        };
        let mut rows: Vec<_> =
            on_pool!(self, |pool| sqlx::query_as::<_, (String, i64)>(query()).fetch_all(&pool));
        rows.sort();
        rows
    }

    /// The payloads that were set aside, in order, each once.
    pub async fn rejects(&self) -> Vec<Vec<u8>> {
        let query = "SELECT DISTINCT payload FROM rejects ORDER BY payload";
        on_pool!(self, |pool| sqlx::query_scalar::<_, Vec<u8>>(query).fetch_all(&pool))
    }
}
