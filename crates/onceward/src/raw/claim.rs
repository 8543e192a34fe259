//! A leased claim, sent so that a lost reply neither runs anything twice nor leaves the key stuck.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::admission::Ledger;
use crate::Engine;
use crate::attempt::Guarding;
use crate::engine::{Delivery, STORE_PATIENCE};
use crate::record::REOPENED;
use crate::store::{Action, Bytes, Op, Reply, StoreError, StoreErrorKind, Write};

/// The pauses before each further try. The first is for a connection that had gone stale.
const PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(100)];

/// Claims through the batcher.
pub(super) struct Batched<'a> {
    engine: &'a Engine,
    /// When the lease of the claim that was won began, at the earliest.
    pub(super) leased_since: Option<Instant>,
    /// Whether a copy of that claim may still land after it.
    pub(super) may_echo: bool,
}

impl<'a> Batched<'a> {
    pub(super) fn new(engine: &'a Engine) -> Self {
        Self { engine, leased_since: None, may_echo: false }
    }

    async fn claim_in_batch(&mut self, op: &Op, write: &Write) -> Result<Reply, StoreError> {
        let mut undo = Undo { engine: self.engine, op, write, in_flight: false, unanswered: false };
        let asked = Instant::now();
        let tries = async {
            let mut pauses = PAUSES.into_iter();
            loop {
                match (undo.try_claim(asked).await, pauses.next()) {
                    (Err(_), Some(Duration::ZERO)) => {}
                    (Err(_), Some(pause)) => sleep(pause).await,
                    (outcome, _) => return outcome,
                }
            }
        };
        let late = |_| Err(StoreError::uncertain(format!("no answer within {STORE_PATIENCE:?}")));
        let reply = timeout_at(asked + STORE_PATIENCE, tries).await.unwrap_or_else(late)?;
        if reply == Reply::Applied {
            self.leased_since = Some(asked);
            self.may_echo = std::mem::take(&mut undo.unanswered);
        }
        Ok(reply)
    }
}

impl Ledger for Batched<'_> {
    const GUARDING: Guarding = Guarding::Leased;
    const READS_COMMITTED: bool = true;

    async fn claim(&mut self, op: &Op) -> Result<Reply, StoreError> {
        match (self.engine.0.batcher.now(op), op.action.write()) {
            (Some(reply), _) => Ok(reply),
            (None, Some(write)) => self.claim_in_batch(op, write).await,
            (None, None) => Ok(Reply::Refused),
        }
    }

    async fn step_back(&mut self) {}
}

/// Takes a claim back in the background if it is dropped while the claim may have landed, or may yet.
struct Undo<'a> {
    engine: &'a Engine,
    op: &'a Op,
    write: &'a Write,
    in_flight: bool,
    /// A copy of the claim was sent, and nothing is known of it.
    unanswered: bool,
}

impl Undo<'_> {
    /// [`Reply::Applied`] means that the key is ours, with a lease that is fresh enough to start under.
    async fn try_claim(&mut self, asked: Instant) -> Result<Reply, StoreError> {
        let batcher = &self.engine.0.batcher;
        self.in_flight = true;
        let reply = batcher.send(self.op).await.inspect_err(|error| {
            self.in_flight = false;
            self.unanswered |= error.kind() != StoreErrorKind::NotApplied;
        })?;
        let must_confirm = match &reply {
            // On a lease that lapsed on the way, a rival may have been told to go ahead.
            Reply::Applied => asked.elapsed() > self.write.lease / 2,
            Reply::Found(record) => record.owner == self.write.owner,
            // A takeover that has landed before refuses its own copy, and a driver may resend without a word.
            Reply::Refused => true,
            _ => false,
        };
        let reply = if must_confirm { self.confirm().await? } else { reply };
        self.in_flight = false;
        Ok(reply)
    }

    /// Renews the lease, which works only if the record is ours.
    async fn confirm(&mut self) -> Result<Reply, StoreError> {
        let renewal = Action::Update(Write { head: Bytes::new(), ..self.write.clone() });
        let reply = self.engine.0.batcher.send(&Op { id: self.op.id, action: renewal }).await;
        self.unanswered |= !matches!(reply, Ok(Reply::Applied | Reply::Refused));
        Ok(if reply? == Reply::Applied { Reply::Applied } else { Reply::Locked })
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if !self.in_flight && !self.unanswered {
            return;
        }
        let action = match self.op.action {
            // The record goes back to what it was: reopened, or unknown.
            Action::TakeOver(before, _) => Action::Update(Write {
                head: Bytes::new(),
                result: before.done.then_some(Bytes::from_static(REOPENED)),
                lease: Duration::ZERO,
                ..self.write.clone()
            }),
            _ => Action::Release(self.write.owner),
        };
        Delivery::repeat(self.engine, Op { id: self.op.id, action }, self.write.lease);
    }
}
