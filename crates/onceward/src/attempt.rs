//! One attempt at an operation, as the operation sees it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::Instrument;

use crate::engine::Busy;
use crate::record::downstream_key;
use crate::step::Progress;
use crate::store::{Action, Bytes, Op, Owner, RecordId, Write};
use crate::{Error, Failure, Operation, Outcome, Step, StepCall};

/// The attempt that is running. It is cheap to clone.
#[derive(Clone)]
pub struct Attempt(pub(crate) Arc<Held>);

/// A claim that was won.
pub(crate) struct Held {
    pub(crate) operation: Operation,
    pub(crate) mode: Mode,
    pub(crate) id: RecordId,
    pub(crate) owner: Owner,
    pub(crate) key: Box<str>,
    pub(crate) number: u32,
    /// When the call arrived.
    pub(crate) started: Instant,
    pub(crate) progress: Mutex<Progress>,
    pub(crate) ended_unknown: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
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

    /// 1, unless this attempt took over from one whose outcome was unknown, or that failed after some steps.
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

    /// Starts a step that needs options of its own. Its name has 1 to 255 bytes, and must stay the same across
    /// versions of your program.
    pub fn prepare_step<'a, T>(&'a self, name: &'a str) -> StepCall<'a, T> {
        StepCall::new(self, name)
    }

    /// Marks `work` as this attempt's, for entry points: it gets a span at the debug level, and the calls that it
    /// makes are admitted during a drain.
    pub fn perform<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let (operation, key, attempt) = (self.0.operation.name(), self.key(), self.number());
        Busy::within(work).instrument(tracing::debug_span!("onceward", operation, ?key, attempt))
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

    pub(crate) fn report(&self, outcome: Outcome) {
        let listeners = &self.operation.engine.0.listeners;
        listeners.outcome(outcome, self.operation.name(), &self.key, self.number, self.started);
    }
}
