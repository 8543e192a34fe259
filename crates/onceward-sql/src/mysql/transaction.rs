//! The transactional mode on MySQL.
//!
//! Committed records are read on the store's own connections. In the application's transaction that read would see a
//! stale snapshot, or at SERIALIZABLE lock the gap around a missing id. Claims are text, because a connection
//! does not survive being cancelled while it prepares a statement. The completion is bound, because sqlx logs text.

use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use onceward::store::{Action, BoxFuture, Op, RecordId, Reply, Rivals, StoreError, Write};
use sqlx::mysql::{MySqlConnectOptions, MySqlRow, MySqlTransactionManager};
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection, SqlSafeStr, SqlStr};
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql};

use super::optimistic::{IMPATIENT, is_surprise};
use super::plan::Plan;
use super::script::{NOW, Script, Seen, all_were_free, check_size, insert_into, push_new_row};
use super::{LOCK_WAIT_TIMEOUT, MysqlStore, TRANSACTION_GONE, error_number, failure, location};
use crate::batch::Batch;
use crate::row::millis;
use crate::transaction::{Dialect, Hold, Isolation, Steps};

const RESTORE_WAIT: &str = "SET innodb_lock_wait_timeout = @onceward_wait";
const RESTORE_AUTOCOMMIT: &str = "SET autocommit = @onceward_autocommit";

/// Limits the wait for a lock. The setting is in whole seconds. MariaDB takes zero, but would then give up on any lock
/// of a moment.
fn limit_wait(wait: Duration) -> String {
    let seconds = wait.as_secs().clamp(1, 100_000_000);
    format!("SET @onceward_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {seconds}")
}

/// With autocommit, what an operation writes after a deadlock would stand without its record.
fn begin(isolation: Option<Isolation>) -> String {
    let level = isolation.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {level}; "));
    format!(
        "SET @onceward_autocommit = @@autocommit, autocommit = 0; {}START TRANSACTION",
        level.unwrap_or_default()
    )
}

pub(super) fn completion(table: &str) -> String {
    format!(
        "UPDATE {table} SET head = ?, result = ?, done = ?, lease_until = {NOW} + ?, expires_at = {NOW} + ? \
         WHERE id = ? AND owner = ?"
    )
}

pub(super) fn completion_with_commit(table: &str) -> String {
    format!(
        "BEGIN NOT ATOMIC {}; IF ROW_COUNT() = 1 THEN COMMIT; {RESTORE_AUTOCOMMIT}; ELSE SIGNAL SQLSTATE '40001' \
         SET MYSQL_ERRNO = {TRANSACTION_GONE}, MESSAGE_TEXT = 'this transaction was rolled back: run it again'; END IF; END",
        completion(table)
    )
}

impl Dialect for MysqlStore {
    type Db = MySql;
}

impl MysqlStore {
    /// Answers what the committed records and this process's other units decide.
    async fn look_first(
        &self,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        hold: &mut Hold,
    ) -> Result<(), StoreError> {
        let pending = batch.pending();
        if pending.is_empty() {
            return Ok(());
        }
        let mut loan = self.shared.held.take().await?;
        let seen = self.look(&mut loan.connection, &pending).await;
        let seen = loan.finish(seen)?;
        for (at, op) in pending {
            // The uncommitted write may be this transaction's own, which only a read in it can tell.
            let stored = seen.records.get(&op.id);
            let outdated = seen.uncommitted(&op.id).is_some() && stored.is_none_or(|record| record.lapsed());
            if !outdated && batch.judge(at, stored, seen.now).is_none() {
                continue;
            }
            if !hold.take(&self.shared.holders, op.id) && rivals == Rivals::Report {
                batch.answer(at, Reply::Locked);
            }
        }
        self.shared.forecast.note(!seen.records.is_empty() || !seen.writers.is_empty());
        hold.seen = Some(seen);
        Ok(())
    }

    /// The claim of a batch that has no other, unless it carries a result.
    fn lone_claim<'a>(batch: &Batch<'a>) -> Option<(usize, RecordId, &'a Write)> {
        let [(at, Op { id, action: Action::Claim(write) })] = batch.pending()[..] else { return None };
        write.result.is_none().then_some((at, *id, write))
    }

    /// A lone claim of a key that looked free, or that is expected to be, is a plain insert whose success is its answer.
    async fn begin_with_insert(
        &self,
        connection: &mut MySqlConnection,
        isolation: Option<Isolation>,
        batch: &mut Batch<'_>,
        hold: &mut Hold,
    ) -> Result<bool, StoreError> {
        let is_free = |id| hold.seen.as_ref().is_none_or(|seen| seen.shows_no_trace_of(id));
        let Some((at, id, write)) = Self::lone_claim(batch).filter(|(_, id, _)| is_free(*id)) else {
            return Ok(false);
        };
        let (before, after) = if self.shared.is_mariadb {
            (IMPATIENT.into(), String::new())
        } else {
            (limit_wait(Duration::ZERO) + "; ", format!("; {RESTORE_WAIT}"))
        };
        let mut script = format!("{}; {before}{}", begin(isolation), insert_into(&self.shared.table));
        push_new_row(&mut script, &id, write, true);
        let script = AssertSqlSafe(script + &after).into_sql_str();
        let error = match MySqlTransactionManager::begin(connection, Some(script)).await {
            Ok(()) => {
                batch.answer(at, Reply::Applied);
                return Ok(true);
            }
            Err(error) if is_surprise(&error) => error,
            Err(error) => return Err(failure(error)),
        };
        Self::execute(connection, format!("ROLLBACK; {RESTORE_AUTOCOMMIT}{after}")).await.map_err(failure)?;
        if self.shared.is_mariadb {
            self.look_first(batch, Rivals::Report, hold).await?;
        } else if error_number(&error) == Some(LOCK_WAIT_TIMEOUT) {
            batch.answer(at, Reply::Locked);
        }
        Ok(false)
    }

    /// Runs one of the two completions, and gives its count of rows.
    async fn run_completion(
        &self,
        connection: &mut MySqlConnection,
        statement: &SqlStr,
        id: RecordId,
        write: &Write,
    ) -> Result<u64, StoreError> {
        check_size(write.size(), self.shared.max_allowed_packet).map_err(failure)?;
        let update = sqlx::query(statement.clone())
            .bind(&write.head[..])
            .bind(write.result.as_deref())
            .bind(write.result.is_some())
            .bind(millis(write.lease))
            .bind(millis(write.lease) + millis(write.keep))
            .bind(&id.0[..])
            .bind(&write.owner.0[..]);
        Ok(update.execute(connection).await.map_err(failure)?.rows_affected())
    }

    async fn claim_pending(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        seen: Seen,
    ) -> Result<(), StoreError> {
        let (mut plan, reports) = (Plan::default(), rivals == Rivals::Report);
        for (at, op) in batch.pending() {
            plan.add(at, op, !(reports && seen.uncommitted(&op.id).is_some()), &seen);
        }
        if plan.only_inserts() {
            // A locking read of many new rows can lock the gaps between them too, and so stall other keys.
            let insert = |script: &mut Script<'_>| _ = script.insert_noting_duplicates(plan.inserts(), true);
            let Some(rows) = self.lock(connection, rivals, insert).await? else { return Ok(()) };
            if all_were_free(rows.first()) {
                batch.pending().into_iter().for_each(|(at, _)| batch.answer(at, Reply::Applied));
                return Ok(());
            }
        }
        let locking = if reports { "FOR UPDATE SKIP LOCKED" } else { "FOR UPDATE" };
        let Some(rows) = self.lock(connection, rivals, |script| plan.lock(script, locking)).await? else {
            return Ok(());
        };
        let locked = Seen::from_rows(rows)?;
        let writes = plan.judge(batch, &seen, &locked, false);
        self.script().overwrite(&writes.overwrites, true).run(connection).await.map_err(failure)?;
        writes.answer(batch);
        if !reports {
            // No row was skipped, so what is left are takeovers of records that are gone.
            batch.pending().into_iter().for_each(|(at, _)| batch.answer(at, Reply::Refused));
        }
        Ok(())
    }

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

impl Steps<MySqlConnection> for MysqlStore {
    // After a deadlock the transaction is gone with its savepoints, and `COMMIT` would succeed.
    const PROBE: &'static str = "RELEASE SAVEPOINT onceward";
    const RESTORE: Option<&'static str> = Some(RESTORE_AUTOCOMMIT);

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn location_through(&self, options: &MySqlConnectOptions) -> String {
        location(options, &self.shared.unquoted_table)
    }

    fn contains<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        id: RecordId,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        let query = format!("SELECT 1 FROM {} WHERE id = x'{id}'", self.shared.table);
        Box::pin(async { Ok(!connection.fetch_all(AssertSqlSafe(query)).await.map_err(failure)?.is_empty()) })
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        begin(isolation) + "; SAVEPOINT onceward"
    }

    fn execute(connection: &mut MySqlConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn keep(connection: &mut MySqlConnection, depth: usize, lent: bool) -> BoxFuture<'_, sqlx::Result<()>> {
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

    fn screen<'a>(
        &'a self,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
        begins: bool,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        let may_skip_look = begins
            && rivals == Rivals::Report
            && self.shared.is_mariadb
            && self.shared.forecast.expects_new_keys();
        // Of a crowd of duplicates, only the one that gets the hold queues for a pooled connection.
        if may_skip_look
            && Self::lone_claim(batch).is_some_and(|(_, id, _)| hold.take(&self.shared.holders, id))
        {
            hold.seen = None;
            return Box::pin(async { Ok(()) });
        }
        Box::pin(self.look_first(batch, rivals, hold))
    }

    fn begin_claiming<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        isolation: Option<Isolation>,
        batch: &'a mut Batch<'_>,
        hold: &'a mut Hold,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(self.begin_with_insert(connection, isolation, batch, hold))
    }

    fn claim<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(self.claim_pending(connection, batch, rivals, hold.seen.take().unwrap_or_default()))
    }

    fn complete<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        id: RecordId,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(self.run_completion(connection, &self.shared.completion, id, write).map_ok(|rows| rows == 1))
    }

    fn complete_and_commit<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        id: RecordId,
        write: &'a Write,
    ) -> Option<BoxFuture<'a, Result<(), StoreError>>> {
        let commit = self.shared.is_mariadb.then_some(&self.shared.commit)?;
        Some(Box::pin(self.run_completion(connection, commit, id, write).map_ok(drop)))
    }
}
