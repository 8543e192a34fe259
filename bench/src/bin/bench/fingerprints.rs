//! The canonical JSON fingerprint, beside parsing to a `serde_json::Value`, writing that sorted, and hashing it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use onceward::fingerprint::{Hasher, Selection};
use sha2::{Digest, Sha256};

use crate::Options;
use crate::bodies::Body;
use crate::report::{Table, median, time, whole};

pub(crate) fn run(options: &Options) -> String {
    let sizes = [1000, 100_000, 10_000_000];
    let bodies = [Body::Orders, Body::Numbers, Body::Doubles, Body::Text]
        .into_iter()
        .flat_map(|shape| sizes.map(shape));
    let bodies = [Body::Payment].into_iter().chain(bodies).chain([Body::Members(100_000)]);
    let mut table = Table::new(["Body", "Time", "MB/s", "Through `Value`"]);
    for body in bodies.filter(|body| body.to_string().contains(&options.only)) {
        let (text, everything) = (body.text(), Selection::default());
        let ours = || {
            let mut hasher = Hasher::new();
            hasher.json(black_box(text.as_bytes()), &everything);
            black_box(hasher.finish());
        };
        let through_value = || {
            let mut value: serde_json::Value =
                serde_json::from_str(black_box(&text)).expect("the body is JSON");
            // It does nothing unless another crate has made maps keep their order.
            value.sort_all_objects();
            black_box(Sha256::digest(serde_json::to_vec(&value).expect("a value can be written")));
        };
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..options.rounds).map(|_| (micros(ours), micros(through_value))).unzip();
        let (ours, theirs) = (median(ours), median(theirs));
        table.add([
            body.to_string(),
            time(ours),
            whole(text.len() as f64 / ours),
            format!("{:.1} × as long", theirs / ours),
        ]);
    }
    table.to_string()
}

fn micros(work: impl Fn()) -> f64 {
    work();
    let (started, mut count) = (Instant::now(), 0.0);
    while started.elapsed() < Duration::from_millis(300) {
        work();
        count += 1.0;
    }
    started.elapsed().as_secs_f64() * 1e6 / count
}
