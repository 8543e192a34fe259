//! A store whose dialect is chosen by its URL.

use onceward::store::{BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError};

use crate::common::url::{Kind, SqlUrl};

/// Any of the enabled SQL stores. Match on it to reach the transactional mode.
#[derive(Clone, Debug)]
pub enum SqlStore {
    /// From a `sqlite:` URL.
    #[cfg(feature = "sqlite")]
    Sqlite(crate::sqlite::SqliteStore),
    /// From a `postgres:` or `postgresql:` URL.
    #[cfg(feature = "postgres")]
    Postgres(crate::postgres::PostgresStore),
    /// From a `mysql:` or `mariadb:` URL.
    #[cfg(feature = "mysql")]
    Mysql(crate::mysql::MysqlStore),
}

impl SqlStore {
    /// Whether the URL's scheme names a SQL store, even one whose feature is off.
    pub fn accepts(url: &str) -> bool {
        Kind::split(url).is_some()
    }

    /// Opens the store that the URL names, and makes or upgrades its schema.
    ///
    /// If this is cancelled, the next opening completes the schema.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        match SqlUrl::parse(url)?.kind {
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => crate::sqlite::SqliteStore::open(url).await.map(Self::Sqlite),
            #[cfg(feature = "postgres")]
            Kind::Postgres => crate::postgres::PostgresStore::open(url).await.map(Self::Postgres),
            #[cfg(feature = "mysql")]
            Kind::Mysql => crate::mysql::MysqlStore::open(url).await.map(Self::Mysql),
            #[allow(unreachable_patterns, reason = "that depends on the features")]
            kind => Err(disabled(kind)),
        }
    }

    /// The script that makes or upgrades the schema of the store that the URL names. It needs no connection, and is
    /// harmless when it is applied twice.
    pub fn ddl(url: &str) -> Result<String, StoreError> {
        let target = SqlUrl::parse(url)?;
        let schema = match target.kind {
            #[cfg(feature = "sqlite")]
            Kind::Sqlite => crate::sqlite::schema(&target.table)?,
            #[cfg(feature = "postgres")]
            Kind::Postgres => crate::postgres::schema(&target.table),
            #[cfg(feature = "mysql")]
            Kind::Mysql => crate::mysql::schema(&target.table),
            #[allow(unreachable_patterns, reason = "that depends on the features")]
            kind => return Err(disabled(kind)),
        };
        Ok(schema.script(0))
    }

    fn store(&self) -> &dyn Store {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(store) => store,
            #[cfg(feature = "postgres")]
            Self::Postgres(store) => store,
            #[cfg(feature = "mysql")]
            Self::Mysql(store) => store,
        }
    }
}

fn disabled(kind: Kind) -> StoreError {
    let name = kind.name();
    StoreError::setup(format!("this build has no {name} store: enable the feature `{name}` of onceward-sql"))
}

impl Store for SqlStore {
    delegate::delegate! {
        to self.store() {
            fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>>;
            fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>>;
            fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>>;
            fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>>;
            fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>>;
            fn is_volatile(&self) -> bool;
            fn generation(&self) -> u64;
            fn location(&self) -> String;
            fn capacity(&self) -> Capacity;
        }
    }
}
