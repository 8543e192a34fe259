//! Listeners and metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use onceward::metrics::{Metrics, watch};
use onceward::store::MemoryCache;
use onceward::{Event, Listener, Policy};
use parking_lot::Mutex;

use crate::cache::{Flaw, Flawed};
use crate::support::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Listener for Log {
    fn on_outcome(&self, event: &Event<'_>) {
        let Event { outcome, operation, key, attempt, elapsed, .. } = event;
        self.0.lock().push(format!("{} {operation} {key} {attempt} {elapsed:?}", outcome.name()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_listener_is_told_each_outcome_once() {
    let log = Log::default();
    let rig = Rig::with(|engine| engine.listener(log.clone()).max_in_flight(2));
    let pay = rig.pay();
    let (holder, other) = (Holder::start(&pay, "k").await, Holder::start(&pay, "other").await);
    retry(&pay, "third").await.unwrap_err();
    other.cancel().await;
    retry(&pay, "k").await.unwrap_err();
    holder.end(Ok(1)).await.unwrap();
    retry(&pay, "k").await.unwrap();
    pay.call("k").arguments(&1).run(async |_| Ok::<u32, ()>(1)).await.unwrap_err();
    ends(&pay, "failed", Err(Bank::Unreachable)).await.unwrap_err();
    rig.faults.down();
    retry(&pay, "k").await.unwrap_err();
    let expected = [
        "overloaded pay third 0 0ns",
        "unknown pay other 1 0ns",
        "conflict pay k 1 0ns",
        "success pay k 1 1ms",
        "replay pay k 1 0ns",
        "mismatch pay k 1 0ns",
        "failure pay failed 1 0ns",
        "store_error pay k 0 100ms",
    ];
    assert_eq!(*log.0.lock(), expected);
}

/// Each series by its name and label values. A histogram counts its samples.
#[derive(Default)]
struct Series(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

struct Samples(Arc<AtomicU64>);

impl metrics::HistogramFn for Samples {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Series {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let name = key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
        self.0.lock().entry(name).or_default().clone()
    }

    fn get(&self, name: &str) -> u64 {
        self.0.lock()[&format!("onceward_{name}")].load(SeqCst)
    }
}

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Samples(self.cell(key))))
    }
}

#[tokio::test(start_paused = true)]
async fn every_series_starts_at_zero_and_counts() {
    let series = Series::default();
    let metrics = metrics::with_local_recorder(&series, Metrics::register);
    let rig = Rig::with(|engine| engine.listener(metrics).cache(MemoryCache::default()).sweeps(true));
    assert_eq!(Vec::from_iter(series.0.lock().values().map(|value| value.load(SeqCst))), [0; 18]);

    let pay = rig.pay_with(Policy::new().ttl(SECOND));
    ends(&pay, "k", Ok(1)).await.unwrap();
    retry(&pay, "k").await.unwrap();
    assert_eq!(["store_batch_size", "store_duration_seconds"].map(|name| series.get(name)), [2, 2]);
    rig.faults.once(onceward_testkit::Fault::Hang, is_completion);
    rig.faults.once(onceward_testkit::Fault::Hang, is_completion);
    ends(&pay, "late", Ok(1)).await.unwrap();
    sleep(LEASE * 2).await;
    for (name, count) in [
        ("operations_total success", 2),
        ("operations_total replay", 1),
        ("cache_gets_total hit", 1),
        ("cache_gets_total miss", 2),
        ("store_errors_total", 2),
        ("delayed_completions_total", 1),
        ("swept_records_total", 2),
    ] {
        assert_eq!(series.get(name), count, "{name}");
    }
    assert_eq!(series.0.lock().len(), 18);
}

#[tokio::test(start_paused = true)]
async fn a_failed_look_up_is_neither_a_hit_nor_a_miss() {
    let series = Series::default();
    let metrics = metrics::with_local_recorder(&series, Metrics::register);
    let rig = Rig::with(|engine| engine.listener(metrics).namespace("shop").cache(Flawed::new(Flaw::Fails)));
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    let names = ["cache_gets_total hit", "cache_gets_total miss", "cache_errors_total"];
    assert_eq!(names.map(|name| series.get(name)), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_gauges_count_work_here_and_unknown_keys_anywhere() {
    let (series, rig) = (Series::default(), Rig::new());
    tokio::spawn(metrics::with_local_recorder(&series, || watch(&rig.engine, SECOND)));
    let gauges = || ["in_flight", "unknown_keys"].map(|name| f64::from_bits(series.get(name)));
    assert_eq!(gauges(), [0.0, 0.0]);
    let _holder = Holder::start(&rig.pay(), "running").await;
    make_unknown(&rig.peer().pay(), "1").await;
    make_unknown(&rig.peer().pay(), "2").await;
    sleep(SECOND * 2).await;
    assert_eq!(gauges(), [1.0, 2.0]);
}
