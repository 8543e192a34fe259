//! Deletes expired records in the background. Expiry does not depend on it: it only frees space.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::timeout::with_timeout;
use crate::base::{Listeners, Signal};
use crate::store::{Store, StoreError};

const RECORDS_PER_SWEEP: usize = 1000;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(10);
/// While records keep expiring, frequent short sweeps keep latency level.
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(250);
const PAUSE_WHEN_IDLE: Duration = Duration::from_secs(30);

pub(crate) struct Sweeper {
    store: Arc<dyn Store>,
    listeners: Arc<Listeners>,
    /// Whether the task should be started.
    is_wanted: AtomicBool,
}

impl Sweeper {
    pub(super) fn new(store: &Arc<dyn Store>, listeners: &Arc<Listeners>, is_wanted: bool) -> Arc<Self> {
        Arc::new(Self { store: store.clone(), listeners: listeners.clone(), is_wanted: is_wanted.into() })
    }

    /// An engine may be built outside a runtime, or outlive one, so each call checks this.
    pub(super) fn keep_running(self: &Arc<Self>) {
        if self.is_wanted.load(Relaxed)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && self.is_wanted.swap(false, Relaxed)
        {
            runtime.spawn(Task(Arc::downgrade(self)).run());
        }
    }

    /// Makes one short sweep. It says how many records were deleted, and whether more may be left.
    pub(crate) async fn sweep_once(&self) -> Result<(usize, bool), StoreError> {
        let swept = with_timeout(SWEEP_TIMEOUT, self.store.sweep(RECORDS_PER_SWEEP)).await?;
        self.listeners.signal(Signal::Swept(swept));
        Ok((swept, swept >= RECORDS_PER_SWEEP))
    }
}

struct Task(Weak<Sweeper>);

impl Task {
    async fn run(self) {
        let mut pause = Duration::from_secs(1);
        loop {
            tokio::time::sleep(pause).await;
            let Some(sweeper) = self.0.upgrade() else { return };
            pause = match sweeper.sweep_once().await {
                Ok((_, true)) => Duration::ZERO,
                Ok((1.., false)) => PAUSE_WHEN_BUSY,
                Ok(_) => (pause * 2).clamp(PAUSE_WHEN_BUSY, PAUSE_WHEN_IDLE),
                Err(error) => {
                    tracing::warn!(%error, "expired records could not be swept");
                    PAUSE_WHEN_IDLE
                }
            };
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(sweeper) = self.0.upgrade() {
            sweeper.is_wanted.store(true, Relaxed);
        }
    }
}
