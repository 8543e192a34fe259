//! The thread that writes. When the volume is full, it frees the reserve, empties the log and tries again.

use onceward::Clock;
use onceward::store::{Op, Reply, StoreError, Write};

use super::records::{NewKeys, Records};
use super::reserve::{Reserve, WriteError};
use super::wal::Checkpoints;
use super::worker::IsCancelled;

pub(super) struct Writer {
    pub(super) records: Records,
    checkpoints: Checkpoints,
    reserve: Reserve,
    /// Whether the operator has been told that the volume is full, and no record has been swept since.
    has_warned: bool,
}

impl Writer {
    pub(super) fn new(records: Records, checkpoints: Checkpoints, reserve: Reserve) -> Self {
        Self { records, checkpoints, reserve, has_warned: false }
    }

    /// Applies a batch. If there is no room for its new keys, they are answered [`Reply::Full`].
    pub(super) fn apply(
        &mut self,
        ops: &[Op],
        clock: &dyn Clock,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<Vec<Reply>, StoreError> {
        self.checkpoints.keep_up();
        let mut outcome = self.records.apply(ops, NewKeys::Write, &self.reserve, clock, is_cancelled);
        for new_keys in [NewKeys::Write, NewKeys::Refuse] {
            if matches!(outcome, Err(WriteError::NoRoom)) && self.make_room() {
                outcome = self.records.apply(ops, new_keys, &self.reserve, clock, is_cancelled);
            }
        }
        let replies = outcome?;
        if replies.contains(&Reply::Full) && !std::mem::replace(&mut self.has_warned, true) {
            tracing::error!("{}", StoreError::from(WriteError::NoRoom));
        }
        self.checkpoints
            .wrote(ops.len(), ops.iter().filter_map(|op| op.action.write()).map(Write::size).sum());
        Ok(replies)
    }

    /// Deletes expired records, in smaller transactions if the log has no room for one.
    pub(super) fn sweep(
        &mut self,
        limit: usize,
        clock: &dyn Clock,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<usize, StoreError> {
        self.checkpoints.keep_up();
        let (mut deleted, mut chunk, mut log_is_empty) = (0, limit, false);
        while deleted < limit && !is_cancelled() {
            let wanted = chunk.min(limit - deleted);
            match self.records.sweep(wanted, clock.now(), is_cancelled) {
                Ok(count) => {
                    (deleted, log_is_empty) = (deleted + count, false);
                    if count < wanted {
                        break;
                    }
                }
                Err(WriteError::NoRoom) if !(log_is_empty && wanted == 1) && self.make_room() => {
                    chunk = if log_is_empty { wanted / 2 } else { wanted };
                    log_is_empty = true;
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.checkpoints.wrote(deleted, 0);
        self.has_warned &= deleted == 0;
        // Applications' transactions make the database grow too.
        self.restore_reserve();
        Ok(deleted)
    }

    /// Spends the reserve on a checkpoint that empties the log, and says whether that worked.
    fn make_room(&mut self) -> bool {
        self.reserve.release();
        let emptied = self.checkpoints.truncate();
        if !emptied {
            // A reader is in the way, and the log must not take the space meanwhile.
            self.restore_reserve();
        }
        emptied
    }

    fn restore_reserve(&self) {
        if let Ok(bytes) = self.records.database_bytes() {
            _ = self.reserve.cover(bytes, false);
        }
    }
}
