//! The engine: a store, a policy, and the machinery between them.

mod batch;
mod batcher;
mod builder;
mod cache;
mod delivery;
mod lease_status;
mod renewer;
mod sweeper;
mod waiting;
mod work;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::batcher::Batcher;
pub use self::builder::EngineBuilder;
pub(crate) use self::cache::CacheFront;
pub(crate) use self::delivery::Delivery;
pub(crate) use self::lease_status::LeaseStatus;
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
    pub(crate) batcher: Batcher,
    pub(crate) cache: Option<Arc<CacheFront>>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) listeners: Arc<Listeners>,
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

    /// Whether it holds nothing: no call, lease, waiter or queued write.
    pub fn is_idle(&self) -> bool {
        let Shared { work, renewer, rooms, batcher, .. } = &*self.0;
        work.count() == 0 && renewer.is_empty() && rooms.is_empty() && batcher.is_empty()
    }

    /// Refuses new calls, and waits until those in flight are finished and recorded. Call it before the process
    /// exits. It says whether all were done within `patience`; the keys of those that still run then become unknown.
    pub async fn drain(&self, patience: Duration) -> bool {
        self.0.work.close();
        let drained = tokio::time::timeout(patience, self.0.work.idle()).await.is_ok();
        if !drained {
            tracing::warn!(unfinished = self.in_flight(), "the time to drain has run out");
            let _ = tokio::time::timeout(Duration::from_secs(1), renewer::end_all(self)).await;
        }
        drained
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
