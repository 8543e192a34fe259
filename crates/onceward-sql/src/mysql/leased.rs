//! A leased batch on MySQL: one round trip for replays, two for new keys, three otherwise, and one commit.

use std::time::Duration;

use onceward::store::{Reply, StoreError};
use sqlx::{Executor, MySqlConnection};

use super::plan::Plan;
use super::script::Seen;
use super::{DEADLOCK, LOCK_WAIT_TIMEOUT, MysqlStore, error_number, failure};
use crate::batch::Batch;

/// The pauses before each try, for rows that another batch has locked.
const PAUSES_MS: [u64; 10] = [0, 0, 1, 2, 4, 8, 16, 32, 64, 128];

impl MysqlStore {
    pub(super) async fn rounds(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
    ) -> Result<(), StoreError> {
        let mut timed_out = false;
        for (round, pause) in PAUSES_MS.into_iter().enumerate() {
            if batch.is_answered() {
                break;
            }
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            let pending = batch.pending();
            let (seen, mut plan) = (self.look(connection, &pending).await?, Plan::default());
            for (at, op) in pending {
                let stored = seen.records.get(&op.id);
                if batch.judge(at, stored, seen.now).is_none() {
                    continue;
                }
                // Another batch is about to commit, and is worth one wait. An application's transaction is not.
                match seen.uncommitted(&op.id) {
                    Some(transactional) if transactional || timed_out => batch.answer(at, Reply::Locked),
                    _ => plan.add(at, op, stored.is_none(), &seen),
                }
            }
            if plan.len() == 0 {
                break;
            }
            let Err(error) = self.write(connection, batch, &plan, &seen).await? else { continue };
            match error_number(&error) {
                Some(DEADLOCK) if round + 1 < PAUSES_MS.len() => {}
                Some(LOCK_WAIT_TIMEOUT) if !timed_out => timed_out = true,
                _ => return Err(failure(error)),
            }
            connection.execute("ROLLBACK").await.map_err(failure)?;
        }
        Ok(())
    }

    /// One transaction. The inner error is one after which nothing is committed, and may be worth another try.
    async fn write(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
        plan: &Plan<'_>,
        seen: &Seen,
    ) -> Result<sqlx::Result<()>, StoreError> {
        let mut script = self.script();
        plan.lock(script.push("START TRANSACTION"), false, "FOR UPDATE SKIP LOCKED");
        if plan.only_inserts() {
            script.push("COMMIT");
        }
        let locked = match script.run(connection).await {
            Ok(rows) => Seen::from_rows(rows).map_err(StoreError::uncertain)?,
            Err(error) => return Ok(Err(error)),
        };
        let mut writes = plan.judge(batch, seen, &locked);
        if plan.only_inserts() {
            // The locks are gone, so a claim that met an expired row waits for the next round.
            writes.applied.retain(|at| writes.overwrites.iter().all(|(id, _)| *id != batch.id(*at)));
        } else if let Err(error) = script
            .overwrite(&writes.overwrites, false)
            .delete(&writes.deletes)
            .push("COMMIT")
            .run(connection)
            .await
        {
            return Ok(Err(error));
        }
        writes.answer(batch);
        Ok(Ok(()))
    }
}
