//! Clocks that a test controls.

use std::sync::Arc;
use std::time::Duration;

use onceward::{Clock, Timestamp};
use parking_lot::Mutex;
use tokio::time::Instant;

/// 2030-01-01T00:00:00Z. A fixed start makes runs repeatable.
const START: Timestamp = Timestamp(1_893_456_000_000);

/// A clock that stands still until it is moved. Its clones show the same time.
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<Mutex<Timestamp>>);

impl ManualClock {
    /// A clock at the start of 2030.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(START)))
    }

    /// Moves it forward, by whole milliseconds.
    pub fn advance(&self, span: Duration) {
        let mut now = self.0.lock();
        *now = *now + span;
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Timestamp {
        *self.0.lock()
    }
}

/// A clock that follows tokio's, so that leases and timers keep in step while time is paused.
///
/// Make it and read it inside the runtime: other threads do not see paused time.
#[derive(Clone, Copy, Debug)]
pub struct TokioClock(Instant);

impl TokioClock {
    /// A clock that is now at the start of 2030.
    pub fn new() -> Self {
        Self(Instant::now())
    }
}

impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for TokioClock {
    fn now(&self) -> Timestamp {
        START + self.0.elapsed()
    }
}
