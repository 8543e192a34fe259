//! The transactional mode on PostgreSQL.

use futures_util::FutureExt;
use onceward::store::{Action, BoxFuture, Op, RecordId, Reply, Rivals, Store, StoreError, Write};
use sqlx::postgres::{PgConnectOptions, PgTransactionManager};
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres};
use sqlx_core::transaction::{TransactionManager, commit_ansi_transaction_sql};

use super::call::{Mode, ROUNDS, Round, SHORT_WAIT};
use super::error::{sqlx_failure as failure, stray_reply};
use super::housekeeping::NOW;
use super::{PostgresStore, location};
use crate::Table;
use crate::batch::Batch;
use crate::row::{COLUMNS, millis};
use crate::transaction::{Dialect, Hold, Isolation, Steps};

/// An upsert, because an `UPDATE` would read the index, and at SERIALIZABLE conflict with the claims of its neighbours.
/// A transaction with no id is not the one that made the claim, and writes nothing. It names its table for the reason
/// that a batch does.
pub(super) fn completion(table: &Table) -> String {
    let table = table.quoted('"', "");
    format!(
        "INSERT INTO {table} AS r ({COLUMNS}) SELECT $1, $2, $3, $4, {NOW} + $5, {NOW} + $5 + $6 \
         WHERE pg_current_xact_id_if_assigned() IS NOT NULL \
         ON CONFLICT (id) DO UPDATE SET head = excluded.head, result = excluded.result, \
         lease_until = excluded.lease_until, expires_at = excluded.expires_at WHERE r.owner = excluded.owner \
         RETURNING '{table}'::text"
    )
}

impl Dialect for PostgresStore {
    type Db = Postgres;
}

impl PostgresStore {
    /// Reads the unfinished records again outside the transaction, whose snapshot may not show that their leases were
    /// renewed or completed.
    async fn refresh(&self, connection: &mut PgConnection, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        let unfinished = batch.unfinished();
        if unfinished.is_empty() {
            return Ok(());
        }
        let reads: Vec<_> =
            unfinished.iter().map(|(_, id, _)| Op { id: *id, action: Action::Read }).collect();
        for ((at, id, seen), reply) in unfinished.into_iter().zip(self.apply(&reads).await?) {
            let serves = matches!(&reply, Reply::Found(record) if record.version() == seen
                || record.result.is_some()
                || (record.owner == seen.owner && !record.lapsed()));
            if !serves {
                // A snapshot that is stale can never write this row, and here gets its serialization failure.
                let lock = format!(
                    "SELECT FROM {} WHERE id = decode('{id}', 'hex') FOR SHARE SKIP LOCKED",
                    self.shared.table
                );
                Self::execute(connection, lock).await.map_err(failure)?;
            }
            batch.answer(at, if serves { reply } else { Reply::Locked });
        }
        Ok(())
    }
}

impl Steps<PgConnection> for PostgresStore {
    const DOUBLES_SAVEPOINT: bool = true;
    // `COMMIT` reports success when it rolls an aborted transaction back.
    const PROBE: &'static str = "SAVEPOINT onceward";

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn location_through(&self, options: &PgConnectOptions) -> String {
        location([options], &self.shared.unquoted_table)
    }

    fn contains<'a>(
        &'a self,
        connection: &'a mut PgConnection,
        id: RecordId,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        let query = format!("SELECT 1 FROM {} WHERE id = decode('{id}', 'hex')", self.shared.table);
        Box::pin(async { Ok(!connection.fetch_all(AssertSqlSafe(query)).await.map_err(failure)?.is_empty()) })
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        isolation.map_or("BEGIN".into(), |level| format!("BEGIN ISOLATION LEVEL {level}"))
    }

    fn execute(connection: &mut PgConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn keep(connection: &mut PgConnection, depth: usize, _: bool) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async move {
            // If this is dropped once the inner savepoint is released, the rollback finds the outer one.
            PgTransactionManager::commit(connection).await?;
            // One poll sends it, and the connection's next use reads the reply.
            connection.execute(commit_ansi_transaction_sql(depth)).now_or_never().transpose().map(drop)
        })
    }

    fn claim<'a>(
        &'a self,
        connection: &'a mut PgConnection,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        _: &'a mut Hold,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        let mode = match rivals {
            Rivals::Report => Mode("report", SHORT_WAIT),
            Rivals::Await(wait) => Mode("await", wait),
        };
        Box::pin(async move {
            for number in 0..ROUNDS {
                if !batch.is_answered() {
                    let round = Round::new(&self.shared.function, batch, mode, number == 0);
                    let answers = round.send_in(connection).await?;
                    round.settle(answers, batch)?;
                }
            }
            self.refresh(connection, batch).await
        })
    }

    fn complete<'a>(
        &'a self,
        connection: &'a mut PgConnection,
        id: RecordId,
        write: &'a Write,
    ) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(async move {
            let upsert = sqlx::query_scalar::<_, String>(self.shared.completion.clone())
                .bind(&id.0[..])
                .bind(&write.owner.0[..])
                .bind(&write.head[..])
                .bind(write.result.as_deref())
                .bind(millis(write.lease))
                .bind(millis(write.keep));
            match &upsert.fetch_all(connection).await.map_err(failure)?[..] {
                [] => Ok(false),
                [table] if *table == self.shared.table => Ok(true),
                _ => Err(stray_reply()),
            }
        })
    }
}
