//! The MySQL and MariaDB store.

mod connections;
mod durability;
mod leased;
mod plan;
mod schema;
mod script;
mod transaction;
mod url;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use onceward::store::{
    BoxFuture, Capacity, Durability, Op, Page, RecordId, Reply, Scan, Store, StoreError, StoreErrorKind,
};
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlPoolOptions};
use sqlx::{AssertSqlSafe, Executor, FromRow, MySql, MySqlPool, Row as _, SqlStr};

use self::connections::{Connections, Loan};
pub(crate) use self::schema::schema;
pub(crate) use self::script::Seen;
use self::script::{NOW, Script, literal};
use crate::Table;
use crate::held::{driver_failure, statement};
use crate::row::{self, LISTED_COLUMNS, Window};
use crate::target::{self, Kind, OPEN_TIMEOUT, Target};
use crate::transaction::Holders;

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
    connections: Connections,
    location: String,
    unquoted_table: Table,
    table: String,
    max_allowed_packet: usize,
    holders: Holders,
    completion: SqlStr,
    volatile: bool,
}

impl MysqlStore {
    /// Opens a `mysql://` or `mariadb://` URL, and makes or upgrades the schema. It takes sqlx's options, the TLS
    /// options of hosted services, `connect_timeout`, `table`, `schema` and `volatile`.
    ///
    /// Cancelling this or any other way to open a store is harmless: the next opening completes the schema.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let target = Target::parse_as(url, Kind::Mysql)?;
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
        let connections = Connections::new(options.clone(), connect_timeout.unwrap_or(OPEN_TIMEOUT));
        let max_allowed_packet = target::open(&location, async {
            if options.get_database().is_none() && table.schema.is_none() {
                return Err(StoreError::setup("it names no database, as in mysql://user@host/database"));
            }
            let mut loan = connections.take().await?;
            schema::migrate(loan.connection(), &table).await?;
            if !volatile {
                schema::check(loan.connection(), &table).await?;
            }
            let row = loan.connection().fetch_all("SELECT CAST(@@max_allowed_packet AS UNSIGNED)").await;
            let (bytes,): (u64,) = loan.finish(first_row(row))?;
            usize::try_from(bytes).map_err(StoreError::setup)
        })
        .await?;
        let (table, unquoted_table) = (table.quoted('`', ""), table);
        let shared = Shared {
            completion: statement(transaction::completion(&table)),
            holders: Holders::default(),
            options,
            connections,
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
    async fn delete_expired(&self, loan: &mut Loan<'_>, limit: usize) -> Result<usize, StoreError> {
        let (table, mut script) = (&self.shared.table, self.script());
        let (mut passed, mut deleted) = (0, 0);
        while deleted < limit {
            let wanted = (limit - deleted).min(10_000);
            script.push(&format!(
                "SELECT id FROM {table} FORCE INDEX (expiry) WHERE done IN (0, 1) AND expires_at <= {NOW} \
                 LIMIT {wanted} OFFSET {passed}"
            ));
            let expired = ids(script.run(loan.connection()).await)?;
            if expired.is_empty() {
                break;
            }
            loan.start_writing().await?;
            script.push("START TRANSACTION").lock_expired(&expired);
            let locked = ids(script.run(loan.connection()).await)?;
            script.delete(&locked).push("COMMIT").run(loan.connection()).await.map_err(failure)?;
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

fn first_row<T>(rows: sqlx::Result<Vec<sqlx::mysql::MySqlRow>>) -> Result<T, StoreError>
where
    T: for<'r> FromRow<'r, sqlx::mysql::MySqlRow>,
{
    rows.and_then(|rows| T::from_row(rows.first().ok_or(sqlx::Error::RowNotFound)?)).map_err(failure)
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
        Box::pin(self.apply_leased(ops))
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
            let mut loan = self.shared.connections.take().await?;
            let rows = loan.connection().fetch_all(AssertSqlSafe(script)).await;
            let seen = Seen::from_rows(loan.finish(rows.map_err(failure))?)?;
            let mut records: Vec<_> = seen.records.into_iter().collect();
            records.sort_unstable_by_key(|(id, _)| *id);
            Ok(window.page(records))
        })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move {
            let mut loan = self.shared.connections.take().await?;
            let deleted = self.delete_expired(&mut loan, limit).await;
            loan.finish(deleted)
        })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async move {
            let mut loan = self.shared.connections.take().await?;
            let durability = durability::ask(loan.connection()).await;
            loan.finish(durability)
        })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            // A refused login is an outage, and says nothing about the records.
            let mut loan = self.shared.connections.take().await.map_err(StoreError::not_applied)?;
            let checked = schema::check(loan.connection(), &self.shared.unquoted_table).await;
            loan.finish(checked)
        })
    }

    fn is_volatile(&self) -> bool {
        self.shared.volatile
    }

    fn generation(&self) -> u64 {
        self.shared.connections.generation()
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
