//! Which records this process's open transactions hold, so that duplicates are told without a pooled connection.
#![allow(unreachable_pub, reason = "the sealed half of `Dialect` names them")]

use std::collections::HashSet;
use std::sync::Arc;

use onceward::store::RecordId;
use parking_lot::Mutex;

/// The ids that a store's units of work hold. It only spares rivals a wait: the database's locks decide.
#[derive(Clone, Default)]
pub struct Holders(Arc<Mutex<HashSet<RecordId>>>);

#[cfg(feature = "sqlite")]
impl Holders {
    pub(crate) fn hold_any(&self, ops: &[onceward::store::Op]) -> bool {
        let held = self.0.lock();
        ops.iter().any(|op| held.contains(&op.id))
    }
}

/// What one unit of work holds until it is dropped.
#[derive(Default)]
pub struct Hold {
    ids: HashSet<RecordId>,
    holders: Holders,
    /// Its turn as SQLite's one writer.
    #[cfg(feature = "sqlite")]
    pub(crate) turn: Option<tokio::sync::OwnedMutexGuard<()>>,
    /// How long the current claim has waited for that turn.
    #[cfg(feature = "sqlite")]
    pub(crate) queued: std::time::Duration,
    /// What MySQL showed before the current claim.
    #[cfg(feature = "mysql")]
    pub(crate) seen: crate::mysql::Seen,
    /// Whether the current claim's last statement made the savepoint of the unit's guard.
    pub(crate) has_guard_savepoint: bool,
}

impl Hold {
    pub(crate) fn new(holders: Holders) -> Self {
        let mut hold = Self::default();
        hold.holders = holders;
        hold
    }

    /// Takes the id, unless another unit has it.
    pub(crate) fn take(&mut self, id: RecordId) -> bool {
        if self.holders.0.lock().insert(id) {
            self.ids.insert(id);
        }
        self.ids.contains(&id)
    }

    pub(crate) fn has_rival(&self, id: &RecordId) -> bool {
        !self.ids.contains(id) && self.holders.0.lock().contains(id)
    }

    pub(crate) fn release(&mut self) {
        *self = Self::new(self.holders.clone());
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut held = self.holders.0.lock();
        self.ids.iter().for_each(|id| _ = held.remove(id));
    }
}
