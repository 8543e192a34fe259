//! Finishing the work in flight before the process exits.

use std::time::Duration;

use tokio::time::timeout;

use super::engine::Engine;
use crate::base::KeyName;

/// How long the store gets to end the leases of work that has outlasted the drain.
const FINAL_WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_KEYS_NAMED: usize = 1000;

impl Engine {
    /// Refuses new calls, and waits until those in flight are finished and recorded. Call it before the process
    /// exits. It says whether all were done within `max_wait`. If not, the keys that are left become unknown, and the
    /// log names the first thousand.
    pub async fn drain(&self, max_wait: Duration) -> bool {
        self.0.in_flight.close();
        let finishing = async {
            self.0.in_flight.wait().await;
            self.0.abandoned.settle().await;
        };
        let is_late = timeout(max_wait, finishing).await.is_err() && self.in_flight() > 0;
        if is_late {
            _ = timeout(FINAL_WRITE_TIMEOUT, self.0.renewer.end_all()).await;
        }
        let (unfinished, mut lost) = (self.in_flight(), self.0.renewer.keys());
        lost.extend(self.0.abandoned.unanswered());
        if !is_late && lost.is_empty() {
            return true;
        }
        for KeyName { operation, key } in lost.iter().take(MAX_KEYS_NAMED) {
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
