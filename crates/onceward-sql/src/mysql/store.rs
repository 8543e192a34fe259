//! `MysqlStore`: opening it, and its implementation of `Store`.

use std::sync::Arc;
use std::time::Duration;

use onceward::store::{
    BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError, StoreErrorKind,
};
use sqlx::mysql::{MySqlConnectOptions, MySqlPoolOptions};
use sqlx::{AssertSqlSafe, Executor, MySqlPool, SqlStr};

use super::error::failure;
use super::pool::{ConnectionPool, PooledConnection};
use super::script::{NOW, Script, Snapshot, completion, first_number, ids, literal};
use super::{durability, leased, schema, url};
use crate::common::error::not_applied;
use crate::common::row::{LISTED_COLUMNS, ScanRange};
use crate::common::server::statement;
use crate::common::table::Table;
use crate::common::url::{Kind, OPEN_TIMEOUT, SqlUrl, open_with_timeout};
use crate::transaction::locks::LockTable;

/// Records in MySQL 8.4 or later, or MariaDB 10.11 or later. Clones share their connections.
#[derive(Clone)]
pub struct MysqlStore {
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    options: MySqlConnectOptions,
    pub(super) pool: ConnectionPool,
    location: String,
    pub(super) unquoted_table: Table,
    pub(super) table: String,
    pub(super) max_allowed_packet: usize,
    pub(super) lock_table: LockTable,
    pub(super) completion: SqlStr,
    volatile: bool,
}

impl MysqlStore {
    /// Opens a `mysql://` or `mariadb://` URL, and makes or upgrades the schema. It takes sqlx's options, the TLS
    /// options of hosted services, `connect_timeout`, `table`, `schema` and `volatile`.
    ///
    /// Cancelling this or any other way to open a store is harmless: the next opening completes the schema.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let target = SqlUrl::parse_as(url, Kind::Mysql)?;
        let (options, connect_timeout) = url::parse(&target.url)?;
        Self::start(options, target.table, connect_timeout, target.volatile).await
    }

    /// Opens the database of this pool. The store makes connections of its own from the pool's connect options.
    pub async fn from_pool(pool: &MySqlPool) -> Result<Self, StoreError> {
        Self::connect((*pool.connect_options()).clone(), Table::default()).await
    }

    /// Opens this table with these options.
    pub async fn connect(options: MySqlConnectOptions, table: Table) -> Result<Self, StoreError> {
        Self::start(options, table, None, false).await
    }

    async fn start(
        options: MySqlConnectOptions,
        table: Table,
        connect_timeout: Option<Duration>,
        volatile: bool,
    ) -> Result<Self, StoreError> {
        let location = location(&options, &table);
        let pool = ConnectionPool::new(options.clone(), connect_timeout.unwrap_or(OPEN_TIMEOUT));
        let max_allowed_packet = open_with_timeout(&location, async {
            if options.get_database().is_none() && table.schema.is_none() {
                return Err(StoreError::setup("it names no database, as in mysql://user@host/database"));
            }
            let mut pooled = pool.acquire().await?;
            // On Galera, another node's migration aborts whatever this one does to the same tables, even a read.
            while let Err(error) = schema::prepare(pooled.connection(), &table, volatile).await {
                if error.kind() != StoreErrorKind::Restart {
                    return Err(error);
                }
            }
            let row = pooled.connection().fetch_all("SELECT CAST(@@max_allowed_packet AS UNSIGNED)").await;
            let bytes = pooled.finish(row.and_then(|rows| first_number(&rows)).map_err(failure))?;
            usize::try_from(bytes).map_err(StoreError::setup)
        })
        .await?;
        let (table, unquoted_table) = (table.quoted('`', ""), table);
        let shared = Shared {
            completion: statement(completion(&table)),
            lock_table: LockTable::default(),
            options,
            pool,
            location,
            unquoted_table,
            table,
            max_allowed_packet,
            volatile,
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Options for the application's own connections to the store's database.
    pub fn connect_options(&self) -> MySqlConnectOptions {
        self.shared.options.clone()
    }

    /// A new pool with [`connect_options`](Self::connect_options) and [`pool_options`](Self::pool_options). It
    /// connects on first use.
    pub fn pool(&self) -> MySqlPool {
        self.pool_options().connect_lazy_with(self.connect_options())
    }

    /// Options for a pool whose connections prepare, as they connect, the one statement that the store binds in
    /// your transactions. sqlx can't go on with a connection that was cancelled while it prepared a statement.
    pub fn pool_options(&self) -> MySqlPoolOptions {
        let completion = self.shared.completion.clone();
        MySqlPoolOptions::new().after_connect(move |connection, _| {
            let completion = completion.clone();
            Box::pin(async move {
                // Whatever is wrong with the statement is told when it is used.
                _ = connection.prepare(completion).await;
                Ok(())
            })
        })
    }

    pub(super) fn script(&self) -> Script<'_> {
        Script::new(&self.shared.table, self.shared.max_allowed_packet)
    }

    /// Finds expired rows with no lock, and then locks them by id, as writers do. Locking through the index of expiry
    /// would deadlock with them.
    async fn delete_expired(
        &self,
        pooled: &mut PooledConnection<'_>,
        limit: usize,
    ) -> Result<usize, StoreError> {
        let (table, mut script) = (&self.shared.table, self.script());
        let (mut passed, mut deleted) = (0, 0);
        while deleted < limit {
            let wanted = (limit - deleted).min(10_000);
            script.push(&format!(
                "SELECT id FROM {table} FORCE INDEX (expiry) WHERE done IN (0, 1) AND expires_at <= {NOW} \
                 LIMIT {wanted} OFFSET {passed}"
            ));
            let expired = ids(&script.run(pooled.connection()).await.map_err(failure)?)?;
            if expired.is_empty() {
                break;
            }
            pooled.start_writing().await?;
            script.push("START TRANSACTION").lock_expired(&expired);
            let locked = ids(&script.run(pooled.connection()).await.map_err(failure)?)?;
            script.delete(&locked).push("COMMIT").run(pooled.connection()).await.map_err(failure)?;
            deleted += locked.len();
            passed += expired.len() - locked.len();
            if expired.len() < wanted {
                break;
            }
        }
        Ok(deleted)
    }
}

pub(super) fn location(options: &MySqlConnectOptions, table: &Table) -> String {
    let (host, port, database) = (options.get_host(), options.get_port(), options.get_database());
    let host = options.get_socket().map_or(host.into(), |socket| socket.display().to_string());
    format!("mysql://{host}:{port}/{}{}", database.unwrap_or_default(), table.query())
}

impl Store for MysqlStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(leased::apply(&self.shared.pool, self.script(), ops))
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(async move {
            let (table, range) = (&self.shared.table, ScanRange::of(scan));
            let source = if scan.lapsed_only {
                "(expiry) WHERE done = 0 AND lease_until <= @now AND"
            } else {
                "(PRIMARY) WHERE"
            };
            let (after, last, limit) = (literal(&range.after), literal(&range.last), range.limit);
            let script = format!(
                "SET @now = {NOW}; SELECT CAST(@now AS SIGNED); SELECT {LISTED_COLUMNS} FROM {table} FORCE INDEX {source} \
                 expires_at > @now AND id > {after} AND id <= {last} ORDER BY id LIMIT {limit}"
            );
            let mut pooled = self.shared.pool.acquire().await?;
            let rows = pooled.connection().fetch_all(AssertSqlSafe(script)).await;
            let seen = Snapshot::from_rows(pooled.finish(rows.map_err(failure))?)?;
            let mut records: Vec<_> = seen.records.into_iter().collect();
            records.sort_unstable_by_key(|(id, _)| *id);
            Ok(range.page(records))
        })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move {
            let mut pooled = self.shared.pool.acquire().await?;
            let deleted = self.delete_expired(&mut pooled, limit).await;
            pooled.finish(deleted)
        })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async move {
            let mut pooled = self.shared.pool.acquire().await?;
            let durability = durability::ask(pooled.connection()).await;
            pooled.finish(durability)
        })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            // A refused login is an outage, and says nothing about the records.
            let mut pooled = self.shared.pool.acquire().await.map_err(not_applied)?;
            let checked = schema::check(pooled.connection(), &self.shared.unquoted_table).await;
            pooled.finish(checked)
        })
    }

    fn is_volatile(&self) -> bool {
        self.shared.volatile
    }

    fn generation(&self) -> u64 {
        self.shared.pool.generation()
    }

    fn location(&self) -> String {
        self.shared.location.clone()
    }

    fn capacity(&self) -> Capacity {
        // The head needs room too.
        let record = self.shared.max_allowed_packet;
        let default = Capacity::default();
        Capacity {
            lanes: 2,
            batch: 500,
            result_bytes: (record - record / 16).min(default.result_bytes),
            ..default
        }
    }
}
