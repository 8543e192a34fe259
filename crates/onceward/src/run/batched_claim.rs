//! Sends a leased claim through the batcher, so that a lost reply neither runs anything twice nor leaves the key stuck.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::admission::ClaimWriter;
use crate::base::{Detached, KeyName};
use crate::format::{Head, REOPENED};
use crate::runtime::{Abandoned, ClaimMode, Engine, QueuedClaim, STORE_TIMEOUT, with_timeout};
use crate::store::{Action, Bytes, Op, Owner, Reply, StoreError, StoreErrorKind, Write};

/// The pauses before each further try. The first is for a connection that had gone stale.
const PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(100)];
/// Abandoned claims of one key can land one after another, each when the one before is undone.
const MAX_UNDOS: usize = 8;

/// Claims through the batcher.
pub(super) struct BatchedWriter<'a> {
    engine: &'a Engine,
    /// If not, a key that has no record is answered with [`Reply::Full`].
    has_room: bool,
    /// When the lease of the claim that was won began, at the earliest.
    pub(super) leased_since: Option<Instant>,
    /// How many copies of that claim may still land after it.
    pub(super) duplicate_claims: u32,
}

impl<'a> BatchedWriter<'a> {
    pub(super) fn new(engine: &'a Engine, has_room: bool) -> Self {
        Self { engine, has_room, leased_since: None, duplicate_claims: 0 }
    }

    async fn claim_in_batch(&mut self, op: &Op, write: &Write) -> Result<Reply, StoreError> {
        self.engine.0.abandoned.require_room()?;
        let mut pending = PendingClaim { engine: self.engine, op, write, copies: 0, queued: None };
        let asked = Instant::now();
        let tries = async {
            let mut pauses = PAUSES.into_iter();
            loop {
                match (pending.try_claim(asked).await, pauses.next()) {
                    (Err(error), _) if error.kind() == StoreErrorKind::Setup => return Err(error),
                    (Err(_), Some(Duration::ZERO)) => {}
                    (Err(_), Some(pause)) => sleep(pause).await,
                    (outcome, _) => return outcome,
                }
            }
        };
        let late = |_| Err(StoreError::uncertain(format!("no answer within {STORE_TIMEOUT:?}")));
        let reply = timeout_at(asked + STORE_TIMEOUT, tries).await.unwrap_or_else(late)?;
        if reply == Reply::Applied {
            self.leased_since = Some(asked);
            self.duplicate_claims = std::mem::take(&mut pending.copies).saturating_sub(1);
        }
        Ok(reply)
    }

    /// Finds the key's record, and makes none.
    async fn look(&self, op: &Op) -> Result<Reply, StoreError> {
        let read = Op { id: op.id, action: Action::Read };
        Ok(match with_timeout(STORE_TIMEOUT, self.engine.0.batcher.send(&read)).await? {
            Reply::Found(record) if self.engine.0.abandoned.undo_of(&record).is_some() => Reply::Full,
            Reply::Absent => Reply::Full,
            reply => reply,
        })
    }
}

impl ClaimWriter for BatchedWriter<'_> {
    const MODE: ClaimMode = ClaimMode::Leased;
    const READS_COMMITTED: bool = true;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        if !self.has_room && matches!(op.action, Action::Claim(_)) {
            return Box::pin(self.look(op)).await;
        }
        match (self.engine.0.batcher.now(op), op.action.write()) {
            (Some(reply), _) => Ok(reply),
            (None, Some(write)) => self.claim_in_batch(op, write).await,
            (None, None) => Ok(Reply::Refused),
        }
    }

    async fn release_connection(&mut self) {}
}

/// A claim on its way. It is taken back in the background if this is dropped while it may have landed, or may yet.
struct PendingClaim<'a> {
    engine: &'a Engine,
    op: &'a Op,
    write: &'a Write,
    /// The copies that have made a record or may yet, apart from the one that `queued` is for.
    copies: u32,
    queued: Option<QueuedClaim>,
}

impl PendingClaim<'_> {
    /// [`Reply::Applied`] means that the key is ours, with a lease that is fresh enough to start under.
    async fn try_claim(&mut self, asked: Instant) -> Result<Reply, StoreError> {
        let reply = self.send_past_abandoned().await?;
        let must_confirm = match &reply {
            // On a lease that lapsed on the way, a rival may have been told to go ahead.
            Reply::Applied => asked.elapsed() > self.write.lease / 2,
            Reply::Found(record) if record.owner == self.write.owner => true,
            // A takeover that has landed before refuses its own copy, and a driver may resend without a word.
            Reply::Refused => true,
            _ => return Ok(reply),
        };
        let monitor = &self.engine.0.monitor;
        if !monitor.is_verified_for_claims() {
            // A server that has lost its records lets every claim win.
            Box::pin(monitor.verify()).await?;
        } else if !must_confirm {
            return Ok(reply);
        }
        Box::pin(self.confirm()).await
    }

    /// Sends the claim. A record that this engine claimed and ran nothing under is taken out of its way.
    async fn send_past_abandoned(&mut self) -> Result<Reply, StoreError> {
        let (shared, mut restored) = (&self.engine.0, None);
        for _ in 0..MAX_UNDOS {
            let reply = self.send().await?;
            let Reply::Found(record) = &reply else { return Ok(reply) };
            let Some(undo) = shared.abandoned.undo_of(record).filter(|_| restored != Some(record.owner))
            else {
                return Ok(reply);
            };
            if Box::pin(shared.batcher.send(&undo)).await? == Reply::Applied {
                shared.abandoned.undone(record.owner);
                // A takeover that is undone keeps its token in the record.
                restored = undo.action.write().map(|write| write.owner);
            }
        }
        Ok(Reply::Locked)
    }

    async fn send(&mut self) -> Result<Reply, StoreError> {
        let outcome = self.queued.insert(self.engine.0.batcher.submit_claim(self.op)?).reply().await;
        self.queued = None;
        match &outcome {
            Ok(Reply::Applied) => self.copies += 1,
            // What it met is an earlier copy, if anything of ours.
            Ok(reply) if !is_harmless(reply, self.write.owner) => self.copies = self.copies.max(1),
            Ok(_) => {}
            Err(error) => self.copies += u32::from(may_land(error)),
        }
        outcome
    }

    /// Renews the lease, which works only if the record is ours.
    async fn confirm(&mut self) -> Result<Reply, StoreError> {
        let renewal = Action::Update(Write { head: Bytes::new(), ..self.write.clone() });
        match self.engine.0.batcher.send(&Op { id: self.op.id, action: renewal }).await? {
            Reply::Applied => return Ok(Reply::Applied),
            Reply::Refused => self.copies = self.copies.saturating_sub(1),
            _ => {}
        }
        Ok(Reply::Locked)
    }

    fn abandoned(&self, copies: u32) -> Abandoned {
        let Write { owner, lease, ref head, .. } = *self.write;
        let action = match self.op.action {
            // The record goes back to what it was: reopened, or unknown.
            Action::TakeOver(before, _) => {
                let result = before.done.then_some(Bytes::from_static(REOPENED));
                Action::Update(Write { head: Bytes::new(), result, lease: Duration::ZERO, ..*self.write })
            }
            _ => Action::Release(owner),
        };
        let name = |head: Head<'_>| KeyName { operation: head.operation.into(), key: head.key.into() };
        let name = Head::decode(head).map(name).unwrap_or_default();
        Abandoned { owner, undo: Op { id: self.op.id, action }, copies, lease, name }
    }
}

impl Drop for PendingClaim<'_> {
    fn drop(&mut self) {
        match self.queued.take().and_then(QueuedClaim::withdraw) {
            None if self.copies == 0 => {}
            None => self.engine.0.abandoned.add(self.abandoned(self.copies), Duration::ZERO),
            Some(mut queued) => {
                self.engine.0.abandoned.add(self.abandoned(self.copies + 1), STORE_TIMEOUT);
                let (engine, owner) = (self.engine.clone(), self.write.owner);
                drop(Detached::new(async move {
                    let outcome = queued.reply().await;
                    let did_nothing =
                        outcome.map_or_else(|error| !may_land(&error), |reply| is_harmless(&reply, owner));
                    engine.0.abandoned.record_reply(owner, did_nothing);
                }));
            }
        }
    }
}

/// Whether a reply shows that the record is not `owner`'s.
fn is_harmless(reply: &Reply, owner: Owner) -> bool {
    match reply {
        Reply::Applied | Reply::Refused => false,
        Reply::Found(record) => record.owner != owner,
        Reply::Absent | Reply::Locked | Reply::Full => true,
    }
}

fn may_land(error: &StoreError) -> bool {
    error.kind() != StoreErrorKind::NotApplied
}
