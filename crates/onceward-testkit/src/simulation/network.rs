//! The faulty network between a process and the store, and a store wrapper that checks every operation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use onceward::Clock;
use onceward::store::{Action, BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::world::World;
use crate::faulty::Fault;

const ROUND_TRIP: Duration = Duration::from_millis(4);
/// Longer than the engine waits for a batch.
const MAX_DELAY: Duration = Duration::from_millis(3500);

/// How late a claim can land: long after its lease, and after its caller has given up.
pub(super) fn max_claim_delay(lease: Duration) -> Duration {
    lease * 3 + Duration::from_secs(10)
}

/// Decides which fault, if any, each batch of one process meets.
pub(super) struct Network {
    pub(super) world: Arc<World>,
    state: Mutex<State>,
}

struct State {
    is_dead: bool,
    paused_until: Instant,
    outage: (Instant, Fault),
}

impl Network {
    pub(super) fn new(world: &Arc<World>) -> Self {
        let now = Instant::now();
        let state = State { is_dead: false, paused_until: now, outage: (now, Fault::Pass) };
        Self { world: world.clone(), state: Mutex::new(state) }
    }

    /// Nothing that the process sends from now on arrives.
    pub(super) fn kill(&self) {
        self.state.lock().is_dead = true;
    }

    /// Delays the process's batches and the work of its operations.
    pub(super) fn pause(&self, span: Duration) {
        self.state.lock().paused_until = Instant::now() + span;
    }

    pub(super) fn cut(&self, span: Duration, fault: Fault) {
        self.state.lock().outage = (Instant::now() + span, fault);
    }

    /// Sleeps for as long as some work takes, which may be longer than a lease.
    pub(super) async fn work(&self) {
        let span = self.world.rng.lock().skewed_span(self.world.scenario.lease * 3 / 2);
        sleep(span).await;
        let paused_until = self.state.lock().paused_until;
        sleep_until(paused_until).await;
    }

    pub(super) fn fault_for(&self, ops: &[Op]) -> Fault {
        let (world, state, now) = (&self.world, self.state.lock(), Instant::now());
        if state.is_dead {
            return Fault::Hang;
        }
        let fault = match (world.faults_enabled(), world.injects_fault()) {
            (true, _) if state.paused_until > now => Fault::Delay(state.paused_until - now),
            (true, _) if state.outage.0 > now => state.outage.1,
            (_, true) => self.random_fault(ops),
            (_, false) => {
                let mut rng = world.rng.lock();
                let trip = rng.span(ROUND_TRIP);
                return rng.pick(&[Fault::Pass, Fault::Delay(trip), Fault::DelayReply(trip)]);
            }
        };
        if matches!(fault, Fault::LoseReply) {
            world.reconnections.fetch_add(1, Relaxed);
        }
        world.log(format_args!("a batch meets {fault:?}"));
        fault
    }

    fn random_fault(&self, ops: &[Op]) -> Fault {
        let (mut rng, lease) = (self.world.rng.lock(), self.world.scenario.lease);
        let only_claims = ops.iter().all(|op| matches!(op.action, Action::Claim(_)));
        let max_late = if only_claims && rng.percent(50) { max_claim_delay(lease) } else { lease };
        let (delay, late) = (rng.span(MAX_DELAY), rng.skewed_span(max_late));
        rng.pick(&[
            Fault::Refuse,
            Fault::LoseRequest,
            Fault::LoseReply,
            Fault::LoseReply,
            Fault::Hang,
            Fault::Delay(delay),
            Fault::DelayReply(delay),
            Fault::ApplyLate(late),
            Fault::ApplyLate(late),
        ])
    }
}

/// Logs each operation as the store applies it, and checks the rules that concern writes.
pub(super) struct CheckedStore<S> {
    pub(super) world: Arc<World>,
    pub(super) store: S,
}

impl<S: Store> CheckedStore<S> {
    async fn apply_checked(&self, op: &Op) -> Result<Reply, StoreError> {
        let (name, holder) = match &op.action {
            Action::Read => ("read", None),
            Action::Claim(_) => ("claim", None),
            Action::TakeOver(..) => ("takeover", None),
            Action::Update(write) if write.result.is_some() => ("completion", Some(write.owner)),
            Action::Update(write) if write.lease.is_zero() => ("end of lease", Some(write.owner)),
            Action::Update(write) if write.head.is_empty() => ("renewal", Some(write.owner)),
            Action::Update(write) => ("step", Some(write.owner)),
            Action::Release(owner) => ("release", Some(*owner)),
        };
        let is_superseded = match holder {
            Some(holder) => {
                let before = self.apply_one(&Op { id: op.id, action: Action::Read }).await?;
                !matches!(before, Reply::Found(record) if record.owner == holder)
            }
            None => false,
        };
        let reply = self.apply_one(op).await?;
        let applied = reply == Reply::Applied;
        let (record, verb) = (op.id.spread() as u16, if applied { "applied" } else { "not applied" });
        self.world.log(format_args!("store: {name} of {record:04x} {verb}"));
        self.world.require(!(applied && is_superseded), "a superseded holder changes nothing");
        if applied
            && let Some(write) = op.action.write()
            && let Some(result) = &write.result
        {
            self.world.oracle.lock().commit(result.clone(), self.world.clock.now() + write.keep);
        }
        Ok(reply)
    }

    async fn apply_one(&self, op: &Op) -> Result<Reply, StoreError> {
        let mut replies = self.store.apply(std::slice::from_ref(op)).await?;
        replies.pop().ok_or_else(|| StoreError::uncertain("it gave no reply"))
    }
}

impl<S: Store> Store for CheckedStore<S> {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        if ops.iter().all(|op| op.id.is_canary()) {
            return self.store.apply(ops);
        }
        Box::pin(async move {
            let mut replies = Vec::with_capacity(ops.len());
            for (index, op) in ops.iter().enumerate() {
                let is_distinct = ops[..index].iter().all(|earlier| earlier.id != op.id);
                self.world.require(is_distinct, "the ids in a batch are distinct");
                replies.push(self.apply_checked(op).await?);
            }
            Ok(replies)
        })
    }

    fn generation(&self) -> u64 {
        self.world.reconnections.load(Relaxed)
    }

    fn capacity(&self) -> Capacity {
        Capacity { lanes: self.world.scenario.lanes, batch: self.world.scenario.batch, ..Capacity::default() }
    }

    delegate::delegate! {
        to self.store {
            fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>>;
            fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>>;
            fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>>;
            fn location(&self) -> String;
        }
    }
}
