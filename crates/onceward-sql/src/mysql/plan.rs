//! The steps that both modes share: look without locks, lock what is to be written, and judge again under the locks.
//!
//! InnoDB can't insert without waiting for an uncommitted row, but it can show that row to a dirty read. So rivals
//! are found by looking first, and one that slips in after the look costs a lock timeout.

use onceward::store::{Action, Effect, Op, Record, RecordId, StoreError};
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

impl<'a> Plan<'a> {
    /// Adds an operation. With `insert`, a claim tries to make its row.
    pub(super) fn add(&mut self, at: usize, op: &'a Op, insert: bool, seen: &Seen) {
        self.ops.push((at, op));
        if let (Action::Claim(write), true) = (&op.action, insert) {
            self.inserts.push((op.id, write.record(seen.now)));
        }
    }

    pub(super) fn ops(&self) -> &[(usize, &'a Op)] {
        &self.ops
    }

    pub(super) fn only_inserts(&self) -> bool {
        self.inserts.len() == self.ops.len()
    }

    pub(super) fn inserts(&self) -> &[(RecordId, Record)] {
        &self.inserts
    }

    pub(super) fn insert_of(&self, id: &RecordId) -> Option<&Record> {
        self.inserts.binary_search_by_key(id, |(id, _)| *id).ok().map(|index| &self.inserts[index].1)
    }

    /// Locks for an application's transaction. Inserts come first, since a locking read of a missing id locks the gap around it at REPEATABLE READ.
    pub(super) fn lock(&self, script: &mut Script<'_>, locking: &str) {
        let ids: Vec<_> = self.ops.iter().map(|(_, op)| op.id).collect();
        script.insert(&self.inserts, true).read(&ids, locking).read_time();
    }
}

/// What is left to write once the rows are locked.
#[derive(Default)]
pub(super) struct Writes {
    /// The records that claims and takeovers put in place of others.
    pub(super) overwrites: Vec<(RecordId, Record)>,
    /// Holders' updates that bring a longer head.
    pub(super) extensions: Vec<(RecordId, Record)>,
    /// Holders' updates that leave the head as it is.
    pub(super) amendments: Vec<(RecordId, Record)>,
    pub(super) deletes: Vec<RecordId>,
    /// The positions of the operations that all this is for.
    pub(super) positions: Vec<usize>,
}

impl Writes {
    /// Answers an operation by its locked row, or notes what it writes. If the row is not there, it stays pending.
    pub(super) fn judge(&mut self, batch: &mut Batch<'_>, at: usize, op: &Op, locked: &Seen) {
        let Some(stored) = locked.records.get(&op.id) else { return };
        match batch.judge(at, Some(stored), locked.now) {
            Some(Effect::Put(write)) => self.overwrites.push((op.id, write.record(locked.now))),
            Some(Effect::Amend(write)) if write.head.len() > stored.head.len() => {
                self.extensions.push((op.id, write.record(locked.now)));
            }
            Some(Effect::Amend(write)) => self.amendments.push((op.id, write.record(locked.now))),
            Some(Effect::Delete) => self.deletes.push(op.id),
            Some(Effect::Show | Effect::Answer(_)) | None => return,
        }
        self.positions.push(at);
    }
}
