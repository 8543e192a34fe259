//! From the config to an engine.

use anyhow::{Context, bail};
use onceward::store::Store;
use onceward::{Engine, EngineBuilder, Keyring};

use crate::config::Config;

/// There is no flag for it, since other users can read a process's arguments.
const KEYS_VARIABLE: &str = "ONCEWARD_ENCRYPTION_KEYS";

/// Opens the configured store, and sets an engine up on it.
pub async fn open_engine(config: &Config) -> anyhow::Result<EngineBuilder> {
    engine_on(onceward_stores::open(config.store_url()).await.context("store")?, config).await
}

pub fn encrypts(config: &Config) -> bool {
    std::env::var_os(KEYS_VARIABLE).is_some() || config.encryption_key_file.is_some()
}

pub async fn engine_on(store: impl Store, config: &Config) -> anyhow::Result<EngineBuilder> {
    let mut engine = Engine::builder(store).namespace(config.namespace()).policies(config.policies());
    if let Some(url) = &config.cache {
        engine = engine.cache(onceward_stores::open_cache(url).await.context("cache")?);
    }
    if let Some(most) = config.max_in_flight {
        engine = engine.max_in_flight(most);
    }
    // An empty variable is an error, not "off": a secret that failed to load must not turn encryption off.
    Ok(match (std::env::var_os(KEYS_VARIABLE), &config.encryption_key_file) {
        (Some(_), Some(_)) => bail!("both {KEYS_VARIABLE} and encryption_key_file are set; keep one"),
        (Some(_), None) => engine.encryption(Keyring::from_env(KEYS_VARIABLE).context(KEYS_VARIABLE)?),
        (None, Some(path)) => engine.encryption(Keyring::from_file(path)?),
        (None, None) => engine,
    })
}
