//! A store that becomes unfit, loses its records or takes no writes while engines run on it.

use std::sync::Arc;

use futures_util::future::join_all;
use onceward::admin::Filter;
use onceward::store::{Action, BoxFuture, Durability, MemoryStore, Op, Page, Reply, Scan, Store, StoreError};
use onceward::{Engine, Error, Operation, Policy, Refusal};
use onceward_testkit::TokioClock;
use parking_lot::Mutex;

use crate::support::*;

const SHARDS: usize = 6;
/// Longer than the time between two looks at the store.
const SOON: std::time::Duration = SECOND.saturating_mul(3);

type Shards = Vec<Arc<MemoryStore>>;

/// A sharded server whose data can be taken away and put back. Scans see its first shard only.
#[derive(Clone)]
struct Server(Arc<Mutex<State>>);

struct State {
    clock: TokioClock,
    shards: Shards,
    generation: u64,
    batches: usize,
    is_volatile: bool,
    is_unfit: bool,
    is_down: bool,
    is_read_only: bool,
}

impl Server {
    fn new() -> Self {
        let server = Self(Arc::new(Mutex::new(State {
            clock: TokioClock::new(),
            shards: Vec::new(),
            generation: 0,
            batches: 0,
            is_volatile: false,
            is_unfit: false,
            is_down: false,
            is_read_only: false,
        })));
        server.flush();
        server
    }

    /// Empties it under the open connections, and gives what it had.
    fn flush(&self) -> Shards {
        let clock = self.0.lock().clock;
        let empty = (0..SHARDS).map(|_| Arc::new(MemoryStore::new().with_clock(clock))).collect();
        std::mem::replace(&mut self.0.lock().shards, empty)
    }

    fn restart_with(&self, shards: Shards) {
        let mut state = self.0.lock();
        (state.shards, state.generation) = (shards, state.generation + 1);
    }

    fn restart_empty(&self) -> Shards {
        self.0.lock().generation += 1;
        self.flush()
    }

    /// A new engine that has served a key.
    async fn instance(&self, key: &str) -> (Engine, Operation) {
        let engine = Engine::new(self.clone());
        let pay = engine.operation("pay", Policy::new().ttl(DAY * 1000)).unwrap();
        assert_eq!(ends(&pay, key, Ok(1)).await.unwrap(), 1);
        (engine, pay)
    }

    fn answer(&self, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
        let mut state = self.0.lock();
        state.batches += 1;
        if state.is_down || (state.is_read_only && ops.iter().any(|op| !matches!(op.action, Action::Read))) {
            return Err(StoreError::not_applied("it refuses"));
        }
        Ok(ops
            .iter()
            .map(|op| state.shards[op.id.spread() as usize % SHARDS].apply_now(op).unwrap())
            .collect())
    }
}

impl Store for Server {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move {
            sleep(MS).await;
            self.answer(ops)
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        let first = self.0.lock().shards[0].clone();
        Box::pin(async move { first.scan(scan).await })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        let first = self.0.lock().shards[0].clone();
        Box::pin(async move { first.sweep(limit).await })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async { Ok(Durability { durable: true, detail: String::new() }) })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(std::future::ready(match *self.0.lock() {
            State { is_down: true, .. } => Err(StoreError::not_applied("it is down")),
            State { is_unfit: true, .. } => Err(StoreError::setup("it evicts")),
            _ => Ok(()),
        }))
    }

    fn is_volatile(&self) -> bool {
        self.0.lock().is_volatile
    }

    fn generation(&self) -> u64 {
        self.0.lock().generation
    }

    fn location(&self) -> String {
        "test://".into()
    }
}

async fn health(engine: &Engine) -> &'static str {
    engine.admin().health().await.map_or_else(|unhealthy| unhealthy.name(), |()| "ok")
}

async fn is_refused(pay: &Operation, key: &str, cause: &str) {
    assert_is!(retry(pay, key).await, Err(Error::NotRun(Refusal::Store(error))) if error.to_string().contains(cause));
}

#[tokio::test(start_paused = true)]
async fn an_unfit_store_is_refused_until_it_is_mended() {
    let server = Server::new();
    let (engine, pay) = server.instance("old").await;
    server.0.lock().is_unfit = true;
    sleep(SOON).await;
    is_refused(&pay, "new", "it evicts").await;
    assert_eq!(health(&engine).await, "store_unfit");
    let unguarded = engine.operation("log", Policy::new().enabled(false)).unwrap();
    assert_eq!(ends(&unguarded, "new", Ok(3)).await.unwrap(), 3);

    server.0.lock().is_down = true;
    sleep(SOON).await;
    assert_eq!(health(&engine).await, "store_unfit");
    server.0.lock().is_down = false;
    server.0.lock().is_unfit = false;
    sleep(SOON).await;
    assert_eq!((retry(&pay, "old").await.unwrap(), attempt(&pay, "new").await.unwrap()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_restarts_empty_doubles_nothing_and_serves_again_once_restored() {
    let server = Server::new();
    let (engine, pay) = server.instance("k").await;
    let backup = server.restart_empty();
    is_refused(&pay, "k", "accept-loss").await;
    assert_eq!(health(&engine).await, "store_lost_records");
    server.restart_with(backup);
    sleep(SOON).await;
    assert_eq!((retry(&pay, "k").await.unwrap(), health(&engine).await), (1, "ok"));
}

#[tokio::test(start_paused = true)]
async fn any_one_shard_that_restarts_empty_is_noticed() {
    for shard in 0..SHARDS {
        let server = Server::new();
        let (_, pay) = server.instance("k").await;
        let mut shards = server.flush();
        shards[shard] = server.flush().remove(0);
        server.restart_with(shards);
        is_refused(&pay, "new", "has lost records").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_loss_under_open_connections_is_noticed_within_seconds() {
    let server = Server::new();
    let (_, pay) = server.instance("k").await;
    server.flush();
    sleep(SOON).await;
    is_refused(&pay, "k", "has lost records").await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_starts_after_a_loss_does_not_hide_it() {
    let server = Server::new();
    let (_, pay) = server.instance("k").await;
    server.restart_empty();
    let _newcomer = server.instance("other").await;
    is_refused(&pay, "k", "has lost records").await;
    sleep(LEASE).await;
    is_refused(&pay, "k", "has lost records").await;
}

#[tokio::test(start_paused = true)]
async fn an_accepted_loss_lets_every_instance_go_on_and_covers_no_later_one() {
    let server = Server::new();
    let ((_, first), (_, second)) = (server.instance("1").await, server.instance("2").await);
    let accept = async || {
        Engine::builder(server.clone()).sweeps(false).build().unwrap().admin().accept_loss().await.unwrap();
        sleep(SOON).await;
    };
    server.restart_empty();
    let (_, newcomer) = server.instance("3").await;
    is_refused(&first, "1", "has lost records").await;
    accept().await;
    for (pay, key) in [(&first, "1"), (&second, "2"), (&newcomer, "4")] {
        assert_eq!(ends(pay, key, Ok(2)).await.unwrap(), 2);
    }

    let old_backup = server.restart_empty();
    is_refused(&second, "2", "has lost records").await;
    accept().await;
    assert_eq!(ends(&first, "5", Ok(5)).await.unwrap(), 5);
    server.restart_with(old_backup);
    is_refused(&first, "5", "has lost records").await;
}

#[tokio::test(start_paused = true)]
async fn outages_sweeps_pauses_and_other_instances_are_no_loss() {
    let server = Server::new();
    let instances = join_all(["1", "2", "3"].map(|key| server.instance(key))).await;
    server.0.lock().is_down = true;
    sleep(DAY).await;
    assert_eq!(health(&instances[0].0).await, "store_unavailable");
    server.0.lock().is_down = false;
    server.restart_with(server.flush());
    server.instance("4").await.0.admin().sweep(drop).await.unwrap();
    for (number, (engine, pay)) in instances.iter().enumerate() {
        assert_eq!(attempt(pay, &format!("new {number}")).await.unwrap(), 1);
        assert_eq!((retry(pay, "1").await.unwrap(), health(engine).await), (1, "ok"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_engine_leaves_its_store_alone_and_checks_it_before_its_next_run() {
    let server = Server::new();
    let (_, pay) = server.instance("k").await;
    sleep(DAY / 24).await;
    let batches = server.0.lock().batches;
    sleep(DAY).await;
    assert_eq!(server.0.lock().batches, batches);
    server.flush();
    is_refused(&pay, "k", "has lost records").await;
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_call_pays_no_round_trip_and_a_crowd_shares_one_check() {
    let server = Server::new();
    let (_, pay) = server.instance("first").await;
    sleep(SECOND).await;
    let batches_of = async |keys: std::ops::Range<u32>| {
        let before = server.0.lock().batches;
        join_all(keys.map(async |key| ends(&pay, &key.to_string(), Ok(key)).await.unwrap())).await;
        server.0.lock().batches - before
    };
    assert_eq!(batches_of(0..1).await, 2);
    server.restart_with(server.flush());
    assert!(batches_of(1..100).await <= 8);
    assert_eq!(batches_of(100..101).await, 2);
}

#[tokio::test(start_paused = true)]
async fn canaries_show_in_no_listing_and_a_short_lived_engine_writes_none() {
    let server = Server::new();
    let command = Engine::builder(server.clone()).sweeps(false).build().unwrap();
    sleep(LEASE).await;
    assert_eq!(server.0.lock().batches, 0);

    assert_eq!(health(&Engine::new(server.clone())).await, "ok");
    let all = server.scan(&Scan { limit: 1000, ..Scan::default() }).await.unwrap().records;
    assert!(!all.is_empty() && all.iter().all(|(id, _)| id.is_canary()));
    let admin = command.admin();
    assert!(admin.list(&Filter::default(), None, 100).await.unwrap().keys.is_empty());
    assert!(admin.get(all[0].0).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_volatile_store_goes_on_after_a_loss() {
    let server = Server::new();
    server.0.lock().is_volatile = true;
    let (engine, pay) = server.instance("k").await;
    sleep(SOON).await;
    server.restart_empty();
    sleep(SOON).await;
    assert_eq!((ends(&pay, "k", Ok(2)).await.unwrap(), health(&engine).await), (2, "ok"));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_takes_no_new_key_is_unhealthy() {
    let server = Server::new();
    for _with_canaries in [false, true] {
        server.0.lock().is_read_only = true;
        let engine = Engine::new(server.clone());
        assert_eq!(health(&engine).await, "store_unwritable");
        server.0.lock().is_read_only = false;
        assert_eq!(health(&engine).await, "ok");
    }
    let engine = Engine::new(MemoryStore::from_url("memory://?max_entries=1&volatile=true").unwrap());
    assert_eq!(health(&engine).await, "ok");
    ends(&engine.operation("pay", Policy::new()).unwrap(), "k", Ok(1)).await.unwrap();
    assert_eq!(health(&engine).await, "store_unwritable");
}

#[tokio::test(start_paused = true)]
async fn a_note_that_was_lost_is_not_taken_for_absent() {
    for lose in [Server::flush, Server::restart_empty] {
        let server = Server::new();
        let (engine, _) = server.instance("k").await;
        engine.update_note("n", |_, _| Some(("kept".into(), DAY))).await.unwrap();
        let backup = lose(&server);
        let error = engine.update_note("n", |note, _| panic!("it was shown {note:?}")).await.unwrap_err();
        assert!(error.to_string().contains("has lost records"), "{error}");

        server.restart_with(backup);
        let mut seen = None;
        let read = |note: Option<&[u8]>, _| {
            seen = note.map(<[u8]>::to_vec);
            None
        };
        engine.update_note("n", read).await.unwrap();
        assert_eq!(seen.as_deref(), Some(&b"kept"[..]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_waits_for_the_return_of_lost_records() {
    let server = Server::new();
    let (_engine, pay) = server.instance("old").await;
    let mut backup = None;
    let charge = pay.call("k").run(|_| async {
        backup = Some(server.restart_empty());
        Ok::<u32, Bank>(7)
    });
    assert_eq!(charge.await.unwrap(), 7);
    sleep(SOON * 20).await;
    server.restart_with(backup.unwrap());
    sleep(SOON).await;
    assert_eq!(retry(&pay, "k").await.unwrap(), 7);
}
