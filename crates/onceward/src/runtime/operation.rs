//! A named operation and its settings.

use std::sync::Arc;

use serde::Serialize;

use super::cache::ResponseCache;
use super::engine::Engine;
use super::operation_config::{Conflict, ConflictAction, OperationConfig};
use crate::base::Refusal;
use crate::format::fingerprint::Fingerprint;
use crate::policy::Settings;

/// An eighth of the store's limit, and at most this, is left for what goes with a result, such as a response's headers.
const MAX_ENVELOPE: usize = 512 << 10;

/// A key space with its settings, from [`Engine::operation`]. It is cheap to clone.
#[derive(Clone, derive_more::Debug)]
#[debug("Operation({:?})", config.name)]
pub struct Operation {
    pub(crate) engine: Engine,
    pub(crate) config: Arc<OperationConfig>,
}

impl Operation {
    /// An operation with settings that [`Policies::resolve`](crate::Policies::resolve) gave.
    pub fn new(engine: &Engine, name: &str, settings: Settings) -> Self {
        Self { engine: engine.clone(), config: Arc::new(OperationConfig::new(name, settings)) }
    }

    /// Decides what each duplicate in flight does, in place of `on_conflict`.
    pub fn on_conflict<Fut>(mut self, handler: impl Fn(Conflict) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = ConflictAction> + Send + 'static,
    {
        Arc::make_mut(&mut self.config).conflict_handler =
            Some(Arc::new(move |conflict| Box::pin(handler(conflict))));
        self
    }

    /// Declares that all its effects are in [steps](crate::Attempt::step). A retry then resumes it after a crash,
    /// unless a step's own outcome is unknown.
    pub fn resumable(mut self) -> Self {
        Arc::make_mut(&mut self.config).resumable = true;
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Its merged settings.
    pub fn settings(&self) -> &Settings {
        &self.config.settings
    }

    /// Whether a result of this many bytes is stored, by `store_body`, `limits.response` and the store's own limit.
    pub fn stores(&self, bytes: usize) -> bool {
        let settings = self.settings();
        let limit = self.engine.0.max_result_bytes;
        let room = limit - MAX_ENVELOPE.min(limit / 8);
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

    pub(crate) fn cache(&self) -> Option<&Arc<ResponseCache>> {
        self.engine.0.cache.as_ref().filter(|_| self.settings().use_cache)
    }
}
