//! A simulated process: an engine, its network connection to the store, and its callers.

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
use super::network::{CheckedStore, Network};
use super::scenario::{Call, Cancel, Key, Kind, OnDoubt};
use super::workload::Caller;
use super::world::World;
use crate::faulty::FaultyStore;

const LONG_TTL: Duration = Duration::from_secs(24 * 3600);

/// The store and the shared cache, which survive a process's crash.
pub(super) struct Backend {
    world: Arc<World>,
    store: Arc<dyn Store>,
    shared_cache: Arc<MemoryCache>,
}

impl Backend {
    pub(super) fn new(world: &Arc<World>, store: impl Store) -> Self {
        let store = Arc::new(CheckedStore { world: world.clone(), store });
        Self { world: world.clone(), store, shared_cache: Arc::default() }
    }
}

pub(super) struct Process {
    pub(super) engine: Engine,
    pub(super) network: Arc<Network>,
    pub(super) callers: Vec<JoinHandle<()>>,
    /// The operation of each key that it has served.
    operations: Vec<Option<Operation>>,
}

impl Process {
    pub(super) fn start(Backend { world, store, shared_cache }: &Backend, number: usize) -> Self {
        let (network, store) = (Arc::new(Network::new(world)), FaultyStore::new(store.clone()));
        let decider = network.clone();
        store.faults().decide(move |ops| decider.fault_for(ops));
        let mut engine =
            Engine::builder(store).namespace("simulation").clock(world.clock).sweeps(number == 0);
        if let Some(is_shared) = world.scenario.shared_cache {
            let copies = if is_shared { shared_cache.clone() } else { Arc::default() };
            engine = engine.cache(FlakyCache { world: world.clone(), copies });
        }
        let engine = engine.build().expect("the simulation's settings are valid");
        Self { engine, network, callers: Vec::new(), operations: vec![None; world.scenario.keys.len()] }
    }

    pub(super) fn call(&mut self, call: Call) {
        let scenario = &self.network.world.scenario;
        let operation = self.operations[call.key]
            .get_or_insert_with(|| operation(&self.engine, scenario.keys[call.key], scenario.lease));
        let calling = Caller::new(self.network.clone(), call).call(operation.clone());
        self.callers.push(tokio::spawn(async move {
            match call.cancel {
                None => calling.await,
                Some(Cancel::Time(span)) => drop(tokio::time::timeout(span, calling).await),
                Some(Cancel::Polls(polls)) => poll_at_most(polls, calling).await,
            }
        }));
    }

    /// Its background tasks go on, but nothing that they do reaches the store.
    pub(super) fn crash(self) {
        self.network.kill();
        self.callers.iter().for_each(JoinHandle::abort);
        let served = self.operations.iter().enumerate().filter(|(_, operation)| operation.is_some());
        served.for_each(|(key, _)| self.network.world.oracle.lock().crash(key));
    }
}

fn operation(engine: &Engine, key: Key, lease: Duration) -> Operation {
    let reruns = key.kind == Kind::Effect(OnDoubt::Rerun);
    let policy = Policy::new()
        .lease(lease)
        .ttl(key.short_ttl.unwrap_or(LONG_TTL))
        .wait_max_duration(lease.min(Duration::from_secs(4)) * 2)
        .on_conflict(if key.waits { OnConflict::Wait } else { OnConflict::Reject })
        .on_unknown(if reruns { OnUnknown::Rerun } else { OnUnknown::Hold });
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
