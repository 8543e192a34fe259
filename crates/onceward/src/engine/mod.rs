//! The engine: a store, a policy, and the machinery between them.

mod abandoned;
mod batch;
mod batcher;
mod builder;
mod cache;
mod canaries;
mod delivery;
mod drain;
mod lease_status;
mod monitor;
mod renewer;
mod single_flight;
mod sweeper;
mod waiting;
mod work;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::abandoned::{Abandoned, AbandonedClaims, CLOSE_WATCH};
use self::batcher::Batcher;
pub(crate) use self::batcher::Ticket;
pub use self::builder::EngineBuilder;
pub(crate) use self::cache::CacheFront;
pub use self::canaries::trial_write;
pub(crate) use self::delivery::{Completion, Delivery};
pub(crate) use self::drain::KeyName;
pub(crate) use self::lease_status::LeaseStatus;
use self::monitor::Monitor;
pub use self::monitor::Unhealthy;
pub(crate) use self::renewer::Renewer;
pub(crate) use self::sweeper::sweep_once;
use self::waiting::Rooms;
pub(crate) use self::waiting::Waiter;
pub(crate) use self::work::Busy;
use self::work::Work;
use crate::listener::Listeners;
use crate::operation::Plan;
use crate::policy::PolicyError;
use crate::record::{Namespace, Sealer};
use crate::store::{Store, StoreError};
use crate::{Attempt, Clock, Error, Failure, Fingerprint, Operation, Policies, Policy};

/// The longest that a caller waits for the store, at the claim and again at the completion.
pub(crate) const STORE_PATIENCE: Duration = Duration::from_secs(4);

/// Runs keyed operations once. It is cheap to clone, and needs a tokio runtime with timers.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) abandoned: AbandonedClaims,
    pub(crate) batcher: Batcher,
    pub(crate) cache: Option<Arc<CacheFront>>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) namespace: Namespace,
    pub(crate) policies: Policies,
    pub(crate) renewer: Renewer,
    pub(crate) rooms: Rooms,
    pub(crate) sealer: Sealer,
    pub(crate) sites: crate::__macro::Sites,
    pub(crate) largest_result: usize,
    work: Work,
    sweeping: sweeper::Sweeping,
    default_plan: Arc<Plan>,
}

impl Engine {
    /// An engine on this store, with the default settings.
    pub fn new(store: impl Store) -> Self {
        Self::builder(store).build().expect("the built-in settings are valid")
    }

    /// Starts setting up an engine on this store.
    pub fn builder(store: impl Store) -> EngineBuilder {
        EngineBuilder::new(Arc::new(store))
    }

    /// An operation with a key space of its own, and `policy` over its profile and the defaults. Make it once, at
    /// start-up. Its name is part of each record's identity, so a new name forgets all its keys.
    pub fn operation(&self, name: &str, policy: Policy) -> Result<Operation, PolicyError> {
        let settings = self.0.policies.resolve(&format!("operation {name:?}"), &policy)?;
        Ok(Operation::new(self, name, settings))
    }

    /// Runs `operation` once for `key`, as the operation named `default`. See [`Call::run`](crate::Call::run).
    pub async fn run<T, E, Fut>(
        &self,
        key: &str,
        fingerprint: Fingerprint,
        operation: impl FnOnce(Attempt) -> Fut,
    ) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned,
        E: Failure,
        Fut: Future<Output = Result<T, E>>,
    {
        let default = Operation { engine: self.clone(), plan: self.0.default_plan.clone() };
        default.call(key).fingerprint(fingerprint).run(operation).await
    }

    /// The defaults and profiles.
    pub fn policies(&self) -> &Policies {
        &self.0.policies
    }

    /// The store.
    pub fn store(&self) -> &dyn Store {
        &*self.0.store
    }

    /// How many calls are claiming, waiting, running or being recorded.
    pub fn in_flight(&self) -> usize {
        self.0.work.count()
    }

    /// Whether it holds nothing: no call, lease, waiter or queued write, and no claim that it has yet to take back.
    pub fn is_idle(&self) -> bool {
        let Shared { work, renewer, rooms, batcher, abandoned, .. } = &*self.0;
        work.count() == 0
            && renewer.is_empty()
            && rooms.is_empty()
            && batcher.is_empty()
            && abandoned.count_unanswered() == 0
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("store", &self.0.store.location()).finish_non_exhaustive()
    }
}

/// Makes a call to a store or a cache with a timeout, and takes a panic in it for a failure.
async fn contained<T, Call: Future<Output = Result<T, StoreError>>>(
    patience: Duration,
    call: impl FnOnce() -> Call,
) -> Result<T, StoreError> {
    let caught = AssertUnwindSafe(async { call().await }).catch_unwind();
    let panicked = |_| Err(StoreError::uncertain("it panicked"));
    within(patience, caught.map(|outcome| outcome.unwrap_or_else(panicked))).await
}

/// Puts a timeout on a store call. As an `async fn` it would take room for the call twice.
pub(crate) fn within<T>(
    patience: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> impl Future<Output = Result<T, StoreError>> {
    let late = move |_| Err(StoreError::uncertain(format!("no answer within {patience:.1?}")));
    tokio::time::timeout(patience, call).map(move |outcome| outcome.unwrap_or_else(late))
}
