//! The MySQL and MariaDB store.

mod leased;
mod optimistic;
mod plan;
mod schema;
mod script;
mod transaction;

use std::fmt;
use std::sync::Arc;

use onceward::store::{
    BoxFuture, Capacity, Durability, Op, Page, RecordId, Reply, Scan, Store, StoreError, StoreErrorKind,
};
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlPoolOptions};
use sqlx::{Executor, FromRow, MySql, MySqlConnection, MySqlPool, Row as _, SqlStr};

pub(crate) use self::schema::schema;
pub(crate) use self::script::Seen;
use self::script::{NOW, Script, literal};
use crate::Table;
use crate::batch::Batch;
use crate::forecast::Forecast;
use crate::held::{Held, driver_failure, statement};
use crate::row::{self, LISTED_COLUMNS, Window};
use crate::target::{self, Kind, Target};
use crate::transaction::Holders;

/// READ COMMITTED takes no gap locks. The timeouts free the locks of a call that was dropped or cut off.
const SESSION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET autocommit = 1, completion_type = 0, innodb_lock_wait_timeout = 1, lock_wait_timeout = 5, wait_timeout = 60,
    sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'";

const DUPLICATE_KEY: u16 = 1062;
const TABLE_DENIED: u16 = 1142;
const NO_SUCH_TABLE: u16 = 1146;
const LOCK_WAIT_TIMEOUT: u16 = 1205;
const DEADLOCK: u16 = 1213;
const TRANSACTION_GONE: u16 = 1305;
/// Of the server, the transaction and InnoDB.
const READ_ONLY: [u16; 3] = [1290, 1792, 1836];

/// Records in MySQL 8.4 or later, or MariaDB 10.11 or later. Clones share their connections.
#[derive(Clone)]
pub struct MysqlStore {
    shared: Arc<Shared>,
}

struct Shared {
    options: MySqlConnectOptions,
    held: Held<MySql>,
    location: String,
    unquoted_table: Table,
    table: String,
    max_allowed_packet: usize,
    holders: Holders,
    completion: SqlStr,
    /// The completion with the commit, which only MariaDB can prepare.
    commit: SqlStr,
    lone: optimistic::Lone,
    is_mariadb: bool,
    forecast: Forecast,
}

impl MysqlStore {
    /// Opens a `mysql://` or `mariadb://` URL with sqlx's options, `table` and `schema`, and makes or upgrades the
    /// schema.
    ///
    /// Cancelling this or any other way to open a store is harmless: the next opening completes the schema.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let (options, table) = Target::options(url, Kind::Mysql)?;
        Self::connect(options, table).await
    }

    /// Opens the database of this pool. The store makes connections of its own from the pool's connect options.
    pub async fn from_pool(pool: &MySqlPool) -> Result<Self, StoreError> {
        Self::connect((*pool.connect_options()).clone(), Table::default()).await
    }

    /// Opens this table with these options.
    pub async fn connect(options: MySqlConnectOptions, table: Table) -> Result<Self, StoreError> {
        let location = location(&options, &table);
        let held = Held::<MySql>::new(options.clone(), Some(SESSION), failure);
        let (max_allowed_packet, is_mariadb) = target::open(&location, async {
            if options.get_database().is_none() && table.schema.is_none() {
                return Err(StoreError::setup("it names no database, as in mysql://user@host/database"));
            }
            let mut loan = held.take().await?;
            let migrated = schema::migrate(&mut loan.connection, &table).await;
            loan.finish(migrated)?;
            let (bytes, version): (i64, String) =
                fetch_one(&held, "SELECT CAST(@@max_allowed_packet AS SIGNED), VERSION()").await?;
            Ok((usize::try_from(bytes).map_err(StoreError::setup)?, version.contains("MariaDB")))
        })
        .await?;
        let (table, unquoted_table) = (table.quoted('`', ""), table);
        let shared = Shared {
            completion: statement(transaction::completion(&table)),
            commit: statement(transaction::completion_with_commit(&table)),
            lone: optimistic::Lone::new(&table),
            holders: Holders::default(),
            forecast: Forecast::default(),
            options,
            held,
            location,
            unquoted_table,
            table,
            max_allowed_packet,
            is_mariadb,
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
    /// your transactions. sqlx can't go on
    /// with a MySQL connection that was cancelled while it prepared a statement.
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

    crate::transaction::entry_points!(MySql);

    fn script(&self) -> Script<'_> {
        Script::new(&self.shared.table, self.shared.max_allowed_packet)
    }

    /// Finds expired rows with no lock, and then locks them by id, as writers do. Locking through the index of expiry
    /// would deadlock with them.
    async fn delete_expired(
        &self,
        connection: &mut MySqlConnection,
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
            let expired = ids(script.run(connection).await)?;
            if expired.is_empty() {
                break;
            }
            script.push("START TRANSACTION").lock_expired(&expired);
            let locked = ids(script.run(connection).await)?;
            script.delete(&locked).push("COMMIT").run(connection).await.map_err(failure)?;
            deleted += locked.len();
            passed += expired.len() - locked.len();
            if expired.len() < wanted {
                break;
            }
        }
        Ok(deleted)
    }
}

fn ids(rows: sqlx::Result<Vec<sqlx::mysql::MySqlRow>>) -> Result<Vec<RecordId>, StoreError> {
    let id = |found: &sqlx::mysql::MySqlRow| {
        found.try_get::<&[u8], _>(0).map_err(failure)?.try_into().map(RecordId).map_err(row::malformed)
    };
    rows.map_err(failure)?.iter().map(id).collect()
}

async fn fetch_one<T>(held: &Held<MySql>, query: &str) -> Result<T, StoreError>
where
    T: for<'r> FromRow<'r, sqlx::mysql::MySqlRow>,
{
    held.fetch(query.into())
        .await?
        .first()
        .ok_or(sqlx::Error::RowNotFound)
        .and_then(T::from_row)
        .map_err(failure)
}

fn error_number(error: &sqlx::Error) -> Option<u16> {
    Some(error.as_database_error()?.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

fn location(options: &MySqlConnectOptions, table: &Table) -> String {
    let (host, port, database) = (options.get_host(), options.get_port(), options.get_database());
    let host = options.get_socket().map_or(host.into(), |socket| socket.display().to_string());
    format!("mysql://{host}:{port}/{}{}", database.unwrap_or_default(), table.query())
}

fn failure(error: sqlx::Error) -> StoreError {
    let (Some(number), Some(refusal)) = (error_number(&error), error.as_database_error()) else {
        return match error {
            sqlx::Error::InvalidArgument(cause) => StoreError::not_applied(format!("MySQL: {cause}")),
            error => driver_failure("MySQL", error),
        };
    };
    let kind = match number {
        // MariaDB's snapshot conflict, a deadlock, and a savepoint that went with its transaction.
        1020 | DEADLOCK | TRANSACTION_GONE => StoreErrorKind::Restart,
        // Login, database, column, privilege, table.
        1044..=1046 | 1049 | 1054 | TABLE_DENIED | NO_SUCH_TABLE | 1698 => StoreErrorKind::Setup,
        // Full disk or table, and a lock wait.
        1021 | 1114 | LOCK_WAIT_TIMEOUT => StoreErrorKind::NotApplied,
        _ if READ_ONLY.contains(&number) => StoreErrorKind::NotApplied,
        _ => StoreErrorKind::Uncertain,
    };
    StoreError::new(kind, format!("MySQL: {} ({number})", refusal.message()))
}

impl Store for MysqlStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move {
            let (mut loan, mut batch) = (self.shared.held.take().await?, Batch::new(ops));
            let outcome = self.rounds(&mut loan.connection, &mut batch).await;
            loan.finish(outcome).map_err(|error| batch.failed(error))?;
            Ok(batch.finish())
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(async move {
            let (table, window) = (&self.shared.table, Window::of(scan));
            let source = if scan.lapsed_only {
                "(expiry) WHERE done = 0 AND lease_until <= @now AND"
            } else {
                "(PRIMARY) WHERE"
            };
            let (after, last, limit) = (literal(&window.after), literal(&window.last), window.limit);
            let script = format!(
                "SET @now = {NOW}; SELECT CAST(@now AS SIGNED); SELECT {LISTED_COLUMNS} FROM {table} FORCE INDEX {source} \
                 expires_at > @now AND id > {after} AND id <= {last} ORDER BY id LIMIT {limit}"
            );
            let seen = Seen::from_rows(self.shared.held.fetch(script).await?)?;
            let mut records: Vec<_> = seen.records.into_iter().collect();
            records.sort_unstable_by_key(|(id, _)| *id);
            Ok(window.page(records))
        })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move {
            let mut loan = self.shared.held.take().await?;
            let deleted = self.delete_expired(&mut loan.connection, limit).await;
            loan.finish(deleted)
        })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async move {
            let query = "SELECT VERSION(), CAST(@@innodb_flush_log_at_trx_commit AS SIGNED), \
                CAST(@@log_bin AS SIGNED), CAST(@@sync_binlog AS SIGNED)";
            let (version, flush, log_bin, sync): (String, i64, i64, i64) =
                fetch_one(&self.shared.held, query).await?;
            let binlog = if log_bin == 0 { "no binary log".into() } else { format!("sync_binlog={sync}") };
            let detail = format!("MySQL {version} with innodb_flush_log_at_trx_commit={flush} and {binlog}");
            // Recovery rolls back what the binary log has lost.
            Ok(Durability { durable: matches!(flush, 1 | 3) && (log_bin == 0 || sync == 1), detail })
        })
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

impl fmt::Debug for MysqlStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MysqlStore").field(&self.shared.location).finish()
    }
}
