//! The engine's handle, and the parts that its clones share.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::abandoned::AbandonedClaims;
use super::batcher::Batcher;
use super::cache::ResponseCache;
use super::monitor::Monitor;
use super::operation_config::OperationConfig;
use super::renewer::Renewer;
use super::sweeper::Sweeper;
use super::waiters::WaiterMap;
use crate::base::{Clock, Listeners, Refusal, nesting};
use crate::format::{Namespace, Sealer};
use crate::policy::Policies;
use crate::store::Store;

/// Runs keyed operations once. It is cheap to clone, and needs a tokio runtime with timers.
#[derive(Clone, derive_more::Debug)]
#[debug("Engine({})", _0.store.location())]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) abandoned: Arc<AbandonedClaims>,
    pub(crate) batcher: Batcher,
    pub(crate) cache: Option<Arc<ResponseCache>>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) namespace: Namespace,
    pub(crate) policies: Policies,
    pub(crate) renewer: Arc<Renewer>,
    pub(crate) waiters: Arc<WaiterMap>,
    pub(crate) sealer: Sealer,
    /// The merged settings of each use of `#[idempotent]` that has called, by its address.
    pub(crate) sites: RwLock<HashMap<usize, Arc<OperationConfig>>>,
    pub(crate) max_result_bytes: usize,
    pub(super) in_flight: TaskTracker,
    pub(super) max_in_flight: usize,
    pub(crate) sweeper: Arc<Sweeper>,
    pub(crate) default_config: Arc<OperationConfig>,
}

impl Engine {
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
        self.0.in_flight.len()
    }

    /// Whether it holds nothing: no call, lease, waiter or queued write, and no claim that it has yet to take back.
    pub fn is_idle(&self) -> bool {
        let Shared { in_flight, renewer, waiters, batcher, abandoned, .. } = &*self.0;
        in_flight.is_empty()
            && renewer.is_empty()
            && waiters.is_empty()
            && batcher.is_empty()
            && abandoned.count_unanswered() == 0
    }
}

/// One piece of work in flight, for as long as it lives.
pub(crate) struct InFlightGuard(Engine, #[expect(dead_code, reason = "held for its drop")] TaskTrackerToken);

impl InFlightGuard {
    /// Admits a new call, if there is room.
    pub(crate) fn admit(engine: &Engine) -> Result<Self, Refusal> {
        engine.0.sweeper.keep_running();
        // Counted before the checks, so that a drain that has closed the engine sees every call that got in.
        let in_flight = Self::add(engine);
        let count = &engine.0.in_flight;
        // An operation's nested calls get in during a drain, or it could not finish.
        if count.is_closed() && !nesting::is_nested() {
            Err(Refusal::Overloaded("the server is shutting down"))
        } else if count.len() > engine.0.max_in_flight {
            Err(Refusal::Overloaded("too much work is in flight"))
        } else {
            Ok(in_flight)
        }
    }

    /// Counts work that an admitted call leaves behind, which can't be refused.
    pub(crate) fn add(engine: &Engine) -> Self {
        Self(engine.clone(), engine.0.in_flight.token())
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0
    }
}
