//! Connections that a store keeps for itself. sqlx's pool would cost two pings a batch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward::store::{StoreError, StoreErrorKind};
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Database, Executor, SqlSafeStr, SqlStr};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

/// Enough for an engine's lanes, a large write, a sweep and a scan. They are opened only as they are needed.
const MOST: usize = 8;
/// A connection that was idle for longer may have been closed, and is pinged before it carries a write.
const TRUSTED_IDLE: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(1);

type Options<DB> = <<DB as Database>::Connection as Connection>::Options;

pub(crate) struct Held<DB: Database> {
    options: Options<DB>,
    /// Runs on each new connection.
    setup: Option<&'static str>,
    failure: fn(sqlx::Error) -> StoreError,
    idle: Mutex<Vec<(DB::Connection, Instant)>>,
    permits: Semaphore,
}

/// A connection in use. Unless it is handed back it is closed, so none is reused in mid-conversation.
pub(crate) struct Loan<'a, DB: Database> {
    pub(crate) connection: DB::Connection,
    held: &'a Held<DB>,
    _permit: SemaphorePermit<'a>,
}

impl<DB: Database> Held<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    pub(crate) fn new(
        options: Options<DB>,
        setup: Option<&'static str>,
        failure: fn(sqlx::Error) -> StoreError,
    ) -> Self {
        // A statement's text can hold users' results.
        let options = options.disable_statement_logging();
        Self { options, setup, failure, idle: Mutex::default(), permits: Semaphore::new(MOST) }
    }

    pub(crate) async fn take(&self) -> Result<Loan<'_, DB>, StoreError> {
        let permit = self.permits.acquire().await.map_err(StoreError::not_applied)?;
        let connection = match self.reuse().await {
            Some(connection) => connection,
            None => self.connect().await.map_err(|error| match (self.failure)(error) {
                error if error.kind() == StoreErrorKind::Setup => error,
                error => StoreError::not_applied(error),
            })?,
        };
        Ok(Loan { connection, held: self, _permit: permit })
    }

    /// Runs a script on any connection, and gives its rows.
    pub(crate) async fn fetch(&self, script: String) -> Result<Vec<DB::Row>, StoreError> {
        let mut loan = self.take().await?;
        let rows = loan.connection.fetch_all(AssertSqlSafe(script)).await;
        loan.finish(rows.map_err(self.failure))
    }

    async fn reuse(&self) -> Option<DB::Connection> {
        let (mut connection, since) = self.idle.lock().pop()?;
        if since.elapsed() < TRUSTED_IDLE
            || matches!(timeout(PING_TIMEOUT, connection.ping()).await, Ok(Ok(())))
        {
            return Some(connection);
        }
        self.idle.lock().clear();
        None
    }

    async fn connect(&self) -> sqlx::Result<DB::Connection> {
        let mut connection = self.options.connect().await?;
        if let Some(setup) = self.setup {
            connection.execute(setup).await?;
        }
        Ok(connection)
    }
}

impl<DB: Database> Loan<'_, DB> {
    /// Hands the connection back after a success. After an error all are closed: the others lead to the same server,
    /// which may have restarted or become a replica.
    pub(crate) fn finish<T>(mut self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        if outcome.is_ok() {
            self.connection.shrink_buffers();
            self.held.idle.lock().push((self.connection, Instant::now()));
        } else {
            self.held.idle.lock().clear();
        }
        outcome
    }
}

/// A statement that is cheap to clone.
pub(crate) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(text)).into_sql_str()
}

/// A failure that is not the server's own word.
pub(crate) fn driver_failure(server: &str, error: sqlx::Error) -> StoreError {
    use sqlx::Error::*;
    let kind = match error {
        ColumnDecode { .. } => return crate::row::malformed(error),
        Configuration(_) | Tls(_) => StoreErrorKind::Setup,
        _ => StoreErrorKind::Uncertain,
    };
    StoreError::new(kind, format!("{server}: {error}"))
}

/// The error of a migration that the role may not run.
pub(crate) fn may_not_migrate(error: StoreError) -> StoreError {
    StoreError::setup(format!(
        "its schema is missing or out of date, and this role can't make it ({error}): \
         have the database's owner apply the output of `onceward migrate --print`"
    ))
}
