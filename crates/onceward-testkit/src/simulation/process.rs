//! One process: an engine, its link to the store, and its callers.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use onceward::policy::{OnConflict, OnUnknown};
use onceward::store::{MemoryCache, Store};
use onceward::{Engine, Operation, Policy};
use tokio::task::JoinHandle;

use super::cache::FlakyCache;
use super::link::{Link, Witness};
use super::scenario::{Call, Guard, Key, Kind, Patience, Sharing};
use super::workload::Caller;
use super::world::World;
use crate::FaultyStore;

const LONG_TTL: Duration = Duration::from_secs(24 * 3600);

/// What outlives a process.
pub(super) struct Backend {
    world: Arc<World>,
    store: Arc<dyn Store>,
    shared_cache: Arc<MemoryCache>,
}

impl Backend {
    pub(super) fn new(world: &Arc<World>, store: impl Store) -> Self {
        let store = Arc::new(Witness { world: world.clone(), store });
        Self { world: world.clone(), store, shared_cache: Arc::default() }
    }
}

pub(super) struct Process {
    pub(super) engine: Engine,
    pub(super) link: Arc<Link>,
    pub(super) callers: Vec<JoinHandle<()>>,
    /// The operation of each key that it has served.
    operations: Vec<Option<Operation>>,
}

impl Process {
    pub(super) fn start(Backend { world, store, shared_cache }: &Backend, number: usize) -> Self {
        let (link, store) = (Arc::new(Link::new(world)), FaultyStore::new(store.clone()));
        let decider = link.clone();
        store.faults().decide(move |ops| decider.fate(ops));
        let mut engine =
            Engine::builder(store).namespace("simulation").clock(world.clock).sweeps(number == 0);
        if let Some(sharing) = world.scenario.cache {
            let copies = if sharing == Sharing::Shared { shared_cache.clone() } else { Arc::default() };
            engine = engine.cache(FlakyCache { world: world.clone(), copies });
        }
        let engine = engine.build().expect("the simulation's settings are valid");
        Self { engine, link, callers: Vec::new(), operations: vec![None; world.scenario.keys.len()] }
    }

    pub(super) fn call(&mut self, call: Call) {
        let scenario = &self.link.world.scenario;
        let operation = self.operations[call.key]
            .get_or_insert_with(|| operation(&self.engine, scenario.keys[call.key], scenario.lease));
        let calling = Caller::new(&self.link, call).call(operation.clone());
        self.callers.push(tokio::spawn(async move {
            match call.patience {
                None => calling.await,
                Some(Patience::Time(span)) => drop(tokio::time::timeout(span, calling).await),
                Some(Patience::Polls(polls)) => poll_at_most(polls, calling).await,
            }
        }));
    }

    /// Its background tasks go on, but nothing that they do reaches the store.
    pub(super) fn crash(self) {
        self.link.kill();
        self.callers.iter().for_each(JoinHandle::abort);
        let served = self.operations.iter().enumerate().filter(|(_, operation)| operation.is_some());
        served.for_each(|(key, _)| self.link.world.oracle.lock().crash(key));
    }
}

fn operation(engine: &Engine, key: Key, lease: Duration) -> Operation {
    let policy = Policy::new()
        .lease(lease)
        .ttl(key.short_ttl.unwrap_or(LONG_TTL))
        .wait_max_duration(lease.min(Duration::from_secs(4)) * 2)
        .on_conflict(if key.waits { OnConflict::Wait } else { OnConflict::Reject })
        .on_unknown(if key.kind == Kind::Effect(Guard::Rerun) { OnUnknown::Rerun } else { OnUnknown::Hold });
    let operation = engine.operation("pay", policy).expect("the simulation's settings are valid");
    if key.kind == (Kind::Steps { resumable: true }) { operation.resumable() } else { operation }
}

async fn poll_at_most(mut polls: usize, work: impl Future<Output = ()>) {
    let mut work = pin!(work);
    poll_fn(|context| {
        let Some(left) = polls.checked_sub(1) else { return Poll::Ready(()) };
        polls = left;
        work.as_mut().poll(context)
    })
    .await;
}
