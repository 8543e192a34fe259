//! One attempt at an operation, as the operation sees it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::engine::{Busy, Delivery, LeaseStatus};
use crate::record::{Head, downstream_key};
use crate::step::Progress;
use crate::store::{Action, Bytes, Op, Owner, RecordId, Write};
use crate::{Error, Failure, Operation, Outcome, Step, StepCall};

/// The attempt that is running. It is cheap to clone.
#[derive(Clone)]
pub struct Attempt(pub(crate) Arc<Held>);

/// A claim that was won.
pub(crate) struct Held {
    pub(crate) operation: Operation,
    pub(crate) guarding: Guarding,
    pub(crate) id: RecordId,
    pub(crate) owner: Owner,
    pub(crate) key: Box<str>,
    pub(crate) number: u32,
    /// When the call arrived.
    pub(crate) started: Instant,
    pub(crate) progress: Mutex<Progress>,
    pub(crate) lease: LeaseStatus,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Guarding {
    Leased,
    Transactional,
    /// `enabled = false`: nothing is recorded.
    Unguarded,
}

impl Attempt {
    /// The caller's key.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// 1, unless this attempt took over from one whose outcome was unknown, or that failed after some steps. From then
    /// on no number repeats under the key.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// An idempotency key for a downstream API, in the form of a UUID. It is the same in every attempt, and differs
    /// between namespaces, operations and scopes.
    pub fn downstream_key(&self) -> String {
        downstream_key(&self.0.id, "")
    }

    /// Runs one effect of the operation and records its result, so that later attempts skip it. See
    /// [`StepCall::run`].
    pub async fn step<T, E, Fut>(&self, name: &str, effect: impl FnOnce(Step) -> Fut) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned,
        E: Failure,
        Fut: Future<Output = Result<T, E>>,
    {
        self.prepare_step(name).run(effect).await
    }

    /// Starts a step that needs options of its own. Its name has 1 to 255 bytes, is used once in an attempt, and
    /// must stay the same across versions of your program.
    pub fn prepare_step<'a, T>(&'a self, name: &'a str) -> StepCall<'a, T> {
        StepCall::new(self, name)
    }

    /// Whether the lease has run out, was ended by a timeout or a drain, or has passed to another attempt. The key
    /// may then be unknown or running elsewhere, so start no further effect. A transaction has no lease to lose.
    pub fn is_lease_lost(&self) -> bool {
        self.0.lease.is_lost()
    }

    /// Returns once [`is_lease_lost`](Self::is_lease_lost) holds. Cancelling it has no effect.
    pub async fn lease_lost(&self) {
        self.0.lease.lost().await;
    }

    /// Ends the lease while the work goes on, as an entry point does after its `timeout`. The key is then unknown, and
    /// a result that still comes is accepted. It waits up to 4 seconds for the store, and goes on if it is cancelled.
    pub async fn end_lease(&self) {
        let held = &self.0;
        if held.guarding != Guarding::Leased || !held.lease.end() {
            return;
        }
        tracing::warn!(operation = held.operation.name(), key = ?held.key, "a handler has timed out, so its key is unknown");
        let (engine, id) = (held.operation.engine.clone(), held.id);
        let delivery = Delivery::new(Busy::follow_up(&engine), held.renewal(Duration::ZERO));
        delivery.attend(move |_| engine.0.rooms.wake(&id)).await;
    }
}

impl std::fmt::Debug for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Attempt").field("key", &self.key()).field("number", &self.number()).finish()
    }
}

impl Held {
    /// Moves the lease's end to `lease` from now.
    pub(crate) fn renewal(&self, lease: Duration) -> Op {
        self.update(Bytes::new(), None, lease, self.operation.settings().unknown_ttl())
    }

    /// An empty `head` leaves the stored one as it is.
    pub(crate) fn update(&self, head: Bytes, result: Option<Bytes>, lease: Duration, keep: Duration) -> Op {
        Op { id: self.id, action: Action::Update(Write { owner: self.owner, head, result, lease, keep }) }
    }

    /// Whether this is the head of its own claim.
    pub(crate) fn claimed(&self, head: &Head<'_>) -> bool {
        let is_same = |own: Head<'_>| (own.attempt, own.created_at) == (head.attempt, head.created_at);
        Head::decode(self.progress.lock().head()).is_ok_and(is_same)
    }

    pub(crate) fn report(&self, outcome: Outcome) {
        let listeners = &self.operation.engine.0.listeners;
        listeners.outcome(outcome, self.operation.name(), &self.key, self.number, self.started);
    }
}
