//! What operators do: find keys, and settle those whose outcome is unknown.
//!
//! Each change takes the [`KeyInfo`] that was read, and is made only if the record has not changed since. Cancelling
//! one leaves it made or not made; read the key again.

mod info;

use std::time::Duration;

pub use self::info::{KeyInfo, KeyKind, KeyState};
use crate::base::Timestamp;
use crate::format::{Entry, Head, OPERATION, REOPENED, Stored};
use crate::run::is_marker;
use crate::runtime::{Engine, STORE_TIMEOUT, with_timeout};
pub use crate::runtime::{Unhealthy, trial_write};
use crate::store::{Action, Bytes, FOREVER, Op, Owner, RecordId, Reply, Scan, Store, StoreError, Write};

const SCAN_TIMEOUT: Duration = Duration::from_secs(30);
const RECORDS_PER_SCAN: usize = 1000;

/// An operator's calls on an engine's namespace, from [`Engine::admin`].
#[derive(Clone, Copy, Debug)]
pub struct Admin<'a>(&'a Engine);

/// Selects keys. What is unset selects all, except that released keys are found only by their key or state.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only this key, in any operation and scope.
    pub key: Option<String>,
    /// Only keys in this state.
    pub state: Option<KeyState>,
    /// Only keys claimed at or after this time.
    pub since: Option<Timestamp>,
    /// Only keys claimed before this time.
    pub until: Option<Timestamp>,
}

/// A part of a listing.
#[derive(Clone, Debug, Default)]
pub struct KeyPage {
    /// The keys, in no set order.
    pub keys: Vec<KeyInfo>,
    /// The cursor of the next page, unless this is the last.
    pub next: Option<Vec<u8>>,
}

/// A change that was not made.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AdminError {
    /// The key's state does not allow it.
    #[error("the key is {}; {remedy}", state.name())]
    WrongState {
        /// The state that it is in.
        state: KeyState,
        /// What can be done in its place.
        remedy: &'static str,
    },
    /// The key has no step of that name whose outcome is unknown.
    #[error("the key has no open step {0:?}")]
    NoSuchStep(String),
    /// The record was written after it was read.
    #[error("the record has changed since it was read; look at it again")]
    Changed,
    /// The store or the cache failed. The change may have been made.
    #[error("the store failed: {0}")]
    Store(#[from] StoreError),
}

impl Engine {
    /// The calls for operators.
    pub fn admin(&self) -> Admin<'_> {
        Admin(self)
    }
}

impl Admin<'_> {
    /// Checks that the store answers.
    pub async fn ping(self) -> Result<(), StoreError> {
        self.send(RecordId([0; 32]), Action::Read).await.map(drop)
    }

    /// Checks, within 4 seconds, that new keys can be served: the store is fit, has its records, and takes a trial write.
    pub async fn health(self) -> Result<(), Unhealthy> {
        self.0.0.monitor.health().await
    }

    /// Accepts that the store has lost records, so that **their retries run again**. Every engine of the namespace
    /// that refuses keyed calls because of that loss resumes within seconds. A later loss is noticed anew.
    pub async fn accept_loss(self) -> Result<(), StoreError> {
        self.0.0.monitor.accept_loss().await
    }

    /// About `limit` keys, from `cursor` on. A page is short only if it is the last.
    pub async fn list(
        self,
        filter: &Filter,
        cursor: Option<Vec<u8>>,
        limit: usize,
    ) -> Result<KeyPage, StoreError> {
        let namespace = &self.0.0.namespace;
        let prefix = filter
            .key
            .as_ref()
            .map_or_else(|| namespace.prefix().into(), |key| namespace.key_prefix(key).into());
        let mut scan = Scan { prefix, lapsed_only: filter.state == Some(KeyState::Unknown), cursor, limit };
        let (mut keys, mut seen) = (Vec::new(), hashbrown::HashSet::new());
        loop {
            // A filter that the store can't apply would otherwise crawl once the page is nearly full.
            let passed_over = seen.len() - keys.len();
            scan.limit = limit.saturating_sub(keys.len()).max(passed_over).clamp(1, RECORDS_PER_SCAN);
            let page = with_timeout(SCAN_TIMEOUT, self.0.0.store.scan(&scan)).await?;
            let fresh =
                page.records.into_iter().filter(|(id, record)| seen.insert(*id) && !is_marker(record));
            keys.extend(
                fresh.map(|(id, record)| KeyInfo::new(id, record)).filter(|info| filter.selects(info)),
            );
            scan.cursor = page.next;
            if scan.cursor.is_none() || keys.len() >= limit {
                return Ok(KeyPage { keys, next: scan.cursor });
            }
            if seen.len() > keys.len() + RECORDS_PER_SCAN * 2 {
                seen = keys.iter().map(|info| info.id).collect();
            }
        }
    }

    /// The records of this key, in any operation and scope. It gives about a thousand at most.
    pub async fn find(self, key: &str) -> Result<Vec<KeyInfo>, StoreError> {
        Ok(self
            .list(&Filter { key: Some(key.into()), ..Filter::default() }, None, RECORDS_PER_SCAN)
            .await?
            .keys)
    }

    /// Whether it is the record of this caller or consumer group; an empty `scope` stands for none. A record holds
    /// only a digest of its scope, so a scope can be tested but not listed.
    pub fn is_in_scope(self, info: &KeyInfo, scope: &[u8]) -> bool {
        self.0.0.namespace.record_id(&info.operation, scope, &info.key) == info.id
    }

    /// The record with this id, if it is in the engine's namespace.
    pub async fn get(self, id: RecordId) -> Result<Option<KeyInfo>, StoreError> {
        if !id.0.starts_with(self.0.0.namespace.prefix()) {
            return Ok(None);
        }
        match self.send(id, Action::Read).await? {
            Reply::Found(record) if !is_marker(&record) => Ok(Some(KeyInfo::new(id, record))),
            _ => Ok(None),
        }
    }

    /// How many keys are unknown.
    pub async fn count_unknown(self) -> Result<usize, StoreError> {
        let filter = Filter { state: Some(KeyState::Unknown), ..Filter::default() };
        let (mut count, mut cursor) = (0, None);
        loop {
            let page = self.list(&filter, cursor, RECORDS_PER_SCAN).await?;
            (count, cursor) = (count + page.keys.len(), page.next);
            if cursor.is_none() {
                return Ok(count);
            }
        }
    }

    /// Settles an unknown key: it did not happen, so a retry runs as the next attempt. Its finished steps stay finished.
    pub async fn release(self, info: &KeyInfo) -> Result<(), AdminError> {
        require_unknown(info)?;
        if info.unreadable.is_some() {
            return self.delete(info).await;
        }
        let names = info.open_steps.iter().map(String::as_str).chain([OPERATION]);
        self.reopen(info, names.map(|name| Entry::Failed { name }), true).await
    }

    /// Settles an unknown key: it happened, and for `ttl` retries get `result`. For a function that is
    /// [`Stored::Value`] of what its codec would give.
    pub async fn resolve(self, info: &KeyInfo, result: &Stored, ttl: Duration) -> Result<(), AdminError> {
        require_unknown(info)?;
        let sealed = self.0.0.sealer.seal(&info.id, OPERATION, result);
        self.replace(
            info,
            Write::done(info.head.clone(), sealed, ttl.clamp(Duration::from_millis(1), FOREVER)),
        )
        .await
    }

    /// Settles one open step of an unknown key: it happened, with `result`. Once no step is open, a retry goes on
    /// with the steps that are left.
    pub async fn resolve_step(self, info: &KeyInfo, name: &str, result: &Stored) -> Result<(), AdminError> {
        require_unknown(info)?;
        if !info.open_steps.iter().any(|open| open == name) {
            return Err(AdminError::NoSuchStep(name.into()));
        }
        let result = &self.0.0.sealer.seal(&info.id, name, result);
        self.reopen(info, [Entry::Finished { name, result }], info.open_steps.len() == 1).await
    }

    /// Drops a done, failed or released key and its cached copy, so that a retry runs again as attempt 1. A copy in
    /// another process's memory lives on for up to a minute.
    pub async fn forget(self, info: &KeyInfo) -> Result<(), AdminError> {
        let remedy = match info.state {
            KeyState::Done | KeyState::Failed | KeyState::Released => None,
            KeyState::Running => Some("wait until it ends"),
            KeyState::Unknown => Some("release or resolve it"),
        };
        if let Some(remedy) = remedy {
            return Err(AdminError::WrongState { state: info.state, remedy });
        }
        // First, so that a cache that is down leaves a record to try again with; then again, for a copy made between.
        self.drop_copy(info).await?;
        self.delete(info).await?;
        Ok(self.drop_copy(info).await?)
    }

    /// Deletes all expired records of every namespace, in short batches, and says how many. `progress` is told the
    /// count so far.
    pub async fn sweep(self, mut progress: impl FnMut(usize)) -> Result<usize, StoreError> {
        let mut total = 0;
        loop {
            let (swept, more) = self.0.0.sweeper.sweep_once().await?;
            total += swept;
            progress(total);
            if !more {
                return Ok(total);
            }
        }
    }

    async fn drop_copy(self, info: &KeyInfo) -> Result<(), StoreError> {
        match &self.0.0.cache {
            Some(cache) => cache.remove(&info.id).await,
            None => Ok(()),
        }
    }

    async fn reopen(
        self,
        info: &KeyInfo,
        entries: impl IntoIterator<Item = Entry<'_>>,
        is_settled: bool,
    ) -> Result<(), AdminError> {
        // Encoded anew, since an earlier format lacks some kinds of entry.
        let mut head = Head::decode(&info.head).map_err(|_| AdminError::Changed)?.encode().to_vec();
        entries.into_iter().for_each(|entry| entry.append_to(&mut head));
        let write = Write::done(head.into(), Bytes::from_static(REOPENED), info.time_left());
        self.replace(info, Write { result: write.result.filter(|_| is_settled), ..write }).await
    }

    /// Takes the record over and releases it. Should that stop halfway, the key is unknown, which is safe.
    async fn delete(self, info: &KeyInfo) -> Result<(), AdminError> {
        let (owner, head) = (Owner::random(), info.head.clone());
        self.replace(info, Write { owner, head, result: None, lease: STORE_TIMEOUT, keep: info.time_left() })
            .await?;
        applied(self.send(info.id, Action::Release(owner)).await?)
    }

    async fn replace(self, info: &KeyInfo, write: Write) -> Result<(), AdminError> {
        applied(self.send(info.id, Action::TakeOver(info.version, write)).await?)
    }

    async fn send(self, id: RecordId, action: Action) -> Result<Reply, StoreError> {
        with_timeout(STORE_TIMEOUT, self.0.0.batcher.send(&Op { id, action })).await
    }
}

impl Filter {
    fn selects(&self, info: &KeyInfo) -> bool {
        self.key.as_ref().is_none_or(|key| *key == info.key || info.unreadable.is_some())
            && self
                .state
                .map_or(self.key.is_some() || info.state != KeyState::Released, |state| state == info.state)
            && self.since.is_none_or(|since| info.claimed_at >= since)
            && self.until.is_none_or(|until| info.claimed_at < until)
    }
}

impl KeyInfo {
    fn time_left(&self) -> Duration {
        self.expires_at.since(self.read_at).clamp(Duration::from_millis(1), FOREVER)
    }
}

fn require_unknown(info: &KeyInfo) -> Result<(), AdminError> {
    let remedy = match info.state {
        KeyState::Unknown => return Ok(()),
        KeyState::Running => "wait until it ends or its lease lapses",
        KeyState::Done | KeyState::Failed | KeyState::Released => {
            "only an unknown key can be settled; `forget` drops this one"
        }
    };
    Err(AdminError::WrongState { state: info.state, remedy })
}

fn applied(reply: Reply) -> Result<(), AdminError> {
    if reply == Reply::Applied { Ok(()) } else { Err(AdminError::Changed) }
}
