//! The count of work in flight, which bounds it and lets it drain.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::Notify;

use super::{Engine, sweeper};
use crate::{Refusal, nesting};

pub(super) struct Work {
    count: AtomicUsize,
    most: usize,
    closed: AtomicBool,
    became_idle: Notify,
}

impl Work {
    pub(super) fn new(most: usize) -> Self {
        Self { count: AtomicUsize::new(0), most, closed: AtomicBool::new(false), became_idle: Notify::new() }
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
}

/// One piece of work in flight, for as long as it lives.
pub(crate) struct Busy(Engine);

impl Busy {
    /// Admits a new call, if there is room.
    pub(crate) fn admit(engine: &Engine) -> Result<Self, Refusal> {
        sweeper::ensure_running(engine);
        // Counted before the checks, so that a drain that has closed the engine sees every call that got in.
        let busy = Self::follow_up(engine);
        let work = &engine.0.work;
        // An operation's nested calls get in during a drain, or it could not finish.
        if work.is_closed() && !nesting::is_nested() {
            Err(Refusal::Overloaded("the server is shutting down"))
        } else if work.count() > work.most {
            Err(Refusal::Overloaded("too much work is in flight"))
        } else {
            Ok(busy)
        }
    }

    /// Counts work that an admitted call leaves behind, which can't be refused.
    pub(crate) fn follow_up(engine: &Engine) -> Self {
        engine.0.work.count.fetch_add(1, SeqCst);
        Self(engine.clone())
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let work = &self.0.0.work;
        if work.count.fetch_sub(1, SeqCst) == 1 && work.is_closed() {
            work.became_idle.notify_waiters();
        }
    }
}
