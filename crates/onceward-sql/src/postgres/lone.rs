//! Calls the function that applies a batch of one write.

use onceward::store::{Action, Op, RecordId, Reply, StoreError, Write};
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{PgConnection, Postgres, Row as _};

use super::{PostgresStore, failure};
use crate::batch::Batch;
use crate::row::millis;

const LOCK_NOT_AVAILABLE: &str = "55P03";
const READ_ONLY: &str = "25006";

impl PostgresStore {
    /// Applies a lone claim of a new key or a lone update. Anything else stays pending. A wait that runs out aborts
    /// the transaction, so there must be none, or one that has done nothing yet.
    pub(super) async fn write_lone(
        &self,
        connection: &mut PgConnection,
        batch: &mut Batch<'_>,
        leased: bool,
    ) -> Result<(), StoreError> {
        let [(at, Op { id, action })] = batch.pending()[..] else { return Ok(()) };
        let (claims, write) = match action {
            Action::Claim(write) if self.shared.forecast.expects_new_keys() => (true, write),
            Action::Update(write) => (false, write),
            _ => return Ok(()),
        };
        let call = sqlx::query(self.shared.write.clone()).bind(leased).bind(claims);
        let call = bind_record(call, id, write).bind(id.spread().cast_signed());
        match call.fetch_one(connection).await.and_then(|row| row.try_get(0)) {
            Ok(false) => {}
            Ok(true) => batch.answer(at, Reply::Applied),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(LOCK_NOT_AVAILABLE) => {
                batch.answer(at, Reply::Locked);
            }
            // Such a server still serves replays.
            Err(sqlx::Error::Database(error)) if leased && error.code().as_deref() == Some(READ_ONLY) => {}
            Err(error) => return Err(failure(error)),
        }
        Ok(())
    }
}

pub(super) fn bind_record<'a>(
    query: Query<'a, Postgres, PgArguments>,
    id: &RecordId,
    write: &Write,
) -> Query<'a, Postgres, PgArguments> {
    let query = query.bind(&id.0[..]).bind(&write.owner.0[..]).bind(&write.head[..]);
    query.bind(write.result.as_deref()).bind(millis(write.lease)).bind(millis(write.keep))
}
