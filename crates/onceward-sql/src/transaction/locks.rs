//! Tracks the records that this process's open transactions have claimed, so that a duplicate is answered without
//! taking a pooled connection. It only saves a wait: the database's own locks decide.
#![allow(unreachable_pub, reason = "the sealed half of `Dialect` names them")]

use std::collections::HashSet;
use std::sync::Arc;

use onceward::store::RecordId;
use parking_lot::Mutex;

/// The ids that a store's units of work have locked.
#[derive(Clone, Default)]
pub struct LockTable(Arc<Mutex<HashSet<RecordId>>>);

#[cfg(feature = "sqlite")]
impl LockTable {
    pub(crate) fn contains_any(&self, ops: &[onceward::store::Op]) -> bool {
        let locked = self.0.lock();
        ops.iter().any(|op| locked.contains(&op.id))
    }
}

/// The ids that one unit of work has locked, and its dialect's state. Dropping it unlocks them.
pub struct TxLocks<T> {
    ids: HashSet<RecordId>,
    lock_table: LockTable,
    #[allow(dead_code, reason = "a build with only PostgreSQL has no state to read")]
    pub(crate) state: T,
    /// Whether the current claim's last statement made the savepoint of the unit's guard.
    pub(crate) has_guard_savepoint: bool,
}

impl<T: Default> TxLocks<T> {
    pub(crate) fn new(lock_table: LockTable) -> Self {
        Self { ids: HashSet::new(), lock_table, state: T::default(), has_guard_savepoint: false }
    }

    /// Locks the id and returns true, unless another unit has locked it.
    pub(crate) fn try_lock(&mut self, id: RecordId) -> bool {
        if self.lock_table.0.lock().insert(id) {
            self.ids.insert(id);
        }
        self.ids.contains(&id)
    }

    pub(crate) fn has_rival(&self, id: &RecordId) -> bool {
        !self.ids.contains(id) && self.lock_table.0.lock().contains(id)
    }

    pub(crate) fn release(&mut self) {
        *self = Self::new(self.lock_table.clone());
    }
}

impl<T> Drop for TxLocks<T> {
    fn drop(&mut self) {
        let mut locked = self.lock_table.0.lock();
        self.ids.iter().for_each(|id| _ = locked.remove(id));
    }
}
