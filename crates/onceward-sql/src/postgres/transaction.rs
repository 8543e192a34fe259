//! The transactional mode on PostgreSQL.

use onceward::store::{Action, BoxFuture, Op, RecordId, Reply, Rivals, Store, StoreError, Write};
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, Row as _, SqlSafeStr, SqlStr};

use super::call::{self, Mode, ROUNDS, SHORT_WAIT};
use super::{NOW, PostgresStore, failure};
use crate::Table;
use crate::batch::Batch;
use crate::row::{COLUMNS, millis};
use crate::transaction::{Dialect, Hold, Isolation, Steps};

const LOCK_NOT_AVAILABLE: &str = "55P03";

/// Announces and inserts one record, as the function would at a fraction of its cost, and counts the rows that it
/// made. The wait for a row that nobody has announced is limited for this statement alone; naming
/// `before` in that setting makes it be read first.
pub(super) fn first_claim(table: &Table) -> SqlStr {
    let (table, wait) = (table.quoted('"', ""), SHORT_WAIT.as_millis());
    let statement = format!(
        "WITH before AS MATERIALIZED (SELECT current_setting('lock_timeout') AS wait), new AS (\
         INSERT INTO {table} ({COLUMNS}) SELECT $1, $2, $3, $4, {NOW} + $5, {NOW} + $5 + $6 FROM before \
         WHERE set_config('lock_timeout', '{wait}' || left(before.wait, 0), true) IS NOT NULL \
         AND pg_try_advisory_xact_lock($7 # '{table}'::regclass::oid::bigint) ON CONFLICT DO NOTHING RETURNING 1) \
         SELECT count(*), set_config('lock_timeout', (SELECT wait FROM before), true) FROM new"
    );
    AssertSqlSafe(std::sync::Arc::<str>::from(statement)).into_sql_str()
}

fn bind_record<'a>(statement: &SqlStr, id: &RecordId, write: &Write) -> Query<'a, Postgres, PgArguments> {
    let query = sqlx::query(statement.clone()).bind(&id.0[..]).bind(&write.owner.0[..]).bind(&write.head[..]);
    query.bind(write.result.as_deref()).bind(millis(write.lease)).bind(millis(write.keep))
}

/// An upsert, because an `UPDATE` would read the index, and at SERIALIZABLE conflict with the claims of its neighbours.
/// A transaction with no id is not the one that made the claim, and writes nothing.
pub(super) fn completion(table: &Table) -> SqlStr {
    let table = table.quoted('"', "");
    let statement = format!(
        "INSERT INTO {table} AS r ({COLUMNS}) SELECT $1, $2, $3, $4, {NOW} + $5, {NOW} + $5 + $6 \
         WHERE pg_current_xact_id_if_assigned() IS NOT NULL \
         ON CONFLICT (id) DO UPDATE SET head = excluded.head, result = excluded.result, \
         lease_until = excluded.lease_until, expires_at = excluded.expires_at WHERE r.owner = excluded.owner"
    );
    AssertSqlSafe(std::sync::Arc::<str>::from(statement)).into_sql_str()
}

impl Dialect for PostgresStore {
    type Db = Postgres;
}

impl PostgresStore {
    /// The usual start of an engine's transaction: one claim of a new key. Anything else stays pending.
    async fn claim_first(
        &self,
        connection: &mut PgConnection,
        batch: &mut Batch<'_>,
    ) -> Result<(), StoreError> {
        let [(at, Op { id, action: Action::Claim(write) })] = batch.pending()[..] else { return Ok(()) };
        let insert = bind_record(&self.shared.first_claim, id, write).bind(id.spread().cast_signed());
        match insert.fetch_one(connection).await.and_then(|row| row.try_get::<i64, _>(0)) {
            Ok(0) => {}
            Ok(_) => batch.answer(at, Reply::Applied),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(LOCK_NOT_AVAILABLE) => {
                batch.answer(at, Reply::Locked);
            }
            Err(error) => return Err(failure(error)),
        }
        Ok(())
    }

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
    // `COMMIT` reports success when it rolls an aborted transaction back.
    const PROBE: &'static str = "SAVEPOINT onceward";

    fn failure(error: sqlx::Error) -> StoreError {
        failure(error)
    }

    fn begin_statement(isolation: Option<Isolation>, _: bool) -> String {
        isolation.map_or("BEGIN".into(), |level| format!("BEGIN ISOLATION LEVEL {level}"))
    }

    fn execute(connection: &mut PgConnection, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { connection.execute(AssertSqlSafe(script)).await.map(drop) })
    }

    fn screen<'a>(
        &'a self,
        _: &'a mut Batch<'_>,
        _: Rivals,
        hold: &'a mut Hold,
        begins: bool,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        hold.begins = begins;
        Box::pin(async { Ok(()) })
    }

    fn claim<'a>(
        &'a self,
        connection: &'a mut PgConnection,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
    ) -> BoxFuture<'a, Result<(), StoreError>> {
        let mode = match rivals {
            Rivals::Report => Mode("report", SHORT_WAIT),
            Rivals::Await(wait) => Mode("await", wait),
        };
        Box::pin(async move {
            if hold.begins && rivals == Rivals::Report {
                self.claim_first(connection, batch).await?;
            }
            for round in 0..ROUNDS {
                if !batch.is_answered() {
                    call::round(connection, &self.shared.apply, batch, mode, round == 0).await?;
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
            let upsert = bind_record(&self.shared.completion, &id, write);
            Ok(upsert.execute(connection).await.map_err(failure)?.rows_affected() == 1)
        })
    }
}
