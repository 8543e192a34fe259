//! Applies a leased batch in one commit. Replays take one round trip, new keys or completions two, and a mix three.

use std::collections::HashMap;
use std::time::Duration;

use onceward::store::{Action, Op, Reply, StoreError, StoreErrorKind};
use sqlx::{Executor, MySqlConnection};

use super::error::{DEADLOCK, LOCK_WAIT_TIMEOUT, error_number, failure};
use super::pool::{ConnectionPool, PooledConnection};
use super::script::{Script, Snapshot, versions};
use super::writes::{PendingWrites, RowChanges};
use crate::common::batch::Batch;
use crate::common::server::batch_failure;

/// The pauses before each try, for rows that another batch has locked.
const BACKOFF_MS: [u64; 10] = [0, 0, 1, 2, 4, 8, 16, 32, 64, 128];

pub(super) async fn apply(
    pool: &ConnectionPool,
    mut script: Script<'_>,
    ops: &[Op],
) -> Result<Vec<Reply>, StoreError> {
    let (mut pooled, mut batch, mut timed_out) = (pool.acquire().await?, Batch::new(ops), false);
    let outcome = rounds(&mut script, &mut pooled, &mut batch, &mut timed_out).await;
    match pooled.finish(outcome) {
        Ok(()) => Ok(batch.finish()),
        // On Galera, the read after a commit can time out with the same error as a lock before it.
        Err(error) if timed_out => Err(error.with_kind(StoreErrorKind::Uncertain)),
        Err(error) => Err(batch_failure(&batch, error)),
    }
}

async fn rounds(
    script: &mut Script<'_>,
    pooled: &mut PooledConnection<'_>,
    batch: &mut Batch<'_>,
    timed_out: &mut bool,
) -> Result<(), StoreError> {
    for (round, pause) in BACKOFF_MS.into_iter().enumerate() {
        if batch.is_answered() {
            break;
        }
        if pause > 0 {
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        let pending = batch.pending();
        // An update or a release nearly always finds its row, so the first round locks it without reading.
        let is_by_owner = |op: &Op| round == 0 && matches!(op.action, Action::Update(_) | Action::Release(_));
        let others: Vec<_> = pending.iter().filter(|(_, op)| !is_by_owner(op)).copied().collect();
        let seen = if others.is_empty() {
            Snapshot::default()
        } else {
            script.snapshot(pooled.connection(), &others).await?
        };
        let mut writes = PendingWrites::default();
        for (at, op) in pending {
            if is_by_owner(op) {
                writes.add(at, op, false, &seen);
                continue;
            }
            let stored = seen.records.get(&op.id);
            if batch.evaluate(at, stored, seen.now).is_none() {
                continue;
            }
            // Another batch is about to commit, and is worth one wait. An application's transaction is not.
            match seen.uncommitted(&op.id) {
                Some(transactional) if transactional || *timed_out => batch.answer(at, Reply::Locked),
                _ => writes.add(at, op, stored.is_none(), &seen),
            }
        }
        if writes.ops.is_empty() {
            break;
        }
        pooled.start_writing().await?;
        let Err(error) = write(script, pooled.connection(), batch, &writes).await? else { continue };
        match error_number(&error) {
            Some(DEADLOCK) if round + 1 < BACKOFF_MS.len() => {}
            Some(LOCK_WAIT_TIMEOUT) if !*timed_out => *timed_out = true,
            _ => return Err(failure(error)),
        }
        pooled.connection().execute("ROLLBACK").await.map_err(failure)?;
    }
    Ok(())
}

/// One transaction. The inner error is the driver's, and may be worth another try.
///
/// A claim or a takeover is won only if its version is read back after the commit. An insert may have met a
/// rival's row, and a cluster can report success for a commit that lost to another node.
async fn write(
    script: &mut Script<'_>,
    connection: &mut MySqlConnection,
    batch: &mut Batch<'_>,
    writes: &PendingWrites<'_>,
) -> Result<sqlx::Result<()>, StoreError> {
    let mut changes = RowChanges::default();
    let (inserts, others): (Vec<_>, Vec<_>) =
        writes.ops.iter().copied().partition(|(_, op)| writes.insert_of(&op.id).is_some());
    script.push("START TRANSACTION").insert(&writes.inserts, false);
    if !others.is_empty() {
        let ids: Vec<_> = others.iter().map(|(_, op)| op.id).collect();
        let locked = match script.read(&ids, "FOR UPDATE SKIP LOCKED").read_time().run(connection).await {
            Ok(rows) => Snapshot::from_rows(rows)?,
            Err(error) => return Ok(Err(error)),
        };
        others.into_iter().for_each(|(at, op)| changes.evaluate(batch, at, op, &locked));
    }
    let claims: HashMap<_, _> =
        writes.inserts.iter().chain(&changes.overwrites).map(|(id, made)| (*id, made.version())).collect();
    script.overwrite(&changes.overwrites, false).overwrite(&changes.extensions, false);
    script.amend(&changes.amendments).delete(&changes.deletes).push("COMMIT");
    let stored = match script.read_versions(&Vec::from_iter(claims.keys().copied())).run(connection).await {
        Ok(rows) => versions(&rows).map_err(StoreError::uncertain)?,
        Err(error) => return Ok(Err(error)),
    };
    for (at, id) in inserts.into_iter().map(|(at, op)| (at, op.id)).chain(changes.positions) {
        if claims.get(&id).is_none_or(|made| stored.get(&id) == Some(made)) {
            batch.answer(at, Reply::Applied);
        }
    }
    Ok(Ok(()))
}
