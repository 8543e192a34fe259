//! The transactional mode on MySQL.
//!
//! Committed records are read on the store's own connections. In the application's transaction that read would see a
//! stale snapshot, or at SERIALIZABLE lock the gap around a missing id. Claims are text, because a connection
//! does not survive being cancelled while it prepares a statement. The completion is bound, because sqlx logs text.

use std::time::Duration;

use futures_util::FutureExt;
use onceward::store::{BoxFuture, Record, RecordId, Reply, Rivals, StoreError, Write};
use sqlx::mysql::{MySqlConnectOptions, MySqlRow, MySqlTransactionManager};
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection};
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql};

use super::error::{LOCK_WAIT_TIMEOUT, error_number, failure};
use super::script::{Script, Snapshot, all_were_free, check_size};
use super::store::{MysqlStore, location};
use super::writes::{PendingWrites, RowChanges};
use crate::common::batch::Batch;
use crate::common::server::millis;
use crate::transaction::dialect::{DialectOps, Isolation};
use crate::transaction::locks::{LockTable, TxLocks};
use crate::transaction::savepoints::guard_savepoint;

const RESTORE_WAIT: &str = "SET innodb_lock_wait_timeout = @onceward_wait";
const RESTORE_AUTOCOMMIT: &str = "SET autocommit = @onceward_autocommit";

/// Limits the wait for a lock. The setting is in whole seconds. MariaDB takes zero, but would then give up on any lock
/// of a moment.
fn limit_wait(wait: Duration) -> String {
    let seconds = wait.as_secs().clamp(1, 100_000_000);
    format!("SET @onceward_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {seconds}")
}

crate::transaction::impl_dialect!(MysqlStore, MySql);

impl MysqlStore {
    /// Runs statements that take locks. It gives their rows, or none if the wait ran out and nothing was written.
    async fn lock(
        &self,
        connection: &mut MySqlConnection,
        rivals: Rivals,
        statements: impl FnOnce(&mut Script<'_>),
    ) -> Result<Option<Vec<MySqlRow>>, StoreError> {
        let wait = if let Rivals::Await(wait) = rivals { wait } else { Duration::ZERO };
        let mut script = self.script();
        statements(script.push(&limit_wait(wait)).push("SAVEPOINT onceward_claim"));
        let error = match script.push(RESTORE_WAIT).run(connection).await {
            Ok(rows) => return Ok(Some(rows)),
            Err(error) => error,
        };
        match error_number(&error) {
            Some(LOCK_WAIT_TIMEOUT) => {
                // An earlier statement may have inserted rows.
                script.push(RESTORE_WAIT).push("ROLLBACK TO SAVEPOINT onceward_claim");
                return script.run(connection).await.map(|_| None).map_err(failure);
            }
            Some(_) => _ = connection.execute(RESTORE_WAIT).await.map_err(failure)?,
            None => {}
        }
        Err(failure(error))
    }
}

impl DialectOps<MySqlConnection> for MysqlStore {
    /// What `precheck` read, for the claim that follows it.
    type State = Snapshot;

    const READS_FIRST: bool = true;
    // After a deadlock the transaction is gone with its savepoints, and `COMMIT` would succeed.
    const ALIVE_CHECK: &'static str = "RELEASE SAVEPOINT onceward";
    const RESTORE: Option<&'static str> = Some(RESTORE_AUTOCOMMIT);

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn lock_table(&self) -> LockTable {
        self.shared.lock_table.clone()
    }

    fn location_through(&self, options: &MySqlConnectOptions) -> String {
        location(options, &self.shared.unquoted_table)
    }

    async fn contains(&self, connection: &mut MySqlConnection, id: RecordId) -> Result<bool, StoreError> {
        let query = format!("SELECT 1 FROM {} WHERE id = x'{id}'", self.shared.table);
        Ok(!connection.fetch_all(AssertSqlSafe(query)).await.map_err(failure)?.is_empty())
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        let level = isolation.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {level}; "));
        // With autocommit, what an operation writes after a deadlock would stand without its record.
        format!(
            "SET @onceward_autocommit = @@autocommit, autocommit = 0; {}START TRANSACTION; SAVEPOINT onceward",
            level.unwrap_or_default()
        )
    }

    fn execute(connection: &mut MySqlConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn release_savepoint(
        connection: &mut MySqlConnection,
        depth: usize,
        lent: bool,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        // A cancelled release would leave sqlx counting a savepoint that is gone. So the savepoint is moved to the end,
        // and sqlx's count goes down with no await, as it is rolled back to.
        let (release, again) = (commit_ansi_transaction_sql(depth), begin_ansi_transaction_sql(depth - 1));
        Box::pin(async move {
            if lent {
                // The release fails if a deadlock in the operation has ended the transaction.
                Self::execute(connection, format!("{}; {}", release.as_str(), again.as_str())).await?;
            } else {
                // One poll sends it, and the connection's next use reads the reply.
                connection.execute(again).now_or_never().transpose()?;
            }
            MySqlTransactionManager::start_rollback(connection);
            Ok(())
        })
    }

    /// Answers what the committed records and this process's other units decide.
    async fn precheck(
        &self,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        locks: &mut TxLocks<Snapshot>,
        _: bool,
    ) -> Result<(), StoreError> {
        let pending = batch.pending();
        if pending.is_empty() {
            return Ok(());
        }
        let mut pooled = self.shared.pool.acquire().await?;
        let seen = self.script().snapshot(pooled.connection(), &pending).await;
        let seen = pooled.finish(seen)?;
        for (at, op) in pending {
            // The uncommitted write may be this transaction's own, which only a read in it can tell.
            let stored = seen.records.get(&op.id);
            let outdated = seen.uncommitted(&op.id).is_some() && stored.is_none_or(|record| record.lapsed());
            if !outdated && batch.evaluate(at, stored, seen.now).is_none() {
                continue;
            }
            if !locks.try_lock(op.id) && rivals == Rivals::Report {
                batch.answer(at, Reply::Locked);
            }
        }
        locks.state = seen;
        Ok(())
    }

    async fn claim(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        locks: &mut TxLocks<Snapshot>,
    ) -> Result<(), StoreError> {
        let seen = std::mem::take(&mut locks.state);
        let (mut writes, reports) = (PendingWrites::default(), rivals == Rivals::Report);
        for (at, op) in batch.pending() {
            writes.add(at, op, !(reports && seen.uncommitted(&op.id).is_some()), &seen);
        }
        if writes.inserts.len() == writes.ops.len() {
            // A locking read of many new rows can lock the gaps between them too, and so stall other keys.
            let guard = guard_savepoint(MySqlTransactionManager::get_transaction_depth(connection));
            let insert =
                |script: &mut Script<'_>| _ = script.insert_noting_duplicates(&writes.inserts).push(&guard);
            let Some(rows) = self.lock(connection, rivals, insert).await? else { return Ok(()) };
            if all_were_free(rows.first()) {
                locks.has_guard_savepoint = true;
                batch.answer_pending(Reply::Applied);
                return Ok(());
            }
        }
        let locking = if reports { "FOR UPDATE SKIP LOCKED" } else { "FOR UPDATE" };
        let ids: Vec<_> = writes.ops.iter().map(|(_, op)| op.id).collect();
        // Inserts come first, since at REPEATABLE READ a locking read of a missing id locks the gap around it.
        let lock = |script: &mut Script<'_>| {
            _ = script.insert(&writes.inserts, true).read(&ids, locking).read_time()
        };
        let Some(rows) = self.lock(connection, rivals, lock).await? else { return Ok(()) };
        let locked = Snapshot::from_rows(rows)?;
        let mut changes = RowChanges::default();
        for (at, op) in &writes.ops {
            // A row that `precheck` saw with this owner is from an earlier claim in this transaction.
            let is_new =
                |made: &Record| seen.writers.get(&op.id).is_none_or(|(owner, _)| *owner != made.owner);
            if writes.insert_of(&op.id).is_some_and(|made| locked.shows(&op.id, made) && is_new(made)) {
                batch.answer(*at, Reply::Applied);
            } else {
                changes.evaluate(batch, *at, op, &locked);
            }
        }
        self.script().overwrite(&changes.overwrites, true).run(connection).await.map_err(failure)?;
        changes.positions.into_iter().for_each(|(at, _)| batch.answer(at, Reply::Applied));
        if !reports {
            // No row was skipped, so what is left are takeovers of records that are gone.
            batch.answer_pending(Reply::Refused);
        }
        Ok(())
    }

    async fn complete(
        &self,
        connection: &mut MySqlConnection,
        id: RecordId,
        write: &Write,
    ) -> Result<bool, StoreError> {
        check_size(write.size(), self.shared.max_allowed_packet).map_err(failure)?;
        let update = sqlx::query(self.shared.completion.clone())
            .bind(&write.head[..])
            .bind(write.result.as_deref())
            .bind(write.result.is_some())
            .bind(millis(write.lease))
            .bind(millis(write.lease) + millis(write.keep))
            .bind(&id.0[..])
            .bind(&write.owner.0[..]);
        Ok(update.execute(connection).await.map_err(failure)?.rows_affected() == 1)
    }
}
