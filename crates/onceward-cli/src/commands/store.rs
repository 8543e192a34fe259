//! Opening the store that some other process works on.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use onceward::Engine;
use onceward_proxy::Config;
use onceward_sql::SqliteStore;
use onceward_stores::Kind;

/// An engine on a store that exists, with no background sweeper.
pub(super) async fn open_engine(config: &Config) -> anyhow::Result<Engine> {
    if let Some(file) = absent_sqlite_store(config).await? {
        bail!(
            "there is no store at {}; give the application's own with --store or --config, or make one with \
             `onceward migrate`",
            file.display()
        );
    }
    Ok(config.open_engine().await?.sweeps(false).build()?)
}

/// The family of the configured store, unless no other process can reach it.
pub(super) fn persistent_kind(config: &Config) -> anyhow::Result<Kind> {
    let kind = Kind::of(config.store_url()).context("store")?;
    ensure!(
        kind != Kind::Memory,
        "memory:// keeps its records inside the one process that opened it, where no command can reach them, and \
         a restart forgets them; use sqlite://, postgres://, mysql:// or redis://"
    );
    Ok(kind)
}

/// The SQLite file, if opening the store would make it, or make the store's table in it.
pub(super) async fn absent_sqlite_store(config: &Config) -> anyhow::Result<Option<PathBuf>> {
    persistent_kind(config)?;
    SqliteStore::would_create(config.store_url()).await.context("store")
}

/// Where a command looked, since a wrong store or namespace looks just like an empty one.
pub(super) fn place(engine: &Engine, config: &Config) -> String {
    format!("in the namespace {:?} of {}", config.namespace(), engine.store().location())
}
