//! The PostgreSQL store.

mod call;
mod lone;
mod schema;
mod transaction;

use std::fmt;
use std::sync::Arc;

use onceward::Timestamp;
use onceward::store::{
    BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError, StoreErrorKind,
};
use sqlx::postgres::{PgConnectOptions, PgDatabaseError, PgPoolOptions, PgSeverity};
use sqlx::{Executor, FromRow, PgConnection, PgPool, Postgres, Row as _, SqlStr};

use self::call::{Mode, ROUNDS, SHORT_WAIT};
pub(crate) use self::schema::schema;
use crate::Table;
use crate::batch::Batch;
use crate::forecast::Forecast;
use crate::held::{Held, driver_failure, statement};
use crate::row::{self, COLUMNS, LISTED_COLUMNS, Row, Window};
use crate::target::{self, Kind, Target};

/// The server's time in milliseconds. `now()` would stand still in a transaction.
const NOW: &str = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint";

/// Starts a script of several statements, which is one transaction, so that none of this outlives it.
const HOUSEKEEPING: &str =
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '30s';
    SET LOCAL lock_timeout = '1s'; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off;";

/// Records in PostgreSQL 13 or later. Clones share their connections.
///
/// A batch is one round trip and one synchronous commit. The store keeps no state in its sessions.
#[derive(Clone)]
pub struct PostgresStore {
    shared: Arc<Shared>,
}

struct Shared {
    options: PgConnectOptions,
    held: Held<Postgres>,
    location: String,
    unquoted_table: Table,
    table: String,
    apply: SqlStr,
    write: SqlStr,
    completion: SqlStr,
    forecast: Forecast,
}

impl PostgresStore {
    /// Opens a `postgres://` or `postgresql://` URL with sqlx's options, `table` and `schema`, and makes or upgrades
    /// the schema.
    ///
    /// Cancelling this or any other way to open a store is harmless: the schema is made whole or not at all.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let (options, table) = Target::options(url, Kind::Postgres)?;
        Self::connect(options, table).await
    }

    /// Opens the database of this pool. The store makes connections of its own from the pool's connect options.
    pub async fn from_pool(pool: &PgPool) -> Result<Self, StoreError> {
        Self::connect((*pool.connect_options()).clone(), Table::default()).await
    }

    /// Opens this table with these options.
    pub async fn connect(options: PgConnectOptions, table: Table) -> Result<Self, StoreError> {
        let location = location(&options, &table);
        let held = Held::<Postgres>::new(options.clone(), None, failure);
        target::open(&location, async {
            let mut loan = held.take().await?;
            let migrated = schema::migrate(&mut loan.connection, &table).await;
            loan.finish(migrated)
        })
        .await?;
        let call = |function, parameters| {
            let parameters: Vec<_> = (1..=parameters).map(|number| format!("${number}")).collect();
            format!("{}({})", table.quoted('"', function), parameters.join(", "))
        };
        let shared = Shared {
            apply: statement(format!("SELECT * FROM {}", call("_apply", 13))),
            write: statement(format!("SELECT {}", call("_write", 9))),
            completion: statement(transaction::completion(&table)),
            table: table.quoted('"', ""),
            unquoted_table: table,
            forecast: Forecast::default(),
            options,
            held,
            location,
        };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// Options for the application's own connections to the store's database.
    pub fn connect_options(&self) -> PgConnectOptions {
        self.shared.options.clone()
    }

    /// A new pool with [`connect_options`](Self::connect_options). It connects on first use.
    pub fn pool(&self) -> PgPool {
        PgPoolOptions::new().connect_lazy_with(self.connect_options())
    }

    crate::transaction::entry_points!(Postgres);

    async fn rounds(&self, connection: &mut PgConnection, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        // The database's default isolation level costs no round trip, so it is left only after a conflict.
        let mut conflicted = false;
        for round in 0..ROUNDS {
            if batch.is_answered() {
                break;
            }
            if conflicted {
                connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED").await.map_err(failure)?;
            }
            let mut outcome =
                if round == 0 { self.write_lone(connection, batch, true).await } else { Ok(()) };
            if outcome.is_ok() && !batch.is_answered() {
                let mode = Mode("leased", SHORT_WAIT);
                outcome = call::round(connection, &self.shared.apply, batch, mode, round == 0).await;
                self.shared.forecast.note(batch.met_a_key());
            }
            if conflicted {
                connection
                    .execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" })
                    .await
                    .map_err(failure)?;
            }
            match outcome {
                Err(error) if error.kind() == StoreErrorKind::Restart && round + 1 < ROUNDS => {
                    conflicted = true
                }
                other => other?,
            }
        }
        Ok(())
    }
}

fn location(options: &PgConnectOptions, table: &Table) -> String {
    let (host, port, database) = (options.get_host(), options.get_port(), options.get_database());
    let host = options.get_socket().map_or(host.into(), |socket| socket.display().to_string());
    format!("postgres://{host}:{port}/{}{}", database.unwrap_or_default(), table.query())
}

fn failure(error: sqlx::Error) -> StoreError {
    let Some(refusal) =
        error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
    else {
        return driver_failure("PostgreSQL", error);
    };
    let code = refusal.code();
    let kind = match code.get(..2) {
        _ if matches!(code, "40001" | "40P01") => StoreErrorKind::Restart,
        // Login, database, schema, and privileges or missing objects.
        Some("28" | "3D" | "3F" | "42") => StoreErrorKind::Setup,
        // A session can be ended, or a pooler can lose its server, after the commit.
        Some("08" | "40") => StoreErrorKind::Uncertain,
        _ if refusal.severity() != PgSeverity::Error => StoreErrorKind::Uncertain,
        _ => StoreErrorKind::NotApplied,
    };
    StoreError::new(kind, format!("PostgreSQL: {} ({code})", refusal.message()))
}

impl Store for PostgresStore {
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
                // OFFSET keeps the planner from walking all ids for the sake of their order.
                format!(
                    "(SELECT {COLUMNS} FROM {table} WHERE result IS NULL AND lease_until <= {NOW} OFFSET 0) r"
                )
            } else {
                table.clone()
            };
            let (after, last, limit) = (hex::encode(&window.after), hex::encode(&window.last), window.limit);
            let script = format!(
                "{HOUSEKEEPING} SELECT {LISTED_COLUMNS}, {NOW} FROM {source} WHERE expires_at > {NOW} \
                 AND length(id) = 32 AND id > decode('{after}', 'hex') AND id <= decode('{last}', 'hex') ORDER BY id LIMIT {limit}"
            );
            let rows = self.shared.held.fetch(script).await?;
            let records = rows.iter().map(|found| {
                row::record(
                    Row::from_row(found).map_err(failure)?,
                    Timestamp(found.try_get(6).map_err(failure)?),
                )
            });
            Ok(window.page(records.collect::<Result<_, _>>()?))
        })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move {
            let (table, limit) = (&self.shared.table, limit.min(i32::MAX as usize));
            let [done, open] = ["NOT NULL", "NULL"].map(|state| {
                format!(
                    "SELECT ctid FROM {table} WHERE result IS {state} AND expires_at <= {NOW} \
                     ORDER BY expires_at LIMIT {limit} FOR UPDATE SKIP LOCKED"
                )
            });
            let script = format!(
                "{HOUSEKEEPING} WITH done AS ({done}), open AS ({open}), gone AS (DELETE FROM {table} \
                 WHERE ctid = ANY (ARRAY(TABLE open UNION ALL TABLE done LIMIT {limit})) RETURNING 1) \
                 SELECT count(*) FROM gone"
            );
            let rows = self.shared.held.fetch(script).await?;
            let count: Option<i64> = rows.first().map(|row| row.try_get(0)).transpose().map_err(failure)?;
            Ok(count.and_then(|count| count.try_into().ok()).unwrap_or(0))
        })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async move {
            let script = format!(
                "SELECT current_setting('server_version'), current_setting('fsync'), \
                 current_setting('synchronous_commit'), relpersistence = 'p' FROM pg_class WHERE oid = '{}'::regclass",
                self.shared.table
            );
            let rows = self.shared.held.fetch(script).await?;
            let settings = rows.first().ok_or(sqlx::Error::RowNotFound).and_then(FromRow::from_row);
            let (version, fsync, commit, logged): (String, String, String, bool) =
                settings.map_err(failure)?;
            let raised =
                if commit == "off" { ", which the leased mode turns on for its own commits" } else { "" };
            let unlogged = if logged { "" } else { "; the table is unlogged" };
            let detail = format!(
                "PostgreSQL {version} with fsync={fsync} and synchronous_commit={commit}{raised}{unlogged}"
            );
            Ok(Durability { durable: fsync == "on" && logged, detail })
        })
    }

    fn location(&self) -> String {
        self.shared.location.clone()
    }

    fn capacity(&self) -> Capacity {
        // Each write in flight takes a slot in the server's lock table, which all instances share.
        Capacity { lanes: 2, batch: 256, ..Capacity::default() }
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PostgresStore").field(&self.shared.location).finish()
    }
}
