//! Times out a request that makes no progress in either direction.
//!
//! hyper has no such timeout, and one around the whole request would cut off long uploads and streamed responses.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// Reuses one `Sleep`, which costs less than a new one for each wait.
pub(super) struct IdleTimer {
    sleep: Pin<Box<Sleep>>,
    timeout: Duration,
    is_running: bool,
    /// Set when the request body makes progress, since a server need send nothing during a long upload.
    upload_progress: Option<Arc<AtomicBool>>,
}

impl IdleTimer {
    pub(super) fn new() -> Self {
        Self {
            sleep: Box::pin(sleep(Duration::ZERO)),
            timeout: Duration::ZERO,
            is_running: false,
            upload_progress: None,
        }
    }

    pub(super) fn start(&mut self, timeout: Duration, upload_progress: Option<Arc<AtomicBool>>) {
        (self.timeout, self.is_running, self.upload_progress) = (timeout, false, upload_progress);
    }

    /// Call it when the server sends something. Counting restarts at the next poll, so time spent waiting for a slow
    /// client does not count against the server.
    pub(super) fn reset(&mut self) {
        self.is_running = false;
    }

    /// Returns the timeout once it has elapsed.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Duration> {
        loop {
            if !std::mem::replace(&mut self.is_running, true) {
                self.sleep.as_mut().reset(Instant::now() + self.timeout);
            }
            ready!(self.sleep.as_mut().poll(context));
            if !self.upload_progress.as_ref().is_some_and(|progress| progress.swap(false, Relaxed)) {
                return Poll::Ready(self.timeout);
            }
            self.is_running = false;
        }
    }
}
