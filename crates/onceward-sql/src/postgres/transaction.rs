//! The transactional mode on PostgreSQL.

use futures_util::FutureExt;
use onceward::store::{Action, BoxFuture, Op, RecordId, Reply, Rivals, Store, StoreError, Write};
use sqlx::postgres::{PgConnectOptions, PgTransactionManager};
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres};
use sqlx_core::transaction::{TransactionManager, commit_ansi_transaction_sql};

use super::call::{MAX_ROUNDS, Mode, ROW_LOCK_TIMEOUT, Round};
use super::error::{mismatched_reply, sqlx_failure as failure};
use super::store::{PostgresStore, location};
use crate::common::batch::Batch;
use crate::common::server::millis;
use crate::transaction::dialect::{DialectOps, Isolation};
use crate::transaction::locks::TxLocks;

crate::transaction::impl_dialect!(PostgresStore, Postgres);

impl PostgresStore {
    /// Reads the unfinished records again outside the transaction, whose snapshot may not show that their leases were
    /// renewed or completed.
    async fn refresh(&self, connection: &mut PgConnection, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        let unfinished = Vec::from_iter(batch.answered().filter_map(|(at, op, reply)| match reply {
            Reply::Found(record) if record.result.is_none() => Some((at, op.id, record.version())),
            _ => None,
        }));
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

impl DialectOps<PgConnection> for PostgresStore {
    type State = ();

    const DOUBLES_SAVEPOINT: bool = true;
    // `COMMIT` reports success when it rolls an aborted transaction back.
    const ALIVE_CHECK: &'static str = "SAVEPOINT onceward";

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn location_through(&self, options: &PgConnectOptions) -> String {
        location([options], &self.shared.unquoted_table)
    }

    async fn contains(&self, connection: &mut PgConnection, id: RecordId) -> Result<bool, StoreError> {
        let query = format!("SELECT 1 FROM {} WHERE id = decode('{id}', 'hex')", self.shared.table);
        Ok(!connection.fetch_all(AssertSqlSafe(query)).await.map_err(failure)?.is_empty())
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        isolation.map_or("BEGIN".into(), |level| format!("BEGIN ISOLATION LEVEL {level}"))
    }

    fn execute(connection: &mut PgConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn release_savepoint(
        connection: &mut PgConnection,
        depth: usize,
        _: bool,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async move {
            // If this is dropped once the inner savepoint is released, the rollback finds the outer one.
            PgTransactionManager::commit(connection).await?;
            // One poll sends it, and the connection's next use reads the reply.
            connection.execute(commit_ansi_transaction_sql(depth)).now_or_never().transpose().map(drop)
        })
    }

    async fn claim(
        &self,
        connection: &mut PgConnection,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        _: &mut TxLocks<()>,
    ) -> Result<(), StoreError> {
        let mode = match rivals {
            Rivals::Report => Mode("report", ROW_LOCK_TIMEOUT),
            Rivals::Await(wait) => Mode("await", wait),
        };
        for number in 0..MAX_ROUNDS {
            if !batch.is_answered() {
                let round = Round::new(&self.shared.function, batch, mode, number == 0);
                let answers = round.send_in(connection).await?;
                round.resolve(answers, batch)?;
            }
        }
        self.refresh(connection, batch).await
    }

    async fn complete(
        &self,
        connection: &mut PgConnection,
        id: RecordId,
        write: &Write,
    ) -> Result<bool, StoreError> {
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
            _ => Err(mismatched_reply()),
        }
    }
}
