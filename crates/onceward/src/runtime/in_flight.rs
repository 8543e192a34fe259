//! The count of work in flight, which bounds it and lets it drain.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::Notify;

pub(super) struct InFlightCount {
    count: AtomicUsize,
    pub(super) max: usize,
    closed: AtomicBool,
    became_idle: Notify,
}

impl InFlightCount {
    pub(super) fn new(max: usize) -> Self {
        Self { count: AtomicUsize::new(0), max, closed: AtomicBool::new(false), became_idle: Notify::new() }
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    pub(super) fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub(super) async fn idle(&self) {
        loop {
            let became_idle = self.became_idle.notified();
            if self.count() == 0 {
                return;
            }
            became_idle.await;
        }
    }

    pub(super) fn enter(&self) {
        self.count.fetch_add(1, SeqCst);
    }

    pub(super) fn leave(&self) {
        if self.count.fetch_sub(1, SeqCst) == 1 && self.is_closed() {
            self.became_idle.notify_waiters();
        }
    }
}
