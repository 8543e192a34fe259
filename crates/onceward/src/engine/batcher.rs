//! Shares round trips: an operation is sent at once when the store is idle, and gathered while a batch is in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::batch::{Batch, Job};
use super::contained;
use crate::Signal;
use crate::listener::Listeners;
use crate::store::{Action, Op, Reply, Store, StoreError};

/// Under the caller's patience, so that a dead connection is replaced while the caller still waits.
const BATCH_TIMEOUT: Duration = Duration::from_secs(3);
const EXTRA_TIME_PER_MIB: Duration = Duration::from_secs(1);
/// A larger write travels apart, so that it holds up no small ones.
const BULKY: usize = 256 << 10;
/// Claims whose callers gave up stay queued until the next batch, so the bound on calls does not bound the queue.
const MOST_QUEUED_CLAIMS: usize = 100_000;

pub(crate) struct Batcher {
    ordinary: Arc<Road>,
    bulky: Arc<Road>,
}

/// A queue, and the lanes that take batches from it. A lane is a task that lives while there is work.
struct Road {
    store: Arc<dyn Store>,
    listeners: Arc<Listeners>,
    most_lanes: usize,
    most_ops: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Renewals, completions and releases, which go first.
    holders: VecDeque<Job>,
    claims: VecDeque<Job>,
    lanes: usize,
    /// How many of the lanes have no batch in flight, and are about to take what is queued.
    gathering: usize,
    failing: bool,
}

impl Batcher {
    pub(super) fn new(store: &Arc<dyn Store>, listeners: &Arc<Listeners>) -> Self {
        let capacity = store.capacity();
        let road = |most_lanes: usize| Road {
            store: store.clone(),
            listeners: listeners.clone(),
            most_lanes: most_lanes.max(1),
            most_ops: capacity.batch.max(1),
            queue: Mutex::default(),
        };
        Self { ordinary: Arc::new(road(capacity.lanes)), bulky: Arc::new(road(1)) }
    }

    /// A lane lives for as long as anything is queued.
    pub(super) fn is_empty(&self) -> bool {
        [&self.ordinary, &self.bulky].iter().all(|road| road.queue.lock().lanes == 0)
    }

    /// Applies `op` without waiting, if the store can.
    pub(crate) fn now(&self, op: &Op) -> Option<Reply> {
        self.ordinary.store.apply_now(op)
    }

    /// Applies `op` in a batch. If it is cancelled, the operation is applied only if its batch has left.
    pub(crate) async fn send(&self, op: &Op) -> Result<Reply, StoreError> {
        if let Some(reply) = self.now(op) {
            return Ok(reply);
        }
        let is_bulky = op.action.write().is_some_and(|write| write.size() > BULKY);
        let (answer, reply) = oneshot::channel();
        Road::enqueue(if is_bulky { &self.bulky } else { &self.ordinary }, Job { op: op.clone(), answer })?;
        reply
            .await
            .unwrap_or_else(|_| Err(StoreError::uncertain("the runtime that sent the batch has stopped")))
    }
}

impl Road {
    fn enqueue(self: &Arc<Self>, job: Job) -> Result<(), StoreError> {
        let mut queue = self.queue.lock();
        match job.op.action {
            Action::Update(_) | Action::Release(_) => queue.holders.push_back(job),
            _ if queue.claims.len() < MOST_QUEUED_CLAIMS => queue.claims.push_back(job),
            _ => return Err(StoreError::not_applied("too many operations are waiting for it")),
        }
        if queue.gathering == 0 && queue.lanes < self.most_lanes {
            queue.lanes += 1;
            queue.gathering += 1;
            drop(queue);
            tokio::spawn(Lane { road: self.clone(), state: LaneState::Gathering }.run());
        }
        Ok(())
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        let (started, size) = (Instant::now(), batch.ops.len());
        let patience = BATCH_TIMEOUT + EXTRA_TIME_PER_MIB * (batch.bytes >> 20) as u32;
        let outcome = match contained(patience, || self.store.apply(&batch.ops)).await {
            Ok(replies) if replies.len() != size => Err(StoreError::uncertain("it miscounted its replies")),
            outcome => outcome,
        };
        self.listeners.signal(Signal::Batch { size, elapsed: started.elapsed(), failed: outcome.is_err() });
        outcome
    }
}

struct Lane {
    road: Arc<Road>,
    state: LaneState,
}

#[derive(PartialEq)]
enum LaneState {
    Gathering,
    Sending,
    Closed,
}

impl Lane {
    async fn run(mut self) {
        let mut batch = Batch::default();
        loop {
            // Lets the tasks that are ready now queue their operations. It is no timer: with none it returns at once.
            tokio::task::yield_now().await;
            if !self.take(&mut batch) {
                return;
            }
            let outcome = self.road.apply(&batch).await;
            self.landed(outcome.as_ref().err());
            batch.answer(outcome);
        }
    }

    /// Fills the batch, or closes the lane under the same lock, so that no job is left without a lane.
    fn take(&mut self, batch: &mut Batch) -> bool {
        let mut queue = self.road.queue.lock();
        batch.fill(&mut queue.holders, self.road.most_ops);
        batch.fill(&mut queue.claims, self.road.most_ops);
        queue.gathering -= 1;
        self.state = if batch.ops.is_empty() { LaneState::Closed } else { LaneState::Sending };
        queue.lanes -= usize::from(self.state == LaneState::Closed);
        self.state == LaneState::Sending
    }

    fn landed(&mut self, error: Option<&StoreError>) {
        let mut queue = self.road.queue.lock();
        queue.gathering += 1;
        self.state = LaneState::Gathering;
        let was_failing = std::mem::replace(&mut queue.failing, error.is_some());
        drop(queue);
        match (was_failing, error) {
            (false, Some(error)) => tracing::error!(%error, "the store is failing"),
            (true, None) => tracing::info!("the store works again"),
            _ => {}
        }
    }
}

impl Drop for Lane {
    /// An engine can outlive the runtime of one of its lanes. Failing the queue makes its senders try again.
    fn drop(&mut self) {
        if self.state != LaneState::Closed {
            let mut queue = self.road.queue.lock();
            queue.lanes -= 1;
            queue.gathering -= usize::from(self.state == LaneState::Gathering);
            queue.holders.clear();
            queue.claims.clear();
        }
    }
}
