//! A check that runs once at a time, however many ask.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Mutex;

pub(super) struct SingleFlight<T> {
    started: AtomicU64,
    /// The number and outcome of the last run that ended.
    last: Mutex<Option<(u64, T)>>,
}

impl<T: Clone> SingleFlight<T> {
    pub(super) fn new() -> Self {
        Self { started: AtomicU64::new(0), last: Mutex::new(None) }
    }

    /// The outcome of a run that began after this call did: of `check`, or of another caller's.
    pub(super) async fn run(&self, check: impl Future<Output = T>) -> T {
        let asked_after = self.started.load(SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(number, _)| *number > asked_after) {
            return outcome.clone();
        }
        let number = self.started.fetch_add(1, SeqCst) + 1;
        last.insert((number, check.await)).1.clone()
    }
}
