//! The steps that both modes share: look without locks, lock what is to be written, and judge again under the locks.
//!
//! InnoDB can't insert without waiting for an uncommitted row, but it can show that row to a dirty read. So rivals
//! are found by looking first, and one that slips in after the look costs a lock timeout.

use onceward::store::{Action, Effect, Op, Record, RecordId, Reply, StoreError};
use sqlx::MySqlConnection;

use super::script::{Script, Seen};
use super::{MysqlStore, failure};
use crate::batch::Batch;

impl MysqlStore {
    /// Reads the records' last writers and committed state, on one of the store's own connections.
    pub(super) async fn look(
        &self,
        connection: &mut MySqlConnection,
        pending: &[(usize, &Op)],
    ) -> Result<Seen, StoreError> {
        let ids: Vec<_> = pending.iter().map(|(_, op)| op.id).collect();
        let rows = self.script().read_time().read_writers(&ids).read(&ids, "").run(connection).await;
        Seen::from_rows(rows.map_err(|error| StoreError::not_applied(failure(error)))?)
    }
}

/// The operations that have something to write, in the order of their ids.
#[derive(Default)]
pub(super) struct Plan<'a> {
    ops: Vec<(usize, &'a Op)>,
    inserts: Vec<(RecordId, Record)>,
}

/// What is left to write once the rows are locked.
#[derive(Default)]
pub(super) struct Writes {
    pub(super) overwrites: Vec<(RecordId, Record)>,
    /// Overwrites that leave the head as it is.
    pub(super) amendments: Vec<(RecordId, Record)>,
    pub(super) deletes: Vec<RecordId>,
    /// The positions of the operations that are applied if all this is.
    pub(super) applied: Vec<usize>,
}

impl<'a> Plan<'a> {
    /// Adds an operation. With `insert`, a claim tries to make its row.
    pub(super) fn add(&mut self, at: usize, op: &'a Op, insert: bool, seen: &Seen) {
        self.ops.push((at, op));
        if let (Action::Claim(write), true) = (&op.action, insert) {
            self.inserts.push((op.id, write.record(seen.now)));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.ops.len()
    }

    pub(super) fn only_inserts(&self) -> bool {
        self.inserts.len() == self.ops.len()
    }

    pub(super) fn inserts(&self) -> &[(RecordId, Record)] {
        &self.inserts
    }

    /// The ids that it inserts, and its other ids.
    pub(super) fn ids(&self) -> (Vec<RecordId>, Vec<RecordId>) {
        self.ops.iter().map(|(_, op)| op.id).partition(|id| self.insert_of(id).is_some())
    }

    fn insert_of(&self, id: &RecordId) -> Option<&Record> {
        self.inserts.binary_search_by_key(id, |(id, _)| *id).ok().map(|index| &self.inserts[index].1)
    }

    /// Locks for an application's transaction. Inserts come first, since a locking read of a missing id locks the gap around it at REPEATABLE READ.
    pub(super) fn lock(&self, script: &mut Script<'_>, locking: &str) {
        let ids: Vec<_> = self.ops.iter().map(|(_, op)| op.id).collect();
        script.insert(&self.inserts, true).read(&ids, locking).read_time();
    }

    /// Judges by the locked rows. An operation whose row is not among them stays pending, unless it is an
    /// insert and `all_inserted` says that they all made their rows.
    pub(super) fn judge(
        &self,
        batch: &mut Batch<'_>,
        before: &Seen,
        locked: &Seen,
        all_inserted: bool,
    ) -> Writes {
        let mut writes = Writes::default();
        for (at, op) in &self.ops {
            let stored = locked.records.get(&op.id);
            let inserted = self.insert_of(&op.id).is_some_and(|made| {
                let was_there = before.writers.get(&op.id).is_some_and(|(owner, _)| *owner == made.owner);
                all_inserted
                    || (stored.is_some_and(|stored| stored.version() == made.version()) && !was_there)
            });
            if inserted {
                writes.applied.push(*at);
                continue;
            }
            let Some(stored) = stored else { continue };
            let Some(effect) = batch.judge(*at, Some(stored), locked.now) else { continue };
            writes.applied.push(*at);
            match effect {
                Effect::Amend(write) if stored.head.len() >= write.head.len() => {
                    writes.amendments.push((op.id, write.record(locked.now)));
                }
                Effect::Put(write) | Effect::Amend(write) => {
                    writes.overwrites.push((op.id, write.record(locked.now)))
                }
                _ => writes.deletes.push(op.id),
            }
        }
        writes
    }
}

impl Writes {
    pub(super) fn answer(self, batch: &mut Batch<'_>) {
        self.applied.into_iter().for_each(|at| batch.answer(at, Reply::Applied));
    }
}
