//! Works out what a batch writes. Both modes read without locks, lock the rows that they will write, and evaluate the
//! operations again under those locks.
//!
//! An InnoDB insert always waits for an uncommitted row with its id, but a dirty read shows that row at once. So the
//! first read finds rivals, and only one that arrives after it costs a lock timeout.

use onceward::store::{Action, Effect, Op, Record, RecordId};

use super::script::Snapshot;
use crate::common::batch::Batch;

/// The operations that have something to write, in the order of their ids.
#[derive(Default)]
pub(super) struct PendingWrites<'a> {
    pub(super) ops: Vec<(usize, &'a Op)>,
    pub(super) inserts: Vec<(RecordId, Record)>,
}

impl<'a> PendingWrites<'a> {
    /// Adds an operation. With `insert`, a claim tries to make its row.
    pub(super) fn add(&mut self, at: usize, op: &'a Op, insert: bool, seen: &Snapshot) {
        self.ops.push((at, op));
        if let (Action::Claim(write), true) = (&op.action, insert) {
            self.inserts.push((op.id, write.record(seen.now)));
        }
    }

    pub(super) fn insert_of(&self, id: &RecordId) -> Option<&Record> {
        self.inserts.binary_search_by_key(id, |(id, _)| *id).ok().map(|index| &self.inserts[index].1)
    }
}

/// What is left to write once the rows are locked.
#[derive(Default)]
pub(super) struct RowChanges {
    /// The records that claims and takeovers put in place of others.
    pub(super) overwrites: Vec<(RecordId, Record)>,
    /// Owners' updates that bring a longer head.
    pub(super) extensions: Vec<(RecordId, Record)>,
    /// Owners' updates that leave the head as it is.
    pub(super) amendments: Vec<(RecordId, Record)>,
    pub(super) deletes: Vec<RecordId>,
    /// The operations that make these changes, by their positions in the batch.
    pub(super) positions: Vec<(usize, RecordId)>,
}

impl RowChanges {
    /// Answers an operation by its locked row, or notes what it writes. If the row is not there, it stays pending.
    pub(super) fn evaluate(&mut self, batch: &mut Batch<'_>, at: usize, op: &Op, locked: &Snapshot) {
        let Some(stored) = locked.records.get(&op.id) else { return };
        match batch.evaluate(at, Some(stored), locked.now) {
            Some(Effect::Put(write)) => self.overwrites.push((op.id, write.record(locked.now))),
            Some(Effect::Amend(write)) if write.head.len() > stored.head.len() => {
                self.extensions.push((op.id, write.record(locked.now)));
            }
            Some(Effect::Amend(write)) => self.amendments.push((op.id, write.record(locked.now))),
            Some(Effect::Delete) => self.deletes.push(op.id),
            Some(Effect::Show | Effect::Answer(_)) | None => return,
        }
        self.positions.push((at, op.id));
    }
}
