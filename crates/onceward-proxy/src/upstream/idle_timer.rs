//! Times out a request that makes no progress in either direction.
//!
//! hyper has no such timeout, and one around the whole request would cut off long uploads and streamed responses.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper_util::client::legacy::connect::CaptureConnection;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep};

/// When an HTTP/1.1 connection was opened or last read from. It counts bytes that hyper does not report, such as a 1xx
/// response or part of a head.
pub(super) type LastRead = Arc<Mutex<Instant>>;

/// Reuses one `Sleep`, which costs less than a new one for each wait.
pub(super) struct IdleTimer {
    sleep: Pin<Box<Sleep>>,
    timeout: Duration,
    is_running: bool,
    /// Set when the request body makes progress, since a server need send nothing during a long upload.
    upload_progress: Option<Arc<AtomicBool>>,
    /// For HTTP/1.1, the request's connection, which has a [`LastRead`] among its extras.
    connection: Option<CaptureConnection>,
}

impl IdleTimer {
    pub(super) fn new(
        timeout: Duration,
        upload_progress: Option<Arc<AtomicBool>>,
        connection: Option<CaptureConnection>,
    ) -> Self {
        Self { sleep: Box::pin(sleep(timeout)), timeout, is_running: false, upload_progress, connection }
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
            if self.upload_progress.as_ref().is_some_and(|progress| progress.swap(false, Relaxed)) {
                self.is_running = false;
                continue;
            }
            match self.last_read().map(|last_read| last_read + self.timeout) {
                Some(deadline) if deadline > self.sleep.deadline() => self.sleep.as_mut().reset(deadline),
                _ => return Poll::Ready(self.timeout),
            }
        }
    }

    fn last_read(&self) -> Option<Instant> {
        let mut extras = http::Extensions::new();
        match &*self.connection.as_ref()?.connection_metadata() {
            Some(connection) => connection.get_extras(&mut extras),
            // Connecting has its own timeout, after which the request is known not to have been sent.
            None => return Some(Instant::now()),
        }
        extras.get::<LastRead>().map(|last_read| *last_read.lock())
    }
}
