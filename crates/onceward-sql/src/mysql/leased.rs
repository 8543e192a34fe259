//! A leased batch, the careful way: one round trip for replays, two for new keys or completions, three for both, and one commit.

use std::collections::VecDeque;
use std::time::Duration;

use onceward::store::{Action, Op, Reply, StoreError};
use sqlx::{Executor, MySqlConnection};

use super::plan::Plan;
use super::script::{Seen, all_were_free};
use super::{DEADLOCK, LOCK_WAIT_TIMEOUT, MysqlStore, error_number, failure};
use crate::batch::Batch;

/// The pauses before each try, for rows that another batch has locked.
const PAUSES_MS: [u64; 10] = [0, 0, 1, 2, 4, 8, 16, 32, 64, 128];

const LOCKING: &str = "FOR UPDATE SKIP LOCKED";

impl MysqlStore {
    pub(super) async fn rounds(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
    ) -> Result<(), StoreError> {
        if self.shared.is_mariadb {
            self.write_unseen(connection, batch).await?;
        }
        let (mut timed_out, looks) = (false, !batch.is_answered());
        for (round, pause) in PAUSES_MS.into_iter().enumerate() {
            if batch.is_answered() {
                break;
            }
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            let pending = batch.pending();
            // A holder nearly always finds its row, so at first it goes straight for the lock.
            let is_holders =
                |op: &Op| round == 0 && matches!(op.action, Action::Update(_) | Action::Release(_));
            let others: Vec<_> = pending.iter().filter(|(_, op)| !is_holders(op)).copied().collect();
            let seen =
                if others.is_empty() { Seen::default() } else { self.look(connection, &others).await? };
            let mut plan = Plan::default();
            for (at, op) in pending {
                if is_holders(op) {
                    plan.add(at, op, false, &seen);
                    continue;
                }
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
        if looks {
            self.shared.forecast.note(batch.met_a_key());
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
        let (inserted, others) = plan.ids();
        script.push("START TRANSACTION");
        if !inserted.is_empty() {
            script.insert_noting_duplicates(plan.inserts(), false);
        }
        if plan.only_inserts() {
            script.push("COMMIT");
        } else {
            script.read(&others, LOCKING).read_time();
        }
        let mut rows = match script.run(connection).await {
            Ok(rows) => VecDeque::from(rows),
            Err(error) => return Ok(Err(error)),
        };
        let all_inserted = inserted.is_empty() || all_were_free(rows.pop_front().as_ref());
        if !all_inserted {
            // After the commit, skipping a row that a rival has locked would hide a claim that stands.
            let locking = if plan.only_inserts() { "" } else { LOCKING };
            let read = script.read(&inserted, locking).read_time().run(connection).await;
            // Its time comes first, since it is the later one.
            read.map_err(|error| StoreError::uncertain(failure(error)))?
                .into_iter()
                .for_each(|row| rows.push_front(row));
        }
        let locked = Seen::from_rows(rows.into()).map_err(StoreError::uncertain)?;
        let mut writes = plan.judge(batch, seen, &locked, all_inserted);
        if plan.only_inserts() {
            // The locks are gone, so a claim that met an expired row waits for the next round.
            writes.applied.retain(|at| writes.overwrites.iter().all(|(id, _)| *id != batch.id(*at)));
        } else if let Err(error) = script
            .overwrite(&writes.overwrites, false)
            .amend(&writes.amendments)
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
