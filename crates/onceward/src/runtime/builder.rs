//! Setting an engine up.

use std::sync::Arc;

use super::abandoned::AbandonedClaims;
use super::batcher::Batcher;
use super::cache::ResponseCache;
use super::engine::{Engine, Shared};
use super::monitor::Monitor;
use super::operation_config::OperationConfig;
use super::renewer::Renewer;
use super::sweeper::Sweeper;
use super::waiters::WaiterMap;
use crate::base::{Clock, Listener, Listeners, SystemClock};
#[cfg(feature = "encryption")]
use crate::format::Keyring;
use crate::format::{Namespace, Sealer};
use crate::policy::{Policies, Policy, PolicyError};
use crate::store::{Cache, Store};

const DEFAULT_NAME: &str = "default";

/// Sets up an [`Engine`].
#[must_use]
pub struct EngineBuilder {
    store: Arc<dyn Store>,
    cache: Option<Box<dyn Cache>>,
    clock: Arc<dyn Clock>,
    listeners: Listeners,
    namespace: String,
    policies: Policies,
    sealer: Sealer,
    max_in_flight: usize,
    sweeps: bool,
}

impl Engine {
    /// An engine on this store, with the default settings.
    pub fn new(store: impl Store) -> Self {
        Self::builder(store).build().expect("the built-in settings are valid")
    }

    /// Starts setting up an engine on this store.
    pub fn builder(store: impl Store) -> EngineBuilder {
        EngineBuilder {
            store: Arc::new(store),
            cache: None,
            clock: Arc::new(SystemClock),
            listeners: Listeners::default(),
            namespace: DEFAULT_NAME.into(),
            policies: Policies::new(),
            sealer: Sealer::default(),
            max_in_flight: 50_000,
            sweeps: true,
        }
    }
}

impl EngineBuilder {
    /// Keeps this application's keys apart from others' in a shared store or cache. A new namespace forgets all keys.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Sets the defaults and the named profiles.
    pub fn policies(self, policies: Policies) -> Self {
        Self { policies, ..self }
    }

    /// Sets the defaults alone.
    pub fn defaults(self, defaults: Policy) -> Self {
        Self { policies: self.policies.defaults(defaults), ..self }
    }

    /// Puts a response cache in front of the store.
    pub fn cache(self, cache: impl Cache) -> Self {
        Self { cache: Some(Box::new(cache)), ..self }
    }

    /// Replaces the engine's clock. An embedded store has its own.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// Adds a listener.
    pub fn listener(mut self, listener: impl Listener) -> Self {
        self.listeners.0.push(Box::new(listener));
        self
    }

    /// Encrypts results, in the store and the cache. Results from before stay readable.
    #[cfg(feature = "encryption")]
    pub fn encryption(self, keyring: Keyring) -> Self {
        Self { sealer: Sealer { keyring: Some(keyring) }, ..self }
    }

    /// How many calls may be in flight before new ones are refused as overloaded. 50,000 by default.
    pub fn max_in_flight(self, max_in_flight: usize) -> Self {
        Self { max_in_flight, ..self }
    }

    /// Whether the engine deletes expired records in the background. It does by default. One that does not, as in a
    /// short-lived command, also leaves its store unwatched until its first keyed call.
    pub fn sweeps(self, sweeps: bool) -> Self {
        Self { sweeps, ..self }
    }

    /// Checks the settings, and makes the engine.
    pub fn build(self) -> Result<Engine, PolicyError> {
        if self.namespace.trim().is_empty() {
            return Err(PolicyError::new("namespace", "it is empty; name your application"));
        }
        if self.max_in_flight == 0 {
            return Err(PolicyError::new("max_in_flight", "it must be at least 1"));
        }
        if self.namespace == DEFAULT_NAME && self.cache.as_ref().is_some_and(|cache| cache.is_shared()) {
            let problem = "a shared cache needs a namespace of your own, or another application's results could be \
                           replayed; set `namespace`";
            return Err(PolicyError::new("cache", problem));
        }
        let settings = self.policies.resolve("defaults", &Policy::new())?;
        let (listeners, namespace) = (Arc::new(self.listeners), Namespace::new(self.namespace));
        let (batcher, monitor) =
            (Batcher::new(&self.store, &listeners), Monitor::new(&self.store, &namespace));
        let waiters = Arc::<WaiterMap>::default();
        let engine = Engine(Arc::new(Shared {
            abandoned: AbandonedClaims::new(batcher.clone(), monitor.clone(), waiters.clone()),
            renewer: Renewer::new(batcher.clone()),
            sweeper: Sweeper::new(&self.store, &listeners, self.sweeps),
            monitor,
            batcher,
            cache: self
                .cache
                .map(|cache| Arc::new(ResponseCache::new(cache, self.clock.clone(), listeners.clone()))),
            max_result_bytes: self.store.capacity().result_bytes,
            store: self.store,
            clock: self.clock,
            listeners,
            namespace,
            policies: self.policies,
            waiters,
            sealer: self.sealer,
            sites: Default::default(),
            in_flight: Default::default(),
            max_in_flight: self.max_in_flight,
            default_config: Arc::new(OperationConfig::new(DEFAULT_NAME, settings)),
        }));
        engine.0.sweeper.keep_running();
        if self.sweeps {
            engine.0.monitor.keep_running();
        }
        Ok(engine)
    }
}
