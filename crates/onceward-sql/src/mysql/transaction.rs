//! The transactional mode on MySQL.
//!
//! Committed records are read on the store's own connections. In the application's transaction that read would see a
//! stale snapshot, or at SERIALIZABLE lock the gap around a missing id. Statements are text, because a connection
//! does not survive being cancelled while it prepares one.

use std::time::Duration;

use onceward::store::{BoxFuture, RecordId, Reply, Rivals, StoreError, Write};
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection};

use super::plan::Plan;
use super::script::{NOW, Seen, literal};
use super::{LOCK_WAIT_TIMEOUT, MysqlStore, error_number, failure};
use crate::batch::Batch;
use crate::row::millis;
use crate::transaction::{Dialect, Hold, Isolation, Steps};

const RESTORE_WAIT: &str = "SET innodb_lock_wait_timeout = @onceward_wait";

impl Dialect for MysqlStore {
    type Db = MySql;
}

impl MysqlStore {
    async fn claim_pending(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        hold: &mut Hold,
    ) -> Result<(), StoreError> {
        let pending = batch.pending();
        let mut loan = self.shared.held.take().await?;
        let seen = self.look(&mut loan.connection, &pending).await;
        let seen = loan.finish(seen)?;

        let (mut plan, reports) = (Plan::default(), rivals == Rivals::Report);
        for (at, op) in pending {
            // The uncommitted write may be this transaction's own, which only a read in it can tell.
            let (stored, uncommitted) = (seen.records.get(&op.id), seen.uncommitted(&op.id).is_some());
            let outdated = uncommitted && stored.is_none_or(|record| record.lapsed());
            if !outdated && batch.judge(at, stored, seen.now).is_none() {
                continue;
            }
            if !hold.take(&self.shared.holders, op.id) && reports {
                batch.answer(at, Reply::Locked);
            } else {
                plan.add(at, op, !(uncommitted && reports), &seen);
            }
        }
        if plan.len() == 0 {
            return Ok(());
        }
        let Some(locked) = self.lock(connection, &plan, rivals).await? else { return Ok(()) };
        let writes = plan.judge(batch, &seen, &locked);
        self.script().overwrite(&writes.overwrites, true).run(connection).await.map_err(failure)?;
        writes.answer(batch);
        if !reports {
            // No row was skipped, so what is left are takeovers of records that are gone.
            batch.pending().into_iter().for_each(|(at, _)| batch.answer(at, Reply::Refused));
        }
        Ok(())
    }

    /// Gives the locked rows, or none if the wait ran out and nothing was written.
    async fn lock(
        &self,
        connection: &mut MySqlConnection,
        plan: &Plan<'_>,
        rivals: Rivals,
    ) -> Result<Option<Seen>, StoreError> {
        let (wait, locking) = match rivals {
            Rivals::Report => (Duration::ZERO, "FOR UPDATE SKIP LOCKED"),
            Rivals::Await(wait) => (wait, "FOR UPDATE"),
        };
        // The setting is in whole seconds. MariaDB takes zero, but would then give up on any lock of a moment.
        let seconds = wait.as_secs().clamp(1, 100_000_000);
        let mut script = self.script();
        script.push(&format!(
            "SET @onceward_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = {seconds}"
        ));
        plan.lock(&mut script, true, locking);
        let error = match script.push(RESTORE_WAIT).run(connection).await {
            Ok(rows) => return Seen::from_rows(rows).map(Some),
            Err(error) => error,
        };
        if error_number(&error).is_some() {
            connection.execute(RESTORE_WAIT).await.map_err(failure)?;
        }
        // With more than one operation, an earlier statement may have inserted rows.
        if error_number(&error) == Some(LOCK_WAIT_TIMEOUT) && plan.len() == 1 {
            Ok(None)
        } else {
            Err(failure(error))
        }
    }
}

impl Steps<MySqlConnection> for MysqlStore {
    // After a deadlock the transaction is gone with its savepoints, and `COMMIT` would succeed.
    const PROBE: &'static str = "RELEASE SAVEPOINT onceward";

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        let level = isolation.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {level}; "));
        format!("{}START TRANSACTION; SAVEPOINT onceward", level.unwrap_or_default())
    }

    fn execute(connection: &mut MySqlConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn claim<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(self.claim_pending(connection, batch, rivals, hold))
    }

    fn complete<'a>(
        &'a self,
        connection: &'a mut MySqlConnection,
        id: RecordId,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(async move {
            let (table, lease, keep) = (&self.shared.table, millis(write.lease), millis(write.keep));
            let (id, owner, head) = (literal(&id.0), literal(&write.owner.0), literal(&write.head));
            let (result, done) =
                (write.result.as_deref().map_or("NULL".into(), literal), write.result.is_some());
            let mut script = self.script();
            script.push(&format!(
                "UPDATE {table} SET head = {head}, result = {result}, done = {done}, lease_until = {NOW} + {lease}, \
                 expires_at = {NOW} + {lease} + {keep} WHERE id = {id} AND owner = {owner}"
            ));
            script.push(&format!("SELECT 1 FROM {table} WHERE id = {id} AND owner = {owner} FOR UPDATE"));
            Ok(!script.run(connection).await.map_err(failure)?.is_empty())
        })
    }
}
