//! New keys in a small table and in a large one, and the operators' calls on the large one.

use std::time::{Duration, Instant};

use anyhow::ensure;
use onceward::Engine;
use onceward::admin::Filter;
use onceward::store::{Action, Bytes, Op, Owner, RecordId, Reply, Store as _, Write};

use crate::Options;
use crate::load::Load;
use crate::report::{Table, median, megabytes, time, whole};
use crate::rig::{Rig, Store, Subject};

const SMALL: usize = 100_000;
const BATCH: usize = 5000;

pub(crate) fn run(rig: &Rig, options: &Options) -> anyhow::Result<String> {
    let runtime = tokio::runtime::Runtime::new()?;
    let calls = ["Find a key", "List 100", "Count unknown"];
    let mut table = Table::new(["Store", "Records", "On disk", "New keys/s", "p99"].into_iter().chain(calls));
    for store in
        [Store::Sqlite, Store::Postgres].into_iter().filter(|store| store.to_string().contains(&options.only))
    {
        let mut small_rate = None;
        // One run would double the small table, so that is made anew for each.
        for (records, tables, runs) in [(SMALL, options.rounds, 1), (options.records, 1, options.rounds)] {
            let (mut samples, mut size, mut times) = (Vec::new(), 0, [0.0; 3]);
            for _ in 0..tables {
                let fresh = rig.fresh(store)?;
                times = runtime.block_on(fill_and_ask(&fresh.url, records))?;
                fresh.settle();
                size = fresh.size()?;
                let server = rig.start(Subject::Layer(store), &fresh.url)?;
                for _ in 0..runs {
                    samples.push(Load::NEW_KEYS.measure(&server, options.seconds)?);
                }
            }
            let rate = median(samples.iter().map(|sample| sample.rate()).collect());
            let p99 = median(samples.iter().map(|sample| sample.p99).collect());
            let rate = format!("{} ({:.2})", whole(rate), rate / *small_rate.get_or_insert(rate));
            let cells = [store.to_string(), whole(records as f64), megabytes(size), rate, time(p99)];
            table.add(cells.into_iter().chain(times.map(time)));
            eprintln!("{table}");
        }
    }
    Ok(table.to_string())
}

/// Fills the store with copies of one real record, and times three of the operators' calls.
async fn fill_and_ask(url: &str, records: usize) -> anyhow::Result<[f64; 3]> {
    let store = onceward_stores::open(url).await?;
    let (engine, key) = (Engine::new(store.clone()), uuid::Uuid::new_v4().to_string());
    engine
        .run(&key, onceward::Fingerprint::of_bytes("payment"), async |_| {
            Ok::<_, std::io::Error>("r".repeat(80))
        })
        .await?;
    let model = engine.admin().find(&key).await?.remove(0).id;
    let [Reply::Found(record)] = &store.apply(&[Op { id: model, action: Action::Read }]).await?[..] else {
        anyhow::bail!("the first record is gone");
    };
    let (head, result): (Bytes, _) = (record.head.clone(), record.result.clone());

    // Ids spread evenly over the namespace and written in order: new keys then land all over the index, as in a
    // table that grew by itself, and filling takes a minute and not an hour.
    for first in (0..records).step_by(BATCH) {
        let claim = |index: usize| {
            let mut id: [u8; 32] = rand::random();
            id[..6].copy_from_slice(&model.0[..6]);
            id[6..14].copy_from_slice(&(u64::MAX / records as u64 * index as u64).to_be_bytes());
            let (lease, keep) = (Duration::ZERO, Duration::from_secs(24 * 3600));
            let write =
                Write { owner: Owner::random(), head: head.clone(), result: result.clone(), lease, keep };
            Op { id: RecordId(id), action: Action::Claim(write) }
        };
        let ops: Vec<_> = (first..records.min(first + BATCH)).map(claim).collect();
        ensure!(
            store.apply(&ops).await?.iter().all(|reply| *reply == Reply::Applied),
            "a record was not written"
        );
    }

    let (admin, mut started) = (engine.admin(), Instant::now());
    let mut lap = || std::mem::replace(&mut started, Instant::now()).elapsed().as_secs_f64() * 1e6;
    ensure!(admin.find(&key).await?.len() == 1, "the key was not found");
    let find = lap();
    ensure!(admin.list(&Filter::default(), None, 100).await?.keys.len() >= 100, "the page is short");
    let list = lap();
    ensure!(admin.count_unknown().await? == 0, "a key is unknown");
    Ok([find, list, lap()])
}
