//! The transactional mode on SQLite, where a transaction that writes has the database to itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use onceward::store::{BoxFuture, Op, RecordId, Reply, Rivals, StoreError, StoreErrorKind, Write};
use sqlx::sqlite::{SqliteConnectOptions, SqliteTransactionManager};
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow, QueryBuilder, Row as _, Sqlite, SqliteConnection};
use sqlx_core::transaction::{TransactionManager, rollback_ansi_transaction_sql};

use super::file::BUSY_TIMEOUT;
use super::lock;
use super::store::{SqliteStore, location};
use crate::common::batch::Batch;
use crate::common::row::{self, COLUMNS, Row};
use crate::transaction::dialect::{DialectOps, Isolation};
use crate::transaction::locks::{LockTable, TxLocks};
use crate::transaction::savepoints::begin_script;

/// Rows in one statement, which may have 32,766 parameters.
const MAX_ROWS: usize = 1_000;
/// What a statement gets that names a missing table.
const SQLITE_ERROR: &str = "1";
const SQLITE_BUSY: i32 = 5;
const SQLITE_IOERR: i32 = 10;

/// A unit's place as the database's only writer.
#[derive(Default)]
#[allow(unreachable_pub, reason = "the sealed half of `Dialect` names it")]
pub struct State {
    permit: Option<tokio::sync::OwnedMutexGuard<()>>,
    /// How long the current claim has waited for the permit.
    queued: Duration,
}

crate::transaction::impl_dialect!(SqliteStore, Sqlite);

impl SqliteStore {
    async fn claim_chunk(
        &self,
        connection: &mut SqliteConnection,
        batch: &mut Batch<'_>,
        chunk: &[(usize, &Op)],
    ) -> Result<(), StoreError> {
        let (table, now) = (self.shared.table.quoted('"', ""), self.clock.now());
        let mut select = QueryBuilder::new(format!("SELECT {COLUMNS} FROM {table} WHERE id IN ("));
        let mut ids = select.separated(", ");
        chunk.iter().for_each(|(_, op)| _ = ids.push_bind(&op.id.0[..]));
        let mut stored = HashMap::new();
        for found in select.push(")").build().fetch_all(&mut *connection).await.map_err(Self::failure)? {
            let found = Row::from_row(&found).or_else(|_| found.try_get(0).map(|id| row::mistyped(id, now)));
            stored.extend([row::record(found.map_err(Self::failure)?, now)?]);
        }

        let mut writes = Vec::new();
        for (at, op) in chunk {
            if let (Some(_), Some(write)) = (batch.evaluate(*at, stored.get(&op.id), now), op.action.write())
            {
                batch.answer(*at, Reply::Applied);
                writes.push((op.id, write.record(now)));
            }
        }
        if !writes.is_empty() {
            let mut replace = QueryBuilder::new(format!("REPLACE INTO {table} ({COLUMNS}) "));
            replace.push_values(&writes, |mut values, (id, record)| {
                values.push_bind(&id.0[..]).push_bind(&record.owner.0[..]).push_bind(&record.head[..]);
                values.push_bind(record.result.as_deref());
                values.push_bind(record.lease_until.0).push_bind(record.expires_at.0);
            });
            replace.build().execute(connection).await.map_err(Self::failure)?;
        }
        Ok(())
    }
}

impl DialectOps<SqliteConnection> for SqliteStore {
    type State = State;

    const KEEPS_DEPTH_ON_ERROR: bool = true;
    // A leased batch can be waiting for the write lock.
    const READS_FIRST: bool = true;
    // SQLite's `COMMIT` fails by itself once the transaction is gone.
    const ALIVE_CHECK: &'static str = "SELECT 1";

    fn failure(error: sqlx::Error) -> StoreError {
        let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
        let kind = match (code.map(|extended| extended & 0xff), &error) {
            (_, sqlx::Error::ColumnDecode { .. }) => return row::malformed(error),
            // Either the snapshot is stale, or the lock stayed taken. Only a new transaction can mend the first.
            (Some(SQLITE_BUSY), _) => StoreErrorKind::Restart,
            (Some(SQLITE_IOERR) | None, _) => StoreErrorKind::Uncertain,
            _ => StoreErrorKind::NotApplied,
        };
        StoreError::new(kind, format!("SQLite: {error}")).with_source(error)
    }

    fn lock_table(&self) -> LockTable {
        self.shared.lock_table.clone()
    }

    fn location_through(&self, options: &SqliteConnectOptions) -> String {
        location(options.get_filename(), &self.shared.table)
    }

    async fn contains(&self, connection: &mut SqliteConnection, id: RecordId) -> Result<bool, StoreError> {
        let query = format!("SELECT 1 FROM {} WHERE id = x'{id}'", self.shared.table.quoted('"', ""));
        match connection.fetch_all(AssertSqlSafe(query)).await {
            Ok(rows) => Ok(!rows.is_empty()),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(SQLITE_ERROR) => {
                Err(StoreError::setup(format!("SQLite: {}", error.message())))
            }
            Err(error) => Err(Self::failure(error)),
        }
    }

    fn begin_statement(_: Option<Isolation>, eager: bool) -> String {
        if eager { "BEGIN IMMEDIATE" } else { "BEGIN" }.into()
    }

    fn execute(connection: &mut SqliteConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn send(connection: &mut SqliteConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        // The connection's thread gives a script up as soon as nobody waits for it.
        Self::execute(connection, script)
    }

    fn flush(connection: &mut SqliteConnection) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.ping())
    }

    fn prepare_unwind(connection: &mut SqliteConnection, depth: usize) {
        // The connection's own thread answers, so this waits only for a running statement and for the rollback.
        _ = pollster::block_on(connection.ping());
        let count = SqliteTransactionManager::get_transaction_depth(connection);
        if count > depth {
            // This makes the released level anew. If the transaction is gone, the rollback fails before a savepoint begins another.
            let script =
                format!("{}; {}", rollback_ansi_transaction_sql(depth).as_str(), begin_script(depth..count));
            _ = pollster::block_on(Self::execute(connection, script));
        }
    }

    fn release_savepoint(
        connection: &mut SqliteConnection,
        _: usize,
        lent: bool,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        let release = SqliteTransactionManager::commit(connection);
        // The connection's thread is idle, and a release writes nothing, so this blocks for one hand-over.
        Box::pin(async move { if lent { release.await } else { pollster::block_on(release) } })
    }

    async fn precheck(
        &self,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        locks: &mut TxLocks<State>,
        begins: bool,
    ) -> Result<(), StoreError> {
        let has_ops = !batch.is_answered();
        if has_ops {
            self.replay_committed(batch).await?;
        }
        if !batch.is_answered() {
            self.check_before_claiming()?;
        }
        for (at, op) in batch.pending() {
            if !locks.try_lock(op.id) && rivals == Rivals::Report {
                batch.answer(at, Reply::Locked);
            }
        }
        if begins && !(has_ops && batch.is_answered()) {
            // SQLite's own waiting sleeps and is not fair, so this process's writers queue here.
            let limit = match rivals {
                Rivals::Await(wait) if has_ops => Some(wait),
                _ => None,
            };
            let (started, permit) = (Instant::now(), self.shared.write_queue.clone().lock_owned());
            locks.state.permit = tokio::time::timeout(limit.unwrap_or(BUSY_TIMEOUT), permit).await.ok();
            locks.state.queued = started.elapsed();
            if locks.state.permit.is_none() && limit.is_none() {
                return Err(StoreError::not_applied(
                    "another transaction holds the SQLite database's write lock",
                ));
            } else if locks.state.permit.is_none() {
                batch.answer_pending(Reply::Locked);
            }
        }
        Ok(())
    }

    async fn claim(
        &self,
        connection: &mut SqliteConnection,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        locks: &mut TxLocks<State>,
    ) -> Result<(), StoreError> {
        // It writes nothing. A transaction that writes before it reads can wait for the lock.
        let write = format!("DELETE FROM {} WHERE 0", self.shared.table.quoted('"', ""));
        if let Rivals::Await(wait) = rivals {
            let wait = wait.saturating_sub(std::mem::take(&mut locks.state.queued));
            if !lock::take(connection, &write, wait).await.map_err(Self::failure)? {
                return Ok(());
            }
        } else if locks.state.permit.is_none() {
            Self::execute(connection, write).await.map_err(Self::failure)?;
        }
        for chunk in batch.pending().chunks(MAX_ROWS) {
            self.claim_chunk(connection, batch, chunk).await?;
        }
        Ok(())
    }

    async fn complete(
        &self,
        connection: &mut SqliteConnection,
        id: RecordId,
        write: &Write,
    ) -> Result<bool, StoreError> {
        let (table, record) = (self.shared.table.quoted('"', ""), write.record(self.clock.now()));
        let update = sqlx::query(AssertSqlSafe(format!(
                "UPDATE {table} SET head = ?, result = ?, lease_until = ?, expires_at = ? WHERE id = ? AND owner = ?"
            )))
            .bind(&record.head[..])
            .bind(record.result.as_deref())
            .bind(record.lease_until.0)
            .bind(record.expires_at.0)
            .bind(&id.0[..])
            .bind(&record.owner.0[..]);
        Ok(update.execute(connection).await.map_err(Self::failure)?.rows_affected() == 1)
    }
}
