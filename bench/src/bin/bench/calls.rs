//! The ways in that are not HTTP, and sweeping, timed in this process.

use std::io;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;
use onceward::policy::OnConflict;
use onceward::{Attempt, Engine, Error, Fingerprint, Policy, idempotent};
use onceward_sql::SqlStore;

use crate::bodies::Body;
use crate::report::{Table, time, whole};
use crate::rig::{Rig, Store};
use crate::{Options, grpc};

const CALLERS: usize = 64;
const POLL: usize = 500;

type Cell = anyhow::Result<String>;
/// Gives its cell of the table for the store at a URL.
type Measure<'a> = &'a dyn Fn(&str) -> Cell;

pub(crate) fn run(rig: &Rig, options: &Options) -> anyhow::Result<String> {
    let (runtime, period) = (tokio::runtime::Runtime::new()?, Duration::from_secs(1));
    let mut table = Table::new([String::new()].into_iter().chain(Store::ALL.map(|store| store.to_string())));
    let measures: [(&str, Measure<'_>); 10] = [
        ("Engine calls/s", &|url| runtime.block_on(engine_calls(url, period, 50))),
        ("The same with results of 100 KB", &|url| runtime.block_on(engine_calls(url, period, 100_000))),
        ("Macro calls/s", &|url| runtime.block_on(macro_calls(url, period))),
        ("Operations of 3 steps/s", &|url| runtime.block_on(stepped_calls(url, period))),
        ("One operation of 500 steps", &|url| runtime.block_on(long_operation(url))),
        ("1,000 waiters answered, after the holder", &|url| runtime.block_on(waiters(url))),
        ("Leased inbox, events/s", &|url| runtime.block_on(leased_inbox(url, period))),
        ("One consumer, a transaction an event, events/s", &|url| runtime.block_on(inbox(url, period, 1))),
        ("One consumer, polls of 500, events/s", &|url| runtime.block_on(inbox(url, period, POLL))),
        ("Swept records/s", &|url| runtime.block_on(sweep(url))),
    ];
    for (label, measure) in measures.iter().filter(|(label, _)| label.contains(&options.only)) {
        let cells: Vec<_> =
            Store::ALL.iter().map(|store| measure(&rig.fresh(*store)?.url)).collect::<Result<_, _>>()?;
        eprintln!("{label}: {cells:?}");
        table.add([label.to_string()].into_iter().chain(cells));
    }
    Ok(format!("{table}\n{}", runtime.block_on(grpc::run())?))
}

async fn open(url: &str) -> anyhow::Result<Engine> {
    Ok(Engine::builder(onceward_stores::open(url).await?).sweeps(false).build()?)
}

fn new_key() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// Calls `call` from many tasks for `period`, or until they have made `most` calls, and gives the rate.
async fn rate<Fut>(period: Duration, most: usize, call: impl Fn() -> Fut + Clone + Send + 'static) -> Cell
where
    Fut: Future<Output = anyhow::Result<()>> + Send,
{
    let started = Instant::now();
    let caller = |_| {
        let call = call.clone();
        tokio::spawn(async move {
            let mut count = 0;
            while started.elapsed() < period && count < most / CALLERS {
                call().await?;
                count += 1;
                tokio::task::coop::consume_budget().await;
            }
            anyhow::Ok(count)
        })
    };
    let count: usize = try_join_all((0..CALLERS).map(caller)).await?.into_iter().sum::<Result<_, _>>()?;
    Ok(whole(count as f64 / started.elapsed().as_secs_f64()))
}

async fn engine_calls(url: &str, period: Duration, result_bytes: usize) -> Cell {
    let engine = open(url).await?;
    let call = move || {
        let engine = engine.clone();
        async move {
            let operation = |_| async { io::Result::Ok("r".repeat(result_bytes)) };
            Ok(engine.run(&new_key(), Fingerprint::of(&100)?, operation).await.map(drop)?)
        }
    };
    rate(period, (500 << 20) / (result_bytes + 250), call).await
}

#[idempotent(engine = engine, name = "pay", key = _key)]
async fn pay(engine: &Engine, _key: String, payment: &serde_json::Value) -> io::Result<usize> {
    Ok(usize::from(payment.is_object()))
}

async fn macro_calls(url: &str, period: Duration) -> Cell {
    let shared = std::sync::Arc::new((open(url).await?, serde_json::from_str(&Body::Payment.text())?));
    let call = move || {
        let shared = shared.clone();
        async move { Ok(pay(&shared.0, new_key(), &shared.1).await.map(drop)?) }
    };
    rate(period, 2_000_000, call).await
}

async fn run_steps(engine: Engine, count: usize) -> anyhow::Result<()> {
    let steps = |attempt: Attempt| async move {
        for index in 0..count {
            attempt.step(&format!("step-{index}"), |_| async { io::Result::Ok(new_key()) }).await?;
        }
        Ok::<_, Error<io::Error>>(())
    };
    Ok(engine.run(&new_key(), Fingerprint::none(), steps).await?)
}

async fn stepped_calls(url: &str, period: Duration) -> Cell {
    let engine = open(url).await?;
    rate(period, 1_000_000, move || run_steps(engine.clone(), 3)).await
}

async fn long_operation(url: &str) -> Cell {
    let (engine, started) = (open(url).await?, Instant::now());
    run_steps(engine, 500).await?;
    Ok(time(started.elapsed().as_secs_f64() * 1e6))
}

async fn waiters(url: &str) -> Cell {
    let operation = open(url).await?.operation("wait", Policy::new().on_conflict(OnConflict::Wait))?;
    let ends = Instant::now() + Duration::from_millis(700);
    let call = |_| {
        let operation = operation.clone();
        let work = move |_| async move {
            tokio::time::sleep_until(ends.into()).await;
            io::Result::Ok(new_key())
        };
        tokio::spawn(async move { operation.call("key").run(work).await })
    };
    let answers: Vec<String> =
        try_join_all((0..=1000).map(call)).await?.into_iter().collect::<Result<_, _>>()?;
    let waited = ends.elapsed();
    ensure!(answers.iter().all(|answer| *answer == answers[0]), "the answers differ");
    Ok(time(waited.as_secs_f64() * 1e6))
}

async fn leased_inbox(url: &str, period: Duration) -> Cell {
    let inbox = open(url).await?.inbox("bench", Policy::new())?;
    let call = move || {
        let inbox = inbox.clone();
        async move {
            ensure!(
                inbox.handle_at_least_once(&new_key(), |_| async { io::Result::Ok(()) }).await.should_ack(),
                "an event failed"
            );
            Ok(())
        }
    };
    rate(period, 2_000_000, call).await
}

async fn inbox(url: &str, period: Duration, poll: usize) -> Cell {
    macro_rules! consume {
        ($store:ident) => {{
            let (inbox, pool) = (Engine::new($store.clone()).inbox("bench", Policy::new())?, $store.pool());
            let (started, mut count) = (Instant::now(), 0);
            while started.elapsed() < period {
                let mut transaction = pool.begin().await?;
                let events = (0..poll).map(|_| new_key());
                count += inbox.mark_batch($store.join(&mut transaction), events, |id| id).await?.len();
                transaction.commit().await?;
            }
            whole(count as f64 / started.elapsed().as_secs_f64())
        }};
    }
    if onceward_stores::Kind::of(url)? != onceward_stores::Kind::Sql {
        return Ok(String::new());
    }
    Ok(match SqlStore::open(url).await? {
        SqlStore::Sqlite(store) => consume!(store),
        SqlStore::Postgres(store) => consume!(store),
        SqlStore::Mysql(store) => consume!(store),
    })
}

async fn sweep(url: &str) -> Cell {
    let engine = open(url).await?;
    let brief = engine.operation("brief", Policy::new().ttl(Duration::from_millis(1)))?;
    let call = move || {
        let brief = brief.clone();
        async move { Ok(brief.call(&new_key()).run(|_| async { io::Result::Ok(()) }).await?) }
    };
    rate(Duration::from_secs(10), 64_000, call).await?;
    tokio::time::sleep(Duration::from_millis(10)).await;
    let started = Instant::now();
    let swept = engine.admin().sweep(drop).await?;
    // Redis expires records itself.
    Ok(if swept == 0 { String::new() } else { whole(swept as f64 / started.elapsed().as_secs_f64()) })
}
