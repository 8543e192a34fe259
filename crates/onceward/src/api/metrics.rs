//! Metrics through the [`metrics`] crate. No label holds request data.
//!
//! Install a recorder, add [`Metrics`] as a listener, and spawn [`watch`] for the gauges.

use std::time::Duration;

use metrics::{
    Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

use crate::base::{Event, Listener, Outcome, Signal};
use crate::runtime::Engine;

/// The name of the histogram of a batch's time in the store, for choosing its buckets.
pub const STORE_DURATION: &str = "onceward_store_duration_seconds";
/// The name of the histogram of operations in a batch, for choosing its buckets.
pub const BATCH_SIZE: &str = "onceward_store_batch_size";

const OUTCOMES: [Outcome; 9] = {
    use Outcome::{
        Conflict, Failure, Mismatch, Overloaded, Replay, StoreError, Success, Superseded, Unknown,
    };
    [Success, Replay, Conflict, Mismatch, Failure, Unknown, Superseded, StoreError, Overloaded]
};

/// A listener that keeps the counters and histograms.
pub struct Metrics {
    outcomes: [(Outcome, Counter); OUTCOMES.len()],
    cache_hits: Counter,
    cache_misses: Counter,
    cache_errors: Counter,
    store_errors: Counter,
    delayed_completions: Counter,
    dropped_results: Counter,
    swept: Counter,
    store_duration: Histogram,
    batch_size: Histogram,
}

macro_rules! described {
    ($kind:ident, $describe:ident, $name:expr, $help:literal $(, $label:literal => $value:expr)?) => {{
        $describe!($name, $help);
        $kind!($name $(, $label => $value)?)
    }};
}

macro_rules! zeroed_counter {
    ($($arguments:tt)*) => {{
        let counter = described!(counter, describe_counter, $($arguments)*);
        counter.increment(0);
        counter
    }};
}

impl Metrics {
    /// Registers every series, at zero, with the recorder that is installed now.
    pub fn register() -> Self {
        let calls = |outcome: Outcome| zeroed_counter!("onceward_operations_total", "Keyed calls, by how they ended.", "outcome" => outcome.name());
        let gets = |result| zeroed_counter!("onceward_cache_gets_total", "Cache look-ups that were answered.", "result" => result);
        Self {
            outcomes: OUTCOMES.map(|outcome| (outcome, calls(outcome))),
            cache_hits: gets("hit"),
            cache_misses: gets("miss"),
            cache_errors: zeroed_counter!(
                "onceward_cache_errors_total",
                "Cache calls that failed or timed out."
            ),
            store_errors: zeroed_counter!("onceward_store_errors_total", "Batches that the store failed."),
            delayed_completions: zeroed_counter!(
                "onceward_delayed_completions_total",
                "Answers that were given before the store had them."
            ),
            dropped_results: zeroed_counter!(
                "onceward_dropped_results_total",
                "Results that the store would not take."
            ),
            swept: zeroed_counter!("onceward_swept_records_total", "Expired records that were deleted."),
            store_duration: described!(
                histogram,
                describe_histogram,
                STORE_DURATION,
                "A batch's time in the store."
            ),
            batch_size: described!(histogram, describe_histogram, BATCH_SIZE, "Operations in a batch."),
        }
    }
}

impl Listener for Metrics {
    fn on_outcome(&self, event: &Event<'_>) {
        if let Some((_, counter)) = self.outcomes.iter().find(|(outcome, _)| *outcome == event.outcome) {
            counter.increment(1);
        }
    }

    fn on_signal(&self, signal: Signal) {
        match signal {
            Signal::Batch { size, elapsed, failed } => {
                self.batch_size.record(size as f64);
                self.store_duration.record(elapsed);
                self.store_errors.increment(failed.into());
            }
            Signal::CacheHit => self.cache_hits.increment(1),
            Signal::CacheMiss => self.cache_misses.increment(1),
            Signal::CacheError => self.cache_errors.increment(1),
            Signal::CompletionDelayed => self.delayed_completions.increment(1),
            Signal::ResultDropped => self.dropped_results.increment(1),
            Signal::Swept(count) => self.swept.increment(count as u64),
        }
    }
}

/// Registers the gauges at zero, and gives the future that keeps them current until it is dropped.
///
/// Unknown keys are counted in the store, since a crashed process counts nothing. That is done every `period`, or
/// less often where counting would otherwise take more than a hundredth of the time.
pub fn watch(engine: &Engine, period: Duration) -> impl Future<Output = ()> + Send + use<> {
    let in_flight =
        described!(gauge, describe_gauge, "onceward_in_flight", "Calls that are running or being recorded.");
    let unknown =
        described!(gauge, describe_gauge, "onceward_unknown_keys", "Keys whose outcome is unknown.");
    let unfit = described!(
        gauge,
        describe_gauge,
        "onceward_store_unfit",
        "1 while the store is unfit or has lost its records."
    );
    unfit.set(0);
    in_flight.set(0);
    unknown.set(0);
    let engine = engine.clone();
    async move {
        let sample = async {
            loop {
                in_flight.set(engine.in_flight() as f64);
                unfit.set(u8::from(engine.0.monitor.require_healthy().is_err()));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let count = async {
            loop {
                let started = tokio::time::Instant::now();
                let counted = engine.admin().count_unknown().await.map(|count| unknown.set(count as f64));
                let rest = counted.map_or(period, |()| period.max(started.elapsed() * 100));
                tokio::time::sleep(rest).await;
            }
        };
        tokio::join!(sample, count);
    }
}
