//! Finishing the work in flight before the process exits.

use std::time::Duration;

use tokio::time::timeout;

use super::{AbandonedClaims, Engine, renewer};
use crate::attempt::Held;

/// How long the store gets to end the leases of work that has outlasted the drain.
const LAST_WRITES: Duration = Duration::from_secs(1);
const MOST_KEYS_NAMED: usize = 1000;

/// A key as the log names it.
#[derive(Clone, Default)]
pub(crate) struct KeyName {
    pub(crate) operation: Box<str>,
    pub(crate) key: Box<str>,
}

impl KeyName {
    pub(crate) fn of(held: &Held) -> Self {
        Self { operation: held.operation.name().into(), key: held.key.clone() }
    }
}

impl Engine {
    /// Refuses new calls, and waits until those in flight are finished and recorded. Call it before the process
    /// exits. It says whether all were done within `patience`. If not, the keys that are left become unknown, and the
    /// log names the first thousand.
    pub async fn drain(&self, patience: Duration) -> bool {
        self.0.work.close();
        let finishing = async {
            self.0.work.idle().await;
            AbandonedClaims::settle(self).await;
        };
        let is_late = timeout(patience, finishing).await.is_err() && self.in_flight() > 0;
        if is_late {
            _ = timeout(LAST_WRITES, renewer::end_all(self)).await;
        }
        let (unfinished, mut lost) = (self.in_flight(), self.0.renewer.keys());
        lost.extend(self.0.abandoned.unanswered());
        if !is_late && lost.is_empty() {
            return true;
        }
        for KeyName { operation, key } in lost.iter().take(MOST_KEYS_NAMED) {
            tracing::error!(
                operation = &**operation,
                ?key,
                "the drain has lost a key, which may be left unknown"
            );
        }
        tracing::error!(unfinished, lost_keys = lost.len(), "the time to drain has run out");
        false
    }
}
