//! What the engine tells about its work.

use std::time::Duration;

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It ran and succeeded.
    Success,
    /// It got an earlier call's answer.
    Replay,
    /// It was refused because an earlier call is running.
    Conflict,
    /// It was refused because the key belongs to another request or caller.
    Mismatch,
    /// It ran and reported failure.
    Failure,
    /// It ended with an unknown outcome, or met one.
    Unknown,
    /// It ran, and its result was refused because its key had been released or taken over meanwhile. The effect may
    /// therefore have happened twice.
    Superseded,
    /// The store failed, or held a record that can't be read.
    StoreError,
    /// It was refused because a bound is reached.
    Overloaded,
}

impl Outcome {
    /// Its name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Replay => "replay",
            Self::Conflict => "conflict",
            Self::Mismatch => "mismatch",
            Self::Failure => "failure",
            Self::Unknown => "unknown",
            Self::Superseded => "superseded",
            Self::StoreError => "store_error",
            Self::Overloaded => "overloaded",
        }
    }
}

/// One call's outcome.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// How it ended.
    pub outcome: Outcome,
    /// The operation's name.
    pub operation: &'a str,
    /// The caller's key: their text, so escape it.
    pub key: &'a str,
    /// The attempt that ran, or that the call met. It is 0 where no record was read.
    pub attempt: u32,
    /// How long the call took.
    pub elapsed: Duration,
}

/// Something that happened under the calls.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Signal {
    /// The store answered a batch, or failed it.
    Batch {
        /// How many operations it had.
        size: usize,
        /// How long it took.
        elapsed: Duration,
        /// Whether it failed.
        failed: bool,
    },
    /// The cache had a copy.
    CacheHit,
    /// The cache had no copy.
    CacheMiss,
    /// The cache failed or was too slow.
    CacheError,
    /// A caller got its answer before the store had it. The write is being retried.
    CompletionDelayed,
    /// The store would not take a result, so its key is done without it.
    ResultDropped,
    /// This many expired records were deleted.
    Swept(usize),
}

/// Is told what the engine does. It is called on the engine's tasks, so it must be quick.
pub trait Listener: Send + Sync + 'static {
    /// A call has ended.
    fn on_outcome(&self, event: &Event<'_>);

    /// Something happened in the store or the cache.
    fn on_signal(&self, _signal: Signal) {}
}

#[derive(Default)]
pub(crate) struct Listeners(pub(crate) Vec<Box<dyn Listener>>);

impl Listeners {
    pub(crate) fn outcome(
        &self,
        outcome: Outcome,
        operation: &str,
        key: &str,
        attempt: u32,
        started: tokio::time::Instant,
    ) {
        match outcome {
            Outcome::Unknown => tracing::warn!(operation, ?key, attempt, "the outcome of a key is unknown"),
            Outcome::Superseded => tracing::error!(
                operation,
                ?key,
                attempt,
                "a result came after its key was taken over, so the effect may have happened twice"
            ),
            _ => tracing::debug!(operation, ?key, attempt, outcome = outcome.name(), "a call has ended"),
        }
        for listener in &self.0 {
            listener.on_outcome(&Event { outcome, operation, key, attempt, elapsed: started.elapsed() });
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        self.0.iter().for_each(|listener| listener.on_signal(signal));
    }
}

/// A key as the log names it.
#[derive(Clone, Default)]
pub(crate) struct KeyName {
    pub(crate) operation: Box<str>,
    pub(crate) key: Box<str>,
}
