//! Tries the store, the cache and the upstream, and leaves no record or file behind.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use onceward::admin::trial_write;
use onceward::store::{Bytes, Owner, RecordId, Store, StoreError};
use onceward_sql::SqliteStore;

use super::Status;
use crate::commands::store::absent_sqlite_store;
use onceward_proxy::Upstream;
use onceward_proxy::config::Config;

const PATIENCE: Duration = Duration::from_secs(10);
const MARK: Bytes = Bytes::from_static(b"onceward check");

type Outcome = anyhow::Result<(Status, String)>;

/// What became of the store, and of its durability.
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

/// A store in a folder of its own shows whether the real one could be made on that file system.
async fn try_beside(file: &Path) -> anyhow::Result<((Status, String), Outcome)> {
    let parent = file.parent().filter(|parent| parent.is_dir()).context("its folder does not exist")?;
    let folder = tempfile::tempdir_in(parent)?;
    let store = SqliteStore::open_path(folder.path().join("check.db")).await?;
    trial_write(&store).await?;
    let detail = format!("there is no store at {} yet; the proxy will make an empty one", file.display());
    Ok(((Status::Warning, detail), durability(&store).await))
}

async fn durability(store: &impl Store) -> Outcome {
    let durability = in_time(store.durability()).await?;
    Ok(if durability.durable {
        (Status::Ok, durability.detail)
    } else {
        (Status::Warning, format!("{}; a key that is lost can run again", durability.detail))
    })
}

pub(super) async fn cache(config: &Config) -> Outcome {
    let Some(url) = &config.cache else { return Ok((Status::Skipped, "none is set".into())) };
    let (cache, id) = (onceward_stores::open_cache(url).await?, unused_id());
    in_time(cache.put(id, MARK, PATIENCE * 3)).await?;
    let copy = in_time(cache.get(id)).await?;
    in_time(cache.remove(id)).await?;
    ensure!(copy == Some(MARK), "it did not give a trial copy back");
    Ok((Status::Ok, "it keeps copies and gives them back".into()))
}

pub(super) async fn upstream(config: &Config) -> Outcome {
    let Some(url) = &config.upstream else { return Ok((Status::Skipped, "none is set".into())) };
    let upstream = Upstream::new(url)?;
    upstream.probe().await.with_context(|| format!("{upstream} can't be reached"))?;
    Ok((Status::Ok, format!("{upstream} takes connections")))
}

/// Its start is no namespace's, so no listing or gauge shows it.
fn unused_id() -> RecordId {
    let mut id = [0; 32];
    id[16..].copy_from_slice(&Owner::random().0);
    RecordId(id)
}

async fn in_time<T>(call: impl Future<Output = Result<T, StoreError>>) -> anyhow::Result<T> {
    let late = || format!("no answer within {PATIENCE:?}");
    Ok(tokio::time::timeout(PATIENCE, call).await.ok().with_context(late)??)
}
