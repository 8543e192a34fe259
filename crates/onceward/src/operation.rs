//! A named operation and its settings.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::engine::CacheFront;
use crate::policy::Settings;
use crate::store::BoxFuture;
use crate::{Call, Engine, Fingerprint, Refusal};

/// Room in the store's limit for what travels with a result, such as an HTTP response's headers.
const ENVELOPE_ALLOWANCE: usize = 512 << 10;

/// A key space with its settings, from [`Engine::operation`]. It is cheap to clone.
#[derive(Clone)]
pub struct Operation {
    pub(crate) engine: Engine,
    pub(crate) plan: Arc<Plan>,
}

type ConflictHandler = dyn Fn(Conflict) -> BoxFuture<'static, ConflictAction> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) name: Box<str>,
    pub(crate) settings: Settings,
    pub(crate) conflict_handler: Option<Arc<ConflictHandler>>,
    pub(crate) resumable: bool,
}

impl Plan {
    pub(crate) fn new(name: &str, settings: Settings) -> Self {
        Self { name: name.into(), settings, conflict_handler: None, resumable: false }
    }
}

/// A duplicate that has found the first call still running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conflict {
    /// The key.
    pub key: String,
    /// How many times this duplicate has found that, from 1.
    pub tries: u32,
    /// How long ago it arrived.
    pub waited: Duration,
}

/// What a conflict handler wants done. No wait goes past the `wait` settings' limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictAction {
    /// Refuse it as in progress.
    Reject,
    /// Wait by the `wait` settings.
    Wait,
    /// Try again after this long, or sooner if the first call ends in this process.
    RetryIn(Duration),
}

impl Operation {
    /// An operation with settings that [`Policies::resolve`](crate::Policies::resolve) gave.
    pub fn new(engine: &Engine, name: &str, settings: Settings) -> Self {
        Self { engine: engine.clone(), plan: Arc::new(Plan::new(name, settings)) }
    }

    /// Decides what each duplicate in flight does, in place of `on_conflict`.
    pub fn on_conflict<Fut>(mut self, handler: impl Fn(Conflict) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = ConflictAction> + Send + 'static,
    {
        Arc::make_mut(&mut self.plan).conflict_handler =
            Some(Arc::new(move |conflict| Box::pin(handler(conflict))));
        self
    }

    /// Declares that all its effects are in [steps](crate::Attempt::step). A retry then resumes it after a crash,
    /// unless a step's own outcome is unknown.
    pub fn resumable(mut self) -> Self {
        Arc::make_mut(&mut self.plan).resumable = true;
        self
    }

    /// Starts a call under `key`, which has 1 to 1,024 bytes.
    pub fn call<'a, T>(&'a self, key: &'a str) -> Call<'a, T> {
        Call::new(self, key)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.plan.name
    }

    /// Its merged settings.
    pub fn settings(&self) -> &Settings {
        &self.plan.settings
    }

    /// Whether a result of this many bytes is stored, by `store_body`, `limits.response` and the store's own limit.
    pub fn stores(&self, bytes: usize) -> bool {
        let settings = self.settings();
        let room = self.engine.0.largest_result.saturating_sub(ENVELOPE_ALLOWANCE);
        settings.store_body && bytes <= settings.response_limit.min(room)
    }

    pub(crate) fn fingerprint_of(
        &self,
        arguments: &(impl Serialize + ?Sized),
    ) -> Result<Fingerprint, Refusal> {
        let settings = &self.settings().fingerprint;
        if settings.enabled {
            Fingerprint::of_selected(arguments, &settings.selection)
        } else {
            Ok(Fingerprint::none())
        }
    }

    pub(crate) fn cache(&self) -> Option<&Arc<CacheFront>> {
        self.engine.0.cache.as_ref().filter(|_| self.settings().use_cache)
    }
}

impl std::fmt::Debug for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operation").field("name", &self.name()).finish_non_exhaustive()
    }
}
