//! A holder's write, retried until the store has answered it, or has shown that it never will.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::batcher::Company;
use super::{Busy, STORE_PATIENCE};
use crate::attempt::Held;
use crate::raw::{Custody, Detached, Stored};
use crate::record::OPERATION;
use crate::store::{Action, Bytes, Op, Reply, StoreError, Write};
use crate::{Signal, Timestamp};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A write is given up once it has failed this often in a row and for this long, each time just after the store took a
/// small write to the same record. An outage fails the small one too, and starts the count anew.
const MOST_STRIKES: u32 = 8;
const LEAST_STRIKING_TIME: Duration = Duration::from_secs(10);
/// Only the results of steps make a head larger than this.
const LARGE_HEAD: usize = 16 << 10;

pub(crate) struct Delivery {
    busy: Busy,
    op: Op,
    if_late: Option<Box<(Instant, Op)>>,
    completion: Option<Completion>,
}

/// What it takes to record an attempt as done without its result.
pub(crate) struct Completion {
    pub(crate) held: Arc<Held>,
    pub(crate) custody: Option<Box<dyn Custody>>,
}

/// The failures that were the write's own.
#[derive(Clone, Copy)]
struct Strikes {
    count: u32,
    since: Instant,
}

impl Delivery {
    pub(crate) fn new(busy: Busy, op: Op) -> Self {
        Self { busy, op, if_late: None, completion: None }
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
    pub(crate) async fn attend(self, then: impl FnOnce(&Reply) + Send + 'static) -> Option<Reply> {
        if let Some(reply) =
            self.busy.engine().0.batcher.now(self.op()).filter(|reply| *reply == Reply::Applied)
        {
            then(&reply);
            return Some(reply);
        }
        let engine = self.busy.engine().clone();
        let delivery = Detached::new(async move {
            let reply = self.land().await;
            then(&reply);
            reply
        });
        let reply = tokio::time::timeout(STORE_PATIENCE, delivery).await.ok();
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

    async fn land(&self) -> Reply {
        let (mut pause, mut tries, mut strikes) = (FIRST_PAUSE, 0, None);
        loop {
            let sent = Instant::now();
            let outcome = match (tries, self.control()) {
                (0, _) | (_, None) => self.send(self.op(), Company::Any).await,
                (1, Some(_)) => self.send(self.op(), Company::NoClaims).await,
                (_, Some(control)) => Box::pin(self.send_after(&control, &mut strikes)).await,
            };
            match outcome {
                Ok(Reply::Locked | Reply::Full) | Err(_) => sleep_until(sent + pause).await,
                Ok(reply) => return reply,
            }
            (pause, tries) = ((pause * 2).min(LONGEST_PAUSE), (tries + 1).min(2));
        }
    }

    async fn send(&self, op: &Op, company: Company) -> Result<Reply, StoreError> {
        match self.busy.engine().0.batcher.send_in(op, company).await? {
            Reply::Refused => self.refusal().await,
            reply => Ok(reply),
        }
    }

    async fn refusal(&self) -> Result<Reply, StoreError> {
        match self.op() {
            Op { id, action: Action::Update(Write { result: Some(_), .. }) } => {
                self.busy.engine().0.batcher.send(&Op { id: *id, action: Action::Read }).await
            }
            _ => Ok(Reply::Refused),
        }
    }

    /// A small write to the same record, if this one carries something that a store may not take.
    fn control(&self) -> Option<Op> {
        if let Some(Completion { held, .. }) = &self.completion {
            let lease = if held.lease.is_over() { Duration::ZERO } else { held.operation.settings().lease };
            return Some(held.renewal(lease));
        }
        let write = self.op().action.write().filter(|write| write.head.len() > LARGE_HEAD)?;
        let bare = Write { head: Bytes::new(), result: None, ..write.clone() };
        Some(Op { id: self.op.id, action: Action::Update(bare) })
    }

    /// Tries again just after `control`, which tells a write that the store won't take from a store that takes none.
    async fn send_after(&self, control: &Op, strikes: &mut Option<Strikes>) -> Result<Reply, StoreError> {
        let earlier = strikes.take();
        match self.busy.engine().0.batcher.send(control).await {
            Ok(Reply::Applied) => {}
            Ok(Reply::Refused) => return self.refusal().await,
            _ => return self.send(self.op(), Company::NoClaims).await,
        }
        // It may have failed only for what shared its batch, and must not fail others in turn.
        let company = if earlier.is_some() { Company::Alone } else { Company::NoClaims };
        let error = match self.send(self.op(), company).await {
            Ok(Reply::Full) => StoreError::not_applied("it is full"),
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let Strikes { count, since } = earlier.unwrap_or(Strikes { count: 0, since: Instant::now() });
        *strikes = Some(Strikes { count: count.saturating_add(1), since });
        if count >= MOST_STRIKES && since.elapsed() >= LEAST_STRIKING_TIME {
            self.give_up(&error).await
        } else {
            Err(error)
        }
    }

    async fn give_up(&self, error: &StoreError) -> Result<Reply, StoreError> {
        let bytes = self.op().action.write().map_or(0, Write::size);
        let Some(Completion { held, custody }) = &self.completion else {
            // The record keeps the journal that it has, in which the step has no outcome.
            tracing::error!(id = %self.op.id, bytes, %error, "the store does not take the results of a key's steps");
            return Ok(Reply::Refused);
        };
        let note = Stored::Omitted(custody.as_ref().map(|custody| custody.note()).unwrap_or_default());
        let result = held.operation.engine.0.sealer.seal(&held.id, OPERATION, &note);
        let omission = held.update(Bytes::new(), Some(result), Duration::ZERO, held.operation.settings().ttl);
        match (self.send(&omission, Company::Alone).await?, omission.action.write()) {
            (Reply::Applied, Some(write)) => {
                let (operation, key) = (held.operation.name(), &held.key);
                tracing::error!(operation, ?key, bytes, %error, "the store does not take a result, so its key is done without it");
                held.operation.engine.0.listeners.signal(Signal::ResultDropped);
                Ok(Reply::Found(write.record(Timestamp(0))))
            }
            (reply, _) => Ok(reply),
        }
    }
}
