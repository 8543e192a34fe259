//! The transactional mode on SQLite, where a transaction that writes has the database to itself.

use std::collections::HashMap;
use std::time::Instant;

use onceward::store::{Action, BoxFuture, Op, RecordId, Reply, Rivals, StoreError, StoreErrorKind, Write};
use sqlx::sqlite::{SqliteConnectOptions, SqliteTransactionManager};
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow, QueryBuilder, Row as _, Sqlite, SqliteConnection};
use sqlx_core::transaction::{TransactionManager, rollback_ansi_transaction_sql};

use super::file::BUSY_TIMEOUT;
use super::{SqliteStore, location, lock};
use crate::batch::Batch;
use crate::row::{self, COLUMNS, Row};
use crate::transaction::{Dialect, Hold, Holders, Isolation, Steps, begin_script};

/// Rows in one statement, which may have 32,766 parameters.
const CHUNK: usize = 1_000;
/// What a statement gets that names a missing table.
const SQLITE_ERROR: &str = "1";
const SQLITE_BUSY: i32 = 5;
const SQLITE_IOERR: i32 = 10;

impl Dialect for SqliteStore {
    type Db = Sqlite;
}

impl SqliteStore {
    /// Answers the claims that a committed record decides, with no lock.
    pub(super) async fn replay_committed(&self, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        let pending = batch.pending();
        let reads = pending.iter().map(|(_, op)| Op { id: op.id, action: Action::Read }).collect();
        for ((at, op), reply) in pending.iter().zip(self.replay(reads).await?.unwrap_or_default()) {
            // The caller's transaction may have taken a lapsed record over.
            if matches!((&op.action, &reply), (Action::Claim(_), Reply::Found(record)) if !record.lapsed()) {
                batch.answer(*at, reply);
            }
        }
        Ok(())
    }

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
            if let (Some(_), Some(write)) = (batch.judge(*at, stored.get(&op.id), now), op.action.write()) {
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

impl Steps<SqliteConnection> for SqliteStore {
    const PINS_COUNT: bool = true;
    // A leased batch can be waiting for the write lock.
    const READS_FIRST: bool = true;
    // SQLite's `COMMIT` fails by itself once the transaction is gone.
    const PROBE: &'static str = "SELECT 1";

    fn failure(error: sqlx::Error) -> StoreError {
        let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
        let kind = match (code.map(|extended| extended & 0xff), &error) {
            (_, sqlx::Error::ColumnDecode { .. }) => return row::malformed(error),
            // Either the snapshot is stale, or the lock stayed taken. Only a new transaction can mend the first.
            (Some(SQLITE_BUSY), _) => StoreErrorKind::Restart,
            (Some(SQLITE_IOERR) | None, _) => StoreErrorKind::Uncertain,
            _ => StoreErrorKind::NotApplied,
        };
        StoreError::new(kind, format!("SQLite: {error}"))
    }

    fn holders(&self) -> Holders {
        self.shared.holders.clone()
    }

    fn location_through(&self, options: &SqliteConnectOptions) -> String {
        location(options.get_filename(), &self.shared.table)
    }

    fn contains<'a>(
        &'a self,
        connection: &'a mut SqliteConnection,
        id: RecordId,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        let query = format!("SELECT 1 FROM {} WHERE id = x'{id}'", self.shared.table.quoted('"', ""));
        Box::pin(async {
            match connection.fetch_all(AssertSqlSafe(query)).await {
                Ok(rows) => Ok(!rows.is_empty()),
                Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(SQLITE_ERROR) => {
                    Err(StoreError::setup(format!("SQLite: {}", error.message())))
                }
                Err(error) => Err(Self::failure(error)),
            }
        })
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

    fn settle(connection: &mut SqliteConnection) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.ping())
    }

    fn prepare_unwind(connection: &mut SqliteConnection, depth: usize) {
        // The connection's own thread answers, so this waits only for a running statement and for the rollback.
        _ = pollster::block_on(connection.ping());
        let count = SqliteTransactionManager::get_transaction_depth(connection);
        if count > depth {
            // This unpins the count. If the transaction is gone, the rollback fails before a savepoint begins another.
            let script =
                format!("{}; {}", rollback_ansi_transaction_sql(depth).as_str(), begin_script(depth..count));
            _ = pollster::block_on(Self::execute(connection, script));
        }
    }

    fn keep(connection: &mut SqliteConnection, _: usize, lent: bool) -> BoxFuture<'_, sqlx::Result<()>> {
        let release = SqliteTransactionManager::commit(connection);
        // The connection's thread is idle, and a release writes nothing, so this blocks for one hand-over.
        Box::pin(async move { if lent { release.await } else { pollster::block_on(release) } })
    }

    fn screen<'a>(
        &'a self,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
        begins: bool,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(async move {
            let has_ops = !batch.is_answered();
            if has_ops {
                self.replay_committed(batch).await?;
            }
            if !batch.is_answered() {
                self.check_before_claiming()?;
            }
            for (at, op) in batch.pending() {
                if !hold.take(op.id) && rivals == Rivals::Report {
                    batch.answer(at, Reply::Locked);
                }
            }
            if begins && !(has_ops && batch.is_answered()) {
                // SQLite's own waiting sleeps and is not fair, so this process's writers queue here.
                let patience = match rivals {
                    Rivals::Await(wait) if has_ops => Some(wait),
                    _ => None,
                };
                let (started, turn) = (Instant::now(), self.shared.turns.clone().lock_owned());
                hold.turn = tokio::time::timeout(patience.unwrap_or(BUSY_TIMEOUT), turn).await.ok();
                hold.queued = started.elapsed();
                if hold.turn.is_none() && patience.is_none() {
                    return Err(StoreError::not_applied(
                        "another transaction holds the SQLite database's write lock",
                    ));
                } else if hold.turn.is_none() {
                    batch.pending().into_iter().for_each(|(at, _)| batch.answer(at, Reply::Locked));
                }
            }
            Ok(())
        })
    }

    fn claim<'a>(
        &'a self,
        connection: &'a mut SqliteConnection,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(async move {
            // It writes nothing. A transaction that writes before it reads can wait for the lock.
            let write = format!("DELETE FROM {} WHERE 0", self.shared.table.quoted('"', ""));
            if let Rivals::Await(wait) = rivals {
                let wait = wait.saturating_sub(std::mem::take(&mut hold.queued));
                if !lock::take(connection, &write, wait).await.map_err(Self::failure)? {
                    return Ok(());
                }
            } else if hold.turn.is_none() {
                Self::execute(connection, write).await.map_err(Self::failure)?;
            }
            for chunk in batch.pending().chunks(CHUNK) {
                self.claim_chunk(connection, batch, chunk).await?;
            }
            Ok(())
        })
    }

    fn complete<'a>(
        &'a self,
        connection: &'a mut SqliteConnection,
        id: RecordId,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(async move {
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
        })
    }
}
