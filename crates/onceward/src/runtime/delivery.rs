//! Delivers the write that ends a claim or a step, and retries it until the store has answered.
//!
//! The caller waits only for a while, and the write then goes on in the background. A result that the store keeps
//! refusing while it takes other writes is replaced by a note that the operation ran.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::batcher::Sharing;
use super::claim_state::ClaimState;
use super::engine::InFlightGuard;
use super::renewer::Leaseholder;
use super::timeout::STORE_TIMEOUT;
use crate::base::{Detached, Signal, Timestamp};
use crate::format::{OPERATION, Stored};
use crate::store::{Action, Bytes, Op, Reply, StoreError, Write};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// A write is given up once it has failed this often in a row and for this long, each time just after the store took a
/// small write to the same record. An outage fails the small one too, and starts the count anew.
const MAX_FAILURES: u32 = 8;
const MIN_FAILING_TIME: Duration = Duration::from_secs(10);
/// Only the results of steps make a head larger than this.
const LARGE_HEAD: usize = 16 << 10;

/// An entry point's memory budget for one call's result. It is dropped once the store has that result, which may be long after
/// the call has returned.
pub trait ResultBudget: Send + Sync {
    /// Whether there is room for another result. If not, a new key is refused as overloaded, and a replay is served.
    fn has_room(&self) -> bool;

    /// Counts the result against the budget, just before it is sent to the store.
    fn charge(&mut self, result: &Stored);

    /// The note for [`Stored::Omitted`], which takes the result's place if the store will not take that.
    fn note(&self) -> Bytes;
}

pub(crate) struct Delivery {
    in_flight: InFlightGuard,
    op: Op,
    if_late: Option<Box<(Instant, Op)>>,
    completion: Option<Completion>,
}

/// What it takes to record an attempt as done without its result.
pub(crate) struct Completion {
    pub(crate) claim: Arc<ClaimState>,
    pub(crate) budget: Option<Box<dyn ResultBudget>>,
}

/// The failures that were the write's own.
#[derive(Clone, Copy)]
struct Failures {
    count: u32,
    since: Instant,
}

impl Delivery {
    pub(crate) fn new(in_flight: InFlightGuard, op: Op) -> Self {
        Self { in_flight, op, if_late: None, completion: None }
    }

    /// From the given time on, sends the given write in place of the first.
    pub(crate) fn if_late(self, if_late: Option<(Instant, Op)>) -> Self {
        Self { if_late: if_late.map(Box::new), ..self }
    }

    /// Leaves the result out if the store will not take it.
    pub(crate) fn completing(self, completion: Option<Completion>) -> Self {
        Self { completion, ..self }
    }

    /// Waits for the reply as long as a caller can. The write goes on if that runs out, or if this is cancelled, and
    /// `then` is called with its reply in any case. A completion that is refused, or whose result was left out, is
    /// answered with what the store holds.
    pub(crate) async fn send(self, then: impl FnOnce(&Reply) + Send + 'static) -> Option<Reply> {
        if let Some(reply) =
            self.in_flight.engine().0.batcher.now(self.op()).filter(|reply| *reply == Reply::Applied)
        {
            then(&reply);
            return Some(reply);
        }
        let engine = self.in_flight.engine().clone();
        let delivery = Detached::new(async move {
            let reply = self.deliver().await;
            then(&reply);
            reply
        });
        let reply = tokio::time::timeout(STORE_TIMEOUT, delivery).await.ok();
        if reply.is_none() {
            engine.0.listeners.signal(Signal::CompletionDelayed);
        }
        reply
    }

    fn op(&self) -> &Op {
        match self.if_late.as_deref() {
            Some((deadline, late)) if *deadline <= Instant::now() => late,
            _ => &self.op,
        }
    }

    async fn deliver(&self) -> Reply {
        let (mut pause, mut tries, mut failures) = (FIRST_PAUSE, 0, None);
        loop {
            let sent = Instant::now();
            let outcome = match (tries, self.control()) {
                (0, _) | (_, None) => self.send_once(self.op(), Sharing::Any).await,
                (1, Some(_)) => self.send_once(self.op(), Sharing::NoClaims).await,
                (_, Some(control)) => Box::pin(self.send_after(&control, &mut failures)).await,
            };
            match outcome {
                Ok(Reply::Locked | Reply::Full) | Err(_) => sleep_until(sent + pause).await,
                Ok(reply) => return reply,
            }
            (pause, tries) = ((pause * 2).min(MAX_PAUSE), (tries + 1).min(2));
        }
    }

    async fn send_once(&self, op: &Op, sharing: Sharing) -> Result<Reply, StoreError> {
        match self.in_flight.engine().0.batcher.send_in(op, sharing).await? {
            Reply::Refused => self.refusal().await,
            reply => Ok(reply),
        }
    }

    async fn refusal(&self) -> Result<Reply, StoreError> {
        // A server that has lost its records refuses every holder. The write waits for their return.
        Box::pin(self.in_flight.engine().0.monitor.rule_out_loss()).await?;
        match self.op() {
            Op { id, action: Action::Update(Write { result: Some(_), .. }) } => {
                self.in_flight.engine().0.batcher.send(&Op { id: *id, action: Action::Read }).await
            }
            _ => Ok(Reply::Refused),
        }
    }

    /// A small write to the same record, if this one carries something that a store may not take.
    fn control(&self) -> Option<Op> {
        if let Some(Completion { claim, .. }) = &self.completion {
            let lease = if claim.lease.is_over() { Duration::ZERO } else { claim.operation.settings().lease };
            return Some(claim.renewal(lease));
        }
        let write = self.op().action.write().filter(|write| write.head.len() > LARGE_HEAD)?;
        let bare = Write { head: Bytes::new(), result: None, ..write.clone() };
        Some(Op { id: self.op.id, action: Action::Update(bare) })
    }

    /// Tries again just after `control`, which tells a write that the store won't take from a store that takes none.
    async fn send_after(&self, control: &Op, failures: &mut Option<Failures>) -> Result<Reply, StoreError> {
        let earlier = failures.take();
        match self.in_flight.engine().0.batcher.send(control).await {
            Ok(Reply::Applied) => {}
            Ok(Reply::Refused) => return self.refusal().await,
            _ => return self.send_once(self.op(), Sharing::NoClaims).await,
        }
        // It may have failed only for what shared its batch, and must not fail others in turn.
        let sharing = if earlier.is_some() { Sharing::Alone } else { Sharing::NoClaims };
        let error = match self.send_once(self.op(), sharing).await {
            Ok(Reply::Full) => StoreError::not_applied("it is full"),
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let Failures { count, since } = earlier.unwrap_or(Failures { count: 0, since: Instant::now() });
        *failures = Some(Failures { count: count.saturating_add(1), since });
        if count >= MAX_FAILURES && since.elapsed() >= MIN_FAILING_TIME {
            self.give_up(&error).await
        } else {
            Err(error)
        }
    }

    async fn give_up(&self, error: &StoreError) -> Result<Reply, StoreError> {
        let bytes = self.op().action.write().map_or(0, Write::size);
        let Some(Completion { claim, budget }) = &self.completion else {
            // The record keeps the journal that it has, in which the step has no outcome.
            tracing::error!(id = %self.op.id, bytes, %error, "the store does not take the results of a key's steps");
            return Ok(Reply::Refused);
        };
        let note = Stored::Omitted(budget.as_ref().map(|budget| budget.note()).unwrap_or_default());
        let result = claim.operation.engine.0.sealer.seal(&claim.id, OPERATION, &note);
        let omission =
            claim.update(Bytes::new(), Some(result), Duration::ZERO, claim.operation.settings().ttl);
        match (self.send_once(&omission, Sharing::Alone).await?, omission.action.write()) {
            (Reply::Applied, Some(write)) => {
                let (operation, key) = (claim.operation.name(), &claim.key);
                tracing::error!(operation, ?key, bytes, %error, "the store does not take a result, so its key is done without it");
                claim.operation.engine.0.listeners.signal(Signal::ResultDropped);
                Ok(Reply::Found(write.record(Timestamp(0))))
            }
            (reply, _) => Ok(reply),
        }
    }
}
