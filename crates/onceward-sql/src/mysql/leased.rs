//! A leased batch: one round trip for replays, two for new keys or completions, three for both, and one commit.

use std::collections::HashMap;
use std::time::Duration;

use onceward::store::{Action, Op, Reply, StoreError};
use sqlx::{Executor, MySqlConnection};

use super::connections::Loan;
use super::plan::{Plan, Writes};
use super::script::{Seen, versions};
use super::{DEADLOCK, LOCK_WAIT_TIMEOUT, MysqlStore, error_number, failure};
use crate::batch::Batch;

/// The pauses before each try, for rows that another batch has locked.
const PAUSES_MS: [u64; 10] = [0, 0, 1, 2, 4, 8, 16, 32, 64, 128];

impl MysqlStore {
    pub(super) async fn apply_leased(&self, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
        let (mut loan, mut batch, mut timed_out) =
            (self.shared.connections.take().await?, Batch::new(ops), false);
        let outcome = self.rounds(&mut loan, &mut batch, &mut timed_out).await;
        match loan.finish(outcome) {
            Ok(()) => Ok(batch.finish()),
            // On Galera, the read after a commit can time out with the same error as a lock before it.
            Err(error) if timed_out => Err(StoreError::uncertain(error)),
            Err(error) => Err(batch.failed(error)),
        }
    }

    async fn rounds(
        &self,
        loan: &mut Loan<'_>,
        batch: &mut Batch<'_>,
        timed_out: &mut bool,
    ) -> Result<(), StoreError> {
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
            let seen = if others.is_empty() {
                Seen::default()
            } else {
                self.look(loan.connection(), &others).await?
            };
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
                    Some(transactional) if transactional || *timed_out => batch.answer(at, Reply::Locked),
                    _ => plan.add(at, op, stored.is_none(), &seen),
                }
            }
            if plan.ops().is_empty() {
                break;
            }
            loan.start_writing().await?;
            let Err(error) = self.write(loan.connection(), batch, &plan).await? else { continue };
            match error_number(&error) {
                Some(DEADLOCK) if round + 1 < PAUSES_MS.len() => {}
                Some(LOCK_WAIT_TIMEOUT) if !*timed_out => *timed_out = true,
                _ => return Err(failure(error)),
            }
            loan.connection().execute("ROLLBACK").await.map_err(failure)?;
        }
        Ok(())
    }

    /// One transaction. The inner error is the driver's, and may be worth another try.
    ///
    /// A claim or a takeover is won only if its version is read back after the commit. An insert may have met a
    /// rival's row, and a cluster can report success for a commit that lost to another node.
    async fn write(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
        plan: &Plan<'_>,
    ) -> Result<sqlx::Result<()>, StoreError> {
        let (mut script, mut writes) = (self.script(), Writes::default());
        let (inserts, others): (Vec<_>, Vec<_>) =
            plan.ops().iter().copied().partition(|(_, op)| plan.insert_of(&op.id).is_some());
        script.push("START TRANSACTION").insert(plan.inserts(), false);
        if !others.is_empty() {
            let ids: Vec<_> = others.iter().map(|(_, op)| op.id).collect();
            let locked = match script.read(&ids, "FOR UPDATE SKIP LOCKED").read_time().run(connection).await {
                Ok(rows) => Seen::from_rows(rows)?,
                Err(error) => return Ok(Err(error)),
            };
            others.into_iter().for_each(|(at, op)| writes.judge(batch, at, op, &locked));
        }
        let claims: HashMap<_, _> =
            plan.inserts().iter().chain(&writes.overwrites).map(|(id, made)| (*id, made.version())).collect();
        script.overwrite(&writes.overwrites, false).overwrite(&writes.extensions, false);
        script.amend(&writes.amendments).delete(&writes.deletes).push("COMMIT");
        let stored = match script.read_versions(&Vec::from_iter(claims.keys().copied())).run(connection).await
        {
            Ok(rows) => versions(&rows).map_err(StoreError::uncertain)?,
            Err(error) => return Ok(Err(error)),
        };
        for at in inserts.into_iter().map(|(at, _)| at).chain(writes.positions) {
            let id = batch.id(at);
            if claims.get(&id).is_none_or(|made| stored.get(&id) == Some(made)) {
                batch.answer(at, Reply::Applied);
            }
        }
        Ok(Ok(()))
    }
}
