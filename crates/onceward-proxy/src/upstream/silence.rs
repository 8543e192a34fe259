//! The timeout on an exchange that makes no progress.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// One timer that is pushed back, which costs less than a new one for each wait.
pub(super) struct Silence {
    timer: Pin<Box<Sleep>>,
    timeout: Duration,
    is_running: bool,
    /// Set by a request body that has moved, since a server is rightly silent during a long upload.
    uploaded: Option<Arc<AtomicBool>>,
}

impl Silence {
    pub(super) fn new() -> Self {
        Self {
            timer: Box::pin(sleep(Duration::ZERO)),
            timeout: Duration::ZERO,
            is_running: false,
            uploaded: None,
        }
    }

    pub(super) fn begin(&mut self, timeout: Duration, uploaded: Option<Arc<AtomicBool>>) {
        (self.timeout, self.is_running, self.uploaded) = (timeout, false, uploaded);
    }

    /// The server has sent something. The time counts again from the next wait, so a slow client is not blamed on it.
    pub(super) fn broken(&mut self) {
        self.is_running = false;
    }

    /// Ready, with the timeout, once that has run out.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Duration> {
        loop {
            if !std::mem::replace(&mut self.is_running, true) {
                self.timer.as_mut().reset(Instant::now() + self.timeout);
            }
            ready!(self.timer.as_mut().poll(context));
            if !self.uploaded.as_ref().is_some_and(|uploaded| uploaded.swap(false, Relaxed)) {
                return Poll::Ready(self.timeout);
            }
            self.is_running = false;
        }
    }
}
