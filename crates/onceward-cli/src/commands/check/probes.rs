//! Tries the store, the cache and the upstream, and leaves no record or file behind.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use onceward::admin::trial_write;
use onceward::store::{Bytes, Owner, RecordId, Store, StoreError};
use onceward_proxy::Config;
use onceward_sql::SqliteStore;
use serde::Serialize;

use crate::commands::store::absent_sqlite_store;

const TIMEOUT: Duration = Duration::from_secs(10);
const TRIAL_VALUE: Bytes = Bytes::from_static(b"onceward check");

pub(super) type Outcome = anyhow::Result<(Status, String)>;

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) name: &'static str,
    pub(super) status: Status,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Status {
    Ok,
    /// The proxy accepts it, and its operator should know.
    Warning,
    Skipped,
    Failed,
}

impl Finding {
    pub(super) fn new(name: &'static str, outcome: Outcome) -> Self {
        let (status, detail) =
            outcome.unwrap_or_else(|error| (Status::Failed, crate::exit::describe(&error)));
        Self { name, status, detail }
    }

    pub(super) fn row(&self) -> Vec<String> {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Skipped => "skipped",
            Status::Failed => "FAILED",
        };
        vec![status.into(), self.name.into(), self.detail.clone()]
    }
}

/// Returns the outcomes of the store check and of the durability check.
pub(super) async fn store(config: &Config) -> (Outcome, Outcome) {
    let tried = async {
        match absent_sqlite_store(config).await? {
            Some(file) => try_beside(&file).await.with_context(|| format!("can't make {}", file.display())),
            None => {
                let store = onceward_stores::open(config.store_url()).await?;
                trial_write(&store).await.with_context(|| store.location())?;
                Ok(((Status::Ok, format!("{} takes writes", store.location())), durability(&store).await))
            }
        }
    };
    match tried.await {
        Ok((found, durability)) => (Ok(found), durability),
        Err(error) => (Err(error), Ok((Status::Skipped, "the store has failed".into()))),
    }
}

/// Makes a temporary store next to `file`, to learn whether the real one could be made on that file system.
async fn try_beside(file: &Path) -> anyhow::Result<((Status, String), Outcome)> {
    let parent = file.parent().filter(|parent| parent.is_dir()).context("its folder does not exist")?;
    let folder = tempfile::tempdir_in(parent)?;
    let store = SqliteStore::open_path(folder.path().join("check.db")).await?;
    trial_write(&store).await?;
    let detail = format!("there is no store at {} yet; the proxy will make an empty one", file.display());
    Ok(((Status::Warning, detail), durability(&store).await))
}

async fn durability(store: &impl Store) -> Outcome {
    let durability = with_timeout(store.durability()).await?;
    Ok(if durability.durable {
        (Status::Ok, durability.detail)
    } else {
        (Status::Warning, format!("{}; a key that is lost can run again", durability.detail))
    })
}

pub(super) async fn cache(config: &Config) -> Outcome {
    let Some(url) = &config.cache else { return Ok((Status::Skipped, "none is set".into())) };
    let (cache, id) = (onceward_stores::open_cache(url).await?, unused_id());
    with_timeout(cache.put(id, TRIAL_VALUE, TIMEOUT * 3)).await?;
    let copy = with_timeout(cache.get(id)).await?;
    with_timeout(cache.remove(id)).await?;
    ensure!(copy == Some(TRIAL_VALUE), "it did not give a trial copy back");
    Ok((Status::Ok, "it keeps copies and gives them back".into()))
}

pub(super) async fn upstream(config: &Config) -> Outcome {
    let Some(url) = &config.upstream else { return Ok((Status::Skipped, "none is set".into())) };
    Ok((Status::Ok, format!("{} takes connections", onceward_proxy::probe_upstream(url).await?)))
}

/// Its prefix belongs to no namespace, so no listing or gauge shows it.
fn unused_id() -> RecordId {
    let mut id = [0; 32];
    id[16..].copy_from_slice(&Owner::random().0);
    RecordId(id)
}

async fn with_timeout<T>(call: impl Future<Output = Result<T, StoreError>>) -> anyhow::Result<T> {
    let late = || format!("no answer within {TIMEOUT:?}");
    Ok(tokio::time::timeout(TIMEOUT, call).await.ok().with_context(late)??)
}
