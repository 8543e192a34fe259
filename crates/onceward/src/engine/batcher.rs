//! Shares round trips: an operation is sent at once when the store is idle, and gathered while a batch is in flight.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::batch::{Batch, Job};
use super::contained;
use crate::Signal;
use crate::listener::Listeners;
use crate::store::{Action, Op, Reply, Store, StoreError, StoreErrorKind};

/// Under the caller's patience, so that a dead connection is replaced while the caller still waits.
pub(super) const BATCH_TIMEOUT: Duration = Duration::from_secs(3);
const EXTRA_TIME_PER_MIB: Duration = Duration::from_secs(1);
/// A larger write travels apart, so that it holds up no small ones.
const BULKY: usize = 256 << 10;
/// Claims whose callers gave up stay queued until the next batch, so the bound on calls does not bound the queue.
const MOST_QUEUED_CLAIMS: usize = 100_000;
/// A batch has a fixed cost, so another lane opens only for an operation that finds a backlog, or the batch in flight
/// this old.
const SLOW_BATCH: Duration = Duration::from_millis(5);
/// When operations that were left waiting are looked at again. A busy engine sets this timer over and over.
const STALLED_BATCH: Duration = Duration::from_millis(100);
/// A claim's reply can hold a result of any size, so while replies are large, fewer claims share a batch.
const REPLY_BYTES: usize = 16 << 20;

pub(crate) struct Batcher {
    ordinary: Arc<Road>,
    bulky: Arc<Road>,
}

/// What an operation may share its batch with. A batch fails as a whole.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Company {
    Any,
    /// It travels with the large writes, away from the callers who wait for their claims.
    NoClaims,
    Alone,
}

/// A claim that is queued or on its way.
pub(crate) struct Ticket {
    reply: oneshot::Receiver<Result<Reply, StoreError>>,
    is_taken: Arc<AtomicBool>,
}

impl Ticket {
    /// Cancelling it loses nothing.
    pub(crate) async fn reply(&mut self) -> Result<Reply, StoreError> {
        (&mut self.reply).await.unwrap_or_else(unanswered)
    }

    /// Keeps the claim from being sent, or gives the ticket back if it has left.
    pub(crate) fn withdraw(self) -> Option<Self> {
        self.is_taken.swap(true, SeqCst).then_some(self)
    }
}

fn unanswered(_: oneshot::error::RecvError) -> Result<Reply, StoreError> {
    Err(StoreError::uncertain("the runtime that sent the batch has stopped"))
}

/// A queue, and the lanes that take batches from it. A lane is a task that lives while there is work.
struct Road {
    store: Arc<dyn Store>,
    listeners: Arc<Listeners>,
    most_lanes: usize,
    backlog: usize,
    most_ops: usize,
    queue: Mutex<Queue>,
    /// Whether the log last said that the store is failing. The roads share it.
    failing: Arc<AtomicBool>,
}

#[derive(Default)]
struct Queue {
    /// Renewals, completions and releases, which go first.
    holders: VecDeque<Job>,
    claims: VecDeque<Job>,
    lanes: usize,
    /// How many of the lanes have no batch in flight, and are about to take what is queued.
    gathering: usize,
    /// When each batch in flight left, oldest first.
    sent_at: Vec<Instant>,
    /// Whether a [`Watch`] runs.
    watched: bool,
    /// What the reply to a claim is expected to hold. It follows larger replies at once, and smaller ones by halves.
    bytes_per_claim: usize,
}

impl Queue {
    /// Takes a lane's batch off the list of those in flight.
    fn forget(&mut self, lane: &LaneState) {
        if let Some(index) = self.sent_at.iter().position(|sent| LaneState::Sending(*sent) == *lane) {
            self.sent_at.remove(index);
        }
    }

    /// Whether a batch should leave now: none is in flight, or another is worth making them smaller.
    fn wants_batch(&self, backlog: usize) -> bool {
        self.holders.len() + self.claims.len() >= backlog
            || self.sent_at.first().is_none_or(|sent| sent.elapsed() >= SLOW_BATCH)
    }
}

impl Batcher {
    pub(super) fn new(store: &Arc<dyn Store>, listeners: &Arc<Listeners>) -> Self {
        let (capacity, failing) = (store.capacity(), Arc::<AtomicBool>::default());
        let road = |most_lanes: usize| Road {
            store: store.clone(),
            listeners: listeners.clone(),
            most_lanes: most_lanes.max(1),
            backlog: capacity.backlog,
            most_ops: capacity.batch.max(1),
            queue: Mutex::default(),
            failing: failing.clone(),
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
    pub(crate) fn send(&self, op: &Op) -> impl Future<Output = Result<Reply, StoreError>> {
        self.send_in(op, Company::Any)
    }

    pub(super) async fn send_in(&self, op: &Op, company: Company) -> Result<Reply, StoreError> {
        if let Some(reply) = self.now(op) {
            return Ok(reply);
        }
        self.submit(op, company, None)?.await.unwrap_or_else(unanswered)
    }

    /// Queues a claim whose sender must know what became of it, even after giving up.
    pub(crate) fn submit_claim(&self, op: &Op) -> Result<Ticket, StoreError> {
        let is_taken = Arc::<AtomicBool>::default();
        Ok(Ticket { reply: self.submit(op, Company::Any, Some(is_taken.clone()))?, is_taken })
    }

    fn submit(
        &self,
        op: &Op,
        company: Company,
        is_taken: Option<Arc<AtomicBool>>,
    ) -> Result<oneshot::Receiver<Result<Reply, StoreError>>, StoreError> {
        let is_apart = company != Company::Any || op.action.write().is_some_and(|write| write.size() > BULKY);
        let (answer, reply) = oneshot::channel();
        let job = Job { op: op.clone(), answer, goes_alone: company == Company::Alone, is_taken };
        Road::enqueue(if is_apart { &self.bulky } else { &self.ordinary }, job)?;
        Ok(reply)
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
        self.attend(queue);
        Ok(())
    }

    /// Opens a lane for what is queued, or has it looked at again in case the batch in flight stalls.
    fn attend(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue>) {
        let is_waiting = !queue.holders.is_empty() || !queue.claims.is_empty();
        if !is_waiting || queue.lanes >= self.most_lanes {
            return;
        }
        if queue.gathering == 0 && queue.wants_batch(self.backlog) {
            queue.lanes += 1;
            queue.gathering += 1;
            drop(queue);
            tokio::spawn(Lane { road: self.clone(), state: LaneState::Gathering }.run());
        } else if queue.gathering == 0 && !std::mem::replace(&mut queue.watched, true) {
            drop(queue);
            tokio::spawn(Watch(Arc::downgrade(self)).run());
        }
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

    /// Only a write ends an outage, since a replica or a full disk answers reads. A write that goes alone is under
    /// suspicion itself, and begins none.
    fn log_outage(&self, batch: &Batch, outcome: &Result<Vec<Reply>, StoreError>) {
        match outcome {
            Err(error) if !batch.is_lone && !self.failing.swap(true, Relaxed) => {
                tracing::error!(%error, "the store is failing");
            }
            Ok(replies)
                if self.failing.load(Relaxed)
                    && replies.contains(&Reply::Applied)
                    && self.failing.swap(false, Relaxed) =>
            {
                tracing::info!("the store works again");
            }
            _ => {}
        }
    }
}

/// Looks at the queue once more, since no later operation may come to open a lane.
struct Watch(Weak<Road>);

impl Watch {
    async fn run(self) {
        tokio::time::sleep(STALLED_BATCH).await;
        let road = self.0.upgrade();
        drop(self);
        road.inspect(|road| road.attend(road.queue.lock()));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|road| road.queue.lock().watched = false);
    }
}

struct Lane {
    road: Arc<Road>,
    state: LaneState,
}

#[derive(PartialEq)]
enum LaneState {
    Gathering,
    Sending(Instant),
    Closed,
}

impl Lane {
    async fn run(mut self) {
        let mut batch = Batch::default();
        while self.take(&mut batch) {
            let outcome = self.road.apply(&batch).await;
            self.road.log_outage(&batch, &outcome);
            self.landed(&outcome, batch.claims());
            batch.answer(outcome);
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Fills the batch, or closes the lane under the same lock, so that no job is left without a lane.
    fn take(&mut self, batch: &mut Batch) -> bool {
        let mut queue = self.road.queue.lock();
        if queue.wants_batch(self.road.backlog) {
            batch.fill(&mut queue.holders, self.road.most_ops);
            // Two, since duplicates join the first only while the batch has room.
            let most_claims = (REPLY_BYTES / queue.bytes_per_claim.max(1)).max(2);
            batch.fill(&mut queue.claims, self.road.most_ops.min(batch.ops.len() + most_claims));
        }
        queue.gathering -= 1;
        if batch.ops.is_empty() {
            queue.lanes -= 1;
            self.state = LaneState::Closed;
            self.road.attend(queue);
            return false;
        }
        let now = Instant::now();
        queue.sent_at.push(now);
        self.state = LaneState::Sending(now);
        true
    }

    fn landed(&mut self, outcome: &Result<Vec<Reply>, StoreError>, claims: usize) {
        let bytes = match outcome {
            Ok(replies) => replies.iter().map(result_size).sum(),
            // It may have timed out under its replies, so the next takes half as many claims.
            Err(error) if error.kind() == StoreErrorKind::Uncertain => 2 * REPLY_BYTES,
            Err(_) => 0,
        };
        let mut queue = self.road.queue.lock();
        if let Some(each) = bytes.checked_div(claims) {
            queue.bytes_per_claim = each.max(queue.bytes_per_claim / 2);
        }
        queue.gathering += 1;
        queue.forget(&std::mem::replace(&mut self.state, LaneState::Gathering));
    }
}

fn result_size(reply: &Reply) -> usize {
    match reply {
        Reply::Found(record) => record.size(),
        _ => 0,
    }
}

impl Drop for Lane {
    /// An engine can outlive the runtime of one of its lanes. Failing the queue makes its senders try again.
    fn drop(&mut self) {
        if self.state != LaneState::Closed {
            let mut queue = self.road.queue.lock();
            queue.lanes -= 1;
            queue.gathering -= usize::from(self.state == LaneState::Gathering);
            queue.forget(&self.state);
            queue.holders.clear();
            queue.claims.clear();
        }
    }
}
