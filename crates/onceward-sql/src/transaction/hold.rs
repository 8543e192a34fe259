//! Which records this process's open transactions hold, for the dialects whose database can't always tell at once.
#![allow(unreachable_pub, reason = "the sealed half of `Dialect` names `Hold`")]
#![cfg_attr(not(any(feature = "sqlite", feature = "mysql")), allow(dead_code))]

use std::collections::HashSet;
use std::sync::Arc;

use onceward::store::RecordId;
use parking_lot::Mutex;

/// The ids that a store's units of work hold. It only spares rivals a wait: the database's locks decide.
#[derive(Clone, Default)]
pub(crate) struct Holders(Arc<Mutex<HashSet<RecordId>>>);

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
    holders: Option<Holders>,
    /// Its turn as SQLite's one writer.
    #[cfg(feature = "sqlite")]
    pub(crate) turn: Option<tokio::sync::OwnedMutexGuard<()>>,
    /// How long the current claim has waited for that turn.
    #[cfg(feature = "sqlite")]
    pub(crate) queued: std::time::Duration,
    /// What MySQL showed before the current claim, if it was asked.
    #[cfg(feature = "mysql")]
    pub(crate) seen: Option<crate::mysql::Seen>,
}

impl Hold {
    /// Takes the id, unless another unit has it.
    pub(crate) fn take(&mut self, holders: &Holders, id: RecordId) -> bool {
        if self.holders.get_or_insert_with(|| holders.clone()).0.lock().insert(id) {
            self.ids.insert(id);
        }
        self.ids.contains(&id)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(holders) = &self.holders {
            let mut held = holders.0.lock();
            self.ids.iter().for_each(|id| _ = held.remove(id));
        }
    }
}
