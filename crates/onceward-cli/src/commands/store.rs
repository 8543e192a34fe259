//! Opening the store that some other process works on.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use onceward::Engine;
use onceward_proxy::Config;
use onceward_sql::SqlStore;
use onceward_sql::sqlx::sqlite::SqliteConnectOptions;
use onceward_sql::sqlx::{self, ConnectOptions, Connection};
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
    let url = config.store_url().trim();
    let Some((_, rest)) = url.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("sqlite"))
    else {
        return Ok(None);
    };
    SqlStore::ddl(url).context("store")?;
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    let options: SqliteConnectOptions = format!("sqlite:{place}").parse().context("store")?;
    let name = options.get_filename();
    // What names no file is refused on opening, with the reason.
    if name.as_os_str().is_empty() || name.to_string_lossy().starts_with("file:") || name.is_dir() {
        return Ok(None);
    }
    let file = std::path::absolute(name)?;
    let table = query.split('&').rev().find_map(|pair| pair.strip_prefix("table="));
    let exists = file.try_exists().with_context(|| file.display().to_string())?
        && has_table(&options, table.unwrap_or("onceward_records"))
            .await
            .with_context(|| format!("can't read {}", file.display()))?;
    Ok((!exists).then_some(file))
}

async fn has_table(options: &SqliteConnectOptions, table: &str) -> sqlx::Result<bool> {
    let mut connection = options.connect().await?;
    let query = sqlx::query("SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE").bind(table);
    let found = query.fetch_optional(&mut connection).await;
    connection.close().await?;
    Ok(found?.is_some())
}

/// Where a command looked, since a wrong store or namespace looks just like an empty one.
pub(super) fn place(engine: &Engine, config: &Config) -> String {
    format!("in the namespace {:?} of {}", config.namespace(), engine.store().location())
}
