//! Builds an engine from the config: its store, policies, cache and encryption keys.

use anyhow::{Context, bail};
use onceward::store::Store;
use onceward::{Engine, EngineBuilder, Keyring};

use crate::config::Config;

/// There is no flag for it, since other users can read a process's arguments.
const KEYS_VARIABLE: &str = "ONCEWARD_ENCRYPTION_KEYS";

impl Config {
    /// Opens the configured store, and returns a builder for an engine on it.
    pub async fn open_engine(&self) -> anyhow::Result<EngineBuilder> {
        self.engine_on(onceward_stores::open(self.store_url()).await.context("store")?).await
    }

    /// Whether encryption keys are given, in a file or in `ONCEWARD_ENCRYPTION_KEYS`.
    pub fn encrypts(&self) -> bool {
        std::env::var_os(KEYS_VARIABLE).is_some() || self.encryption_key_file.is_some()
    }

    pub(crate) async fn engine_on(&self, store: impl Store) -> anyhow::Result<EngineBuilder> {
        let mut engine = Engine::builder(store).namespace(self.namespace()).policies(self.policies());
        if let Some(url) = &self.cache {
            engine = engine.cache(onceward_stores::open_cache(url).await.context("cache")?);
        }
        if let Some(max) = self.max_in_flight {
            engine = engine.max_in_flight(max);
        }
        // An empty variable is an error, not "off": a secret that failed to load must not turn encryption off.
        Ok(match (std::env::var_os(KEYS_VARIABLE), &self.encryption_key_file) {
            (Some(_), Some(_)) => bail!("both {KEYS_VARIABLE} and encryption_key_file are set; keep one"),
            (Some(_), None) => engine.encryption(Keyring::from_env(KEYS_VARIABLE).context(KEYS_VARIABLE)?),
            (None, Some(path)) => engine.encryption(Keyring::from_file(path)?),
            (None, None) => engine,
        })
    }
}
