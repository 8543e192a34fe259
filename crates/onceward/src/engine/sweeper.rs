//! Deletes expired records in the background. Expiry does not depend on it: it only frees space.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Engine, Shared, within};
use crate::Signal;
use crate::store::StoreError;

const RECORDS_PER_SWEEP: usize = 1000;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(10);
/// While records keep expiring, frequent short sweeps keep latency level.
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(250);
const PAUSE_WHEN_IDLE: Duration = Duration::from_secs(30);

/// Whether the task should be started.
pub(super) struct Sweeping(AtomicBool);

impl Sweeping {
    pub(super) fn new(wanted: bool) -> Self {
        Self(AtomicBool::new(wanted))
    }
}

/// An engine may be built outside a runtime, or outlive one, so each call checks this.
pub(super) fn ensure_running(engine: &Engine) {
    let wanted = &engine.0.sweeping.0;
    if wanted.load(Relaxed)
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
        && wanted.swap(false, Relaxed)
    {
        runtime.spawn(Task(Arc::downgrade(&engine.0)).run());
    }
}

/// One short sweep. Says how many records went, and whether more may be left.
pub(crate) async fn sweep_once(engine: &Engine) -> Result<(usize, bool), StoreError> {
    let swept = within(SWEEP_TIMEOUT, engine.0.store.sweep(RECORDS_PER_SWEEP)).await?;
    engine.0.listeners.signal(Signal::Swept(swept));
    Ok((swept, swept >= RECORDS_PER_SWEEP))
}

struct Task(Weak<Shared>);

impl Task {
    async fn run(self) {
        let mut pause = Duration::from_secs(1);
        loop {
            tokio::time::sleep(pause).await;
            let Some(engine) = self.0.upgrade().map(Engine) else { return };
            pause = match sweep_once(&engine).await {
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
        if let Some(shared) = self.0.upgrade() {
            shared.sweeping.0.store(true, Relaxed);
        }
    }
}
