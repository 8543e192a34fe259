//! Shares the store's round trips among calls.
//!
//! An operation is sent at once when the store is idle. While a batch is in flight, further operations are queued and
//! leave together in the next one, so nothing waits for a timer. Large writes have a queue of their own.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::batch::{Batch, Job};
use super::timeout::call_with_timeout;
use crate::base::{Listeners, Signal};
use crate::store::{Action, Op, Reply, Store, StoreError, StoreErrorKind};

/// It is shorter than the caller's timeout, so that a dead connection is replaced while the caller still waits.
pub(super) const BATCH_TIMEOUT: Duration = Duration::from_secs(3);
const EXTRA_TIME_PER_MIB: Duration = Duration::from_secs(1);
/// A batch is closed at this size unless the store takes less, so that no operation waits behind much data. A write of
/// over a quarter of it is sent apart, so that it holds up no small ones.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// Claims whose callers gave up stay queued until the next batch, so the bound on calls does not bound the queue.
const MAX_QUEUED_CLAIMS: usize = 100_000;
/// A batch has a fixed cost, so another worker opens only for an operation that finds a backlog, or the batch in flight
/// this old.
const SLOW_BATCH: Duration = Duration::from_millis(5);
/// When operations that were left waiting are looked at again. A busy engine sets this timer over and over.
const STALLED_BATCH: Duration = Duration::from_millis(100);
/// A claim's reply can hold a result of any size, so while replies are large, fewer claims share a batch.
const REPLY_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Batcher {
    ordinary: Arc<BatchQueue>,
    large: Arc<BatchQueue>,
}

/// What an operation may share its batch with. A batch fails as a whole.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    Any,
    /// It is sent with the large writes, apart from the callers who wait for their claims.
    NoClaims,
    Alone,
}

/// A claim that is queued or on its way.
pub(crate) struct QueuedClaim {
    reply: oneshot::Receiver<Result<Reply, StoreError>>,
    is_taken: Arc<AtomicBool>,
}

impl QueuedClaim {
    /// Cancelling it loses nothing.
    pub(crate) async fn reply(&mut self) -> Result<Reply, StoreError> {
        (&mut self.reply).await.unwrap_or_else(unanswered)
    }

    /// Keeps the claim from being sent, or gives it back if its batch has been sent.
    pub(crate) fn withdraw(self) -> Option<Self> {
        self.is_taken.swap(true, SeqCst).then_some(self)
    }
}

fn unanswered(_: oneshot::error::RecvError) -> Result<Reply, StoreError> {
    Err(StoreError::uncertain("the runtime that sent the batch has stopped"))
}

/// A queue, and the workers that take batches from it. A worker is a task that lives while there is work.
struct BatchQueue {
    store: Arc<dyn Store>,
    listeners: Arc<Listeners>,
    max_workers: usize,
    backlog: usize,
    max_ops: usize,
    max_bytes: usize,
    state: Mutex<QueueState>,
    /// Whether the log last said that the store is failing. The queues share it.
    failing: Arc<AtomicBool>,
}

#[derive(Default)]
struct QueueState {
    /// Renewals, completions and releases, which go first.
    updates: VecDeque<Job>,
    claims: VecDeque<Job>,
    workers: usize,
    /// How many of the workers have no batch in flight, and are about to take what is queued.
    gathering: usize,
    /// When each batch in flight left, oldest first.
    sent_at: Vec<Instant>,
    /// Whether a [`StallTimer`] runs.
    has_stall_timer: bool,
    /// What the reply to a claim is expected to hold. It follows larger replies at once, and smaller ones by halves.
    bytes_per_claim: usize,
}

impl QueueState {
    /// Takes a worker's batch off the list of those in flight.
    fn forget(&mut self, worker: &WorkerState) {
        if let Some(index) = self.sent_at.iter().position(|sent| WorkerState::Sending(*sent) == *worker) {
            self.sent_at.remove(index);
        }
    }

    /// Whether a batch should leave now: none is in flight, or another is worth making them smaller.
    fn wants_batch(&self, backlog: usize) -> bool {
        self.updates.len() + self.claims.len() >= backlog
            || self.sent_at.first().is_none_or(|sent| sent.elapsed() >= SLOW_BATCH)
    }
}

impl Batcher {
    pub(super) fn new(store: &Arc<dyn Store>, listeners: &Arc<Listeners>) -> Self {
        let (capacity, failing) = (store.capacity(), Arc::<AtomicBool>::default());
        let batch_queue = |max_workers: usize| BatchQueue {
            store: store.clone(),
            listeners: listeners.clone(),
            max_workers: max_workers.max(1),
            backlog: capacity.backlog,
            max_ops: capacity.batch.max(1),
            max_bytes: MAX_BATCH_BYTES.min(capacity.result_bytes).max(1),
            state: Mutex::default(),
            failing: failing.clone(),
        };
        Self { ordinary: Arc::new(batch_queue(capacity.lanes)), large: Arc::new(batch_queue(1)) }
    }

    /// A worker lives for as long as anything is queued.
    pub(super) fn is_empty(&self) -> bool {
        [&self.ordinary, &self.large].iter().all(|batch_queue| batch_queue.state.lock().workers == 0)
    }

    /// Applies `op` without waiting, if the store can.
    pub(crate) fn now(&self, op: &Op) -> Option<Reply> {
        self.ordinary.store.apply_now(op)
    }

    /// Applies `op` in a batch. If it is cancelled, the operation is applied only if its batch has left.
    pub(crate) fn send(&self, op: &Op) -> impl Future<Output = Result<Reply, StoreError>> {
        self.send_in(op, Sharing::Any)
    }

    pub(super) async fn send_in(&self, op: &Op, sharing: Sharing) -> Result<Reply, StoreError> {
        if let Some(reply) = self.now(op) {
            return Ok(reply);
        }
        self.submit(op, sharing, None)?.await.unwrap_or_else(unanswered)
    }

    /// Queues a claim whose sender must know what became of it, even after giving up.
    pub(crate) fn submit_claim(&self, op: &Op) -> Result<QueuedClaim, StoreError> {
        let is_taken = Arc::<AtomicBool>::default();
        Ok(QueuedClaim { reply: self.submit(op, Sharing::Any, Some(is_taken.clone()))?, is_taken })
    }

    fn submit(
        &self,
        op: &Op,
        sharing: Sharing,
        is_taken: Option<Arc<AtomicBool>>,
    ) -> Result<oneshot::Receiver<Result<Reply, StoreError>>, StoreError> {
        let is_apart = sharing != Sharing::Any
            || op.action.write().is_some_and(|write| write.size() > self.ordinary.max_bytes / 4);
        let (answer, reply) = oneshot::channel();
        let job = Job { op: op.clone(), answer, is_alone: sharing == Sharing::Alone, is_taken };
        BatchQueue::enqueue(if is_apart { &self.large } else { &self.ordinary }, job)?;
        Ok(reply)
    }
}

impl BatchQueue {
    fn enqueue(self: &Arc<Self>, job: Job) -> Result<(), StoreError> {
        let mut queue = self.state.lock();
        match job.op.action {
            Action::Update(_) | Action::Release(_) => queue.updates.push_back(job),
            _ if queue.claims.len() < MAX_QUEUED_CLAIMS => queue.claims.push_back(job),
            _ => return Err(StoreError::not_applied("too many operations are waiting for it")),
        }
        self.schedule(queue);
        Ok(())
    }

    /// Starts a worker for what is queued, or else a timer in case the batch in flight stalls.
    fn schedule(self: &Arc<Self>, mut queue: MutexGuard<'_, QueueState>) {
        let is_waiting = !queue.updates.is_empty() || !queue.claims.is_empty();
        if !is_waiting || queue.workers >= self.max_workers {
            return;
        }
        if queue.gathering == 0 && queue.wants_batch(self.backlog) {
            queue.workers += 1;
            queue.gathering += 1;
            drop(queue);
            tokio::spawn(Worker { batch_queue: self.clone(), state: WorkerState::Gathering }.run());
        } else if queue.gathering == 0 && !std::mem::replace(&mut queue.has_stall_timer, true) {
            drop(queue);
            tokio::spawn(StallTimer(Arc::downgrade(self)).run());
        }
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        let (started, size) = (Instant::now(), batch.ops.len());
        let max_wait = BATCH_TIMEOUT + EXTRA_TIME_PER_MIB * (batch.bytes >> 20) as u32;
        let outcome = match call_with_timeout(max_wait, || self.store.apply(&batch.ops)).await {
            Ok(replies) if replies.len() != size => Err(StoreError::uncertain("it miscounted its replies")),
            outcome => outcome,
        };
        self.listeners.signal(Signal::Batch { size, elapsed: started.elapsed(), failed: outcome.is_err() });
        outcome
    }

    /// Only a write ends an outage, since a replica or a full disk answers reads. A write that is sent alone may
    /// itself be the cause of its failure, so it begins no outage.
    fn log_outage(&self, batch: &Batch, outcome: &Result<Vec<Reply>, StoreError>) {
        match outcome {
            Err(error) if !batch.is_alone && !self.failing.swap(true, Relaxed) => {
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

/// Looks at the queue once more, since no later operation may come to open a worker.
struct StallTimer(Weak<BatchQueue>);

impl StallTimer {
    async fn run(self) {
        tokio::time::sleep(STALLED_BATCH).await;
        let batch_queue = self.0.upgrade();
        drop(self);
        batch_queue.inspect(|batch_queue| batch_queue.schedule(batch_queue.state.lock()));
    }
}

impl Drop for StallTimer {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|batch_queue| batch_queue.state.lock().has_stall_timer = false);
    }
}

struct Worker {
    batch_queue: Arc<BatchQueue>,
    state: WorkerState,
}

#[derive(PartialEq)]
enum WorkerState {
    Gathering,
    Sending(Instant),
    Closed,
}

impl Worker {
    async fn run(mut self) {
        let mut batch = Batch::default();
        while self.take(&mut batch) {
            let outcome = self.batch_queue.apply(&batch).await;
            self.batch_queue.log_outage(&batch, &outcome);
            self.on_reply(&outcome, batch.claims());
            batch.answer(outcome);
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Fills the batch, or closes the worker under the same lock, so that no job is left without a worker.
    fn take(&mut self, batch: &mut Batch) -> bool {
        let mut queue = self.batch_queue.state.lock();
        if queue.wants_batch(self.batch_queue.backlog) {
            batch.fill(&mut queue.updates, self.batch_queue.max_ops, self.batch_queue.max_bytes);
            // Two, since duplicates join the first only while the batch has room.
            let max_claims = (REPLY_BYTES / queue.bytes_per_claim.max(1)).max(2);
            batch.fill(
                &mut queue.claims,
                self.batch_queue.max_ops.min(batch.ops.len() + max_claims),
                self.batch_queue.max_bytes,
            );
        }
        queue.gathering -= 1;
        if batch.ops.is_empty() {
            queue.workers -= 1;
            self.state = WorkerState::Closed;
            self.batch_queue.schedule(queue);
            return false;
        }
        let now = Instant::now();
        queue.sent_at.push(now);
        self.state = WorkerState::Sending(now);
        true
    }

    fn on_reply(&mut self, outcome: &Result<Vec<Reply>, StoreError>, claims: usize) {
        let bytes = match outcome {
            Ok(replies) => replies.iter().map(result_size).sum(),
            // It may have timed out under its replies, so the next takes half as many claims.
            Err(error) if error.kind() == StoreErrorKind::Uncertain => 2 * REPLY_BYTES,
            Err(_) => 0,
        };
        let mut queue = self.batch_queue.state.lock();
        if let Some(each) = bytes.checked_div(claims) {
            queue.bytes_per_claim = each.max(queue.bytes_per_claim / 2);
        }
        queue.gathering += 1;
        queue.forget(&std::mem::replace(&mut self.state, WorkerState::Gathering));
    }
}

fn result_size(reply: &Reply) -> usize {
    match reply {
        Reply::Found(record) => record.size(),
        _ => 0,
    }
}

impl Drop for Worker {
    /// An engine can outlive the runtime of one of its workers. Failing the queue makes its senders try again.
    fn drop(&mut self) {
        if self.state != WorkerState::Closed {
            let mut queue = self.batch_queue.state.lock();
            queue.workers -= 1;
            queue.gathering -= usize::from(self.state == WorkerState::Gathering);
            queue.forget(&self.state);
            queue.updates.clear();
            queue.claims.clear();
        }
    }
}
