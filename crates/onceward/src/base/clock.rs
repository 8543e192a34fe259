//! Wall-clock time, and where it comes from.

use std::fmt;
use std::ops::Add;
use std::time::{Duration, SystemTime};

/// "For ever": a thousand years. No lease or retention is longer, so a time in milliseconds fits a double.
pub const FOREVER: Duration = Duration::from_secs(1000 * 365 * 24 * 60 * 60);

/// Milliseconds since the Unix epoch. It is displayed in RFC 3339 form, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// How long after `earlier` this is, or zero.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(span.as_millis()).unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match jiff::Timestamp::from_millisecond(self.0) {
            Ok(time) => write!(f, "{time:.3}"),
            Err(_) => write!(f, "{} ms after the epoch", self.0),
        }
    }
}

/// A source of wall-clock time.
///
/// Leases and expiry follow the store's clock, so the embedded stores take one of these. The engine's own clock
/// only dates claims and cached copies. Timers follow tokio's clock.
pub trait Clock: Send + Sync + 'static {
    /// The current time.
    fn now(&self) -> Timestamp;
}

/// The operating system's clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Timestamp {
        Timestamp(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}
