//! Tracks the key spaces in use beside a layer's own, so that a change of `scope` or `operation` runs no key twice.
//!
//! Each layer registers its table of routes in a note in the store, and renews the entry while it serves. An entry lasts
//! as long as the records that it may have made. Where another entry gives a path another key space, the engine looks
//! there too.

mod table;

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use http::request::Parts;
use onceward::admin::Filter;
use onceward::store::StoreError;
use onceward::{Engine, Timestamp};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

pub(crate) use self::table::{OtherTable, ScopeKind, Space, Table, source_tag};
use crate::wire::original_uri;

const REFRESH_AFTER: Duration = Duration::from_secs(60);
/// An entry is made to last this much longer than it must, so that most refreshes only read.
const RENEWAL_MARGIN: Duration = Duration::from_secs(2 * 3600);
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(4);
/// It is short, because the request that refreshes has yet to make its claim.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_NAMES: usize = 4096;
const MAX_ENTRIES: usize = 256;

/// The route that a request has matched in actix-web. axum has a type of its own for that.
#[derive(Clone)]
pub(crate) struct MatchedRoute(pub(crate) String);

/// A note is a JSON list of these, oldest first. It is a storage format.
#[derive(Serialize, Deserialize)]
struct Entry {
    table: Table,
    /// In milliseconds.
    until: i64,
}

pub(crate) type Others = Arc<[OtherTable]>;

pub(crate) struct KeySpaces {
    engine: Engine,
    pub(crate) table: Table,
    retention: Duration,
    /// Whether the layer sees all requests of its namespace, as the proxy's does.
    is_only_layer: bool,
    known: RwLock<HashMap<String, (Instant, Others)>>,
}

impl KeySpaces {
    pub(crate) fn new(engine: &Engine, table: Table, retention: Duration, is_only_layer: bool) -> Self {
        Self { engine: engine.clone(), table, retention, is_only_layer, known: RwLock::default() }
    }

    /// The other tables that have served this request's path, if there are any.
    pub(crate) async fn others(&self, request: &Parts) -> Result<Option<Others>, StoreError> {
        let name = &self.note_name(request);
        if let Some((read_at, others)) = self.known.read().get(name)
            && read_at.elapsed() < REFRESH_AFTER
        {
            return Ok((!others.is_empty()).then(|| others.clone()));
        }
        Box::pin(self.refresh(name)).await.map(|others| (!others.is_empty()).then_some(others))
    }

    /// An application may have several layers, each with a table for all paths. Only the framework's route, or else
    /// the start of the path, tells which of them a layer took over from.
    fn note_name(&self, request: &Parts) -> String {
        if self.is_only_layer {
            return String::new();
        }
        let path = original_uri(request).path();
        let matched = request.extensions.get::<MatchedRoute>().map(|matched| &*matched.0);
        #[cfg(feature = "axum")]
        let matched = matched.or(request.extensions.get().map(axum::extract::MatchedPath::as_str));
        let route =
            matched.unwrap_or_else(|| path.match_indices('/').nth(1).map_or(path, |(end, _)| &path[..end]));
        let mut name = String::with_capacity(route.len() + 8);
        // The names of variables are left out, since a deploy may rename them.
        name.extend([request.method.as_str(), " "].into_iter().chain(route.split(['{', '}']).step_by(2)));
        name
    }

    async fn refresh(&self, name: &str) -> Result<Others, StoreError> {
        // Other requests go on meanwhile with what is known, and so does this one if the store is down.
        let stale = self.known.write().get_mut(name).map(|(read_at, others)| {
            *read_at = Instant::now();
            others.clone()
        });
        let limit = if stale.is_some() { REFRESH_TIMEOUT } else { FIRST_READ_TIMEOUT };
        let late = |_| Err(StoreError::uncertain(format!("no answer within {limit:?}")));
        timeout(limit, self.enter(name)).await.unwrap_or_else(late).or_else(|error| stale.ok_or(error))
    }

    /// The other tables, for a namespace's only layer. Its own is entered by its first keyed request, so that an
    /// instance that never serves leaves no trace.
    pub(crate) async fn start(&self, dry_run: bool) -> Result<Others, StoreError> {
        let mut entries = Vec::new();
        let read = |stored: Option<&[u8]>, now| {
            entries = live_entries(stored, now);
            None
        };
        self.engine.update_note("key spaces ", read).await?;
        if entries.is_empty()
            && !dry_run
            && let Some(table) = self.unnoted_table().await?
        {
            entries = self.renew("", &table).await?;
        }
        Ok(self.others_among(entries))
    }

    /// Format 1 kept no notes. A sample of its records shows if this table has given their paths a new key space.
    async fn unnoted_table(&self) -> Result<Option<Table>, StoreError> {
        let (plain, own, admin) =
            (Table::plain(), OtherTable::new(self.table.clone(), false), self.engine.admin());
        if self.table == plain {
            return Ok(None);
        }
        let has_moved = |info: &onceward::admin::KeyInfo| {
            let path = info.route.split_once(' ').map_or("", |(_, path)| path);
            let was_plain = info.operation == Space::plain().operation && admin.is_in_scope(info, b"");
            was_plain && own.space_of(path).is_some_and(|space| *space != Space::plain())
        };
        Ok(admin.list(&Filter::default(), None, 1000).await?.keys.iter().any(has_moved).then_some(plain))
    }

    /// Enters or renews the layer's table, and gives the others.
    async fn enter(&self, name: &str) -> Result<Others, StoreError> {
        let others = self.others_among(self.renew(name, &self.table).await?);
        let mut known = self.known.write();
        if known.len() >= MAX_NAMES {
            known.clear();
        }
        known.insert(name.into(), (Instant::now(), others.clone()));
        Ok(others)
    }

    async fn renew(&self, name: &str, table: &Table) -> Result<Vec<Entry>, StoreError> {
        let (mut entries, mut was_entered) = (Vec::new(), false);
        let renew = |stored: Option<&[u8]>, now: Timestamp| {
            let (needed, until) =
                ((now + self.retention + RENEWAL_MARGIN / 2).0, (now + self.retention + RENEWAL_MARGIN).0);
            entries = live_entries(stored, now);
            let own = entries.iter_mut().find(|entry| entry.table == *table);
            was_entered = own.is_some();
            match own {
                Some(own) if own.until >= needed => return None,
                Some(own) => own.until = until,
                None => entries.push(Entry { table: table.clone(), until }),
            }
            entries.drain(..entries.len().saturating_sub(MAX_ENTRIES));
            let last = entries.iter().map(|entry| entry.until).max()?;
            Some((serde_json::to_vec(&entries).ok()?.into(), Timestamp(last).since(now)))
        };
        let written = self.engine.update_note(&format!("key spaces {name}"), renew).await;
        // A store that takes no writes can still replay, and an entry has days to spare.
        if !was_entered {
            written?;
        }
        Ok(entries)
    }

    fn others_among(&self, entries: Vec<Entry>) -> Others {
        let own = entries.iter().position(|entry| entry.table == self.table).unwrap_or(entries.len());
        let others = entries.into_iter().enumerate().filter(|(index, _)| *index != own);
        others.map(|(index, entry)| OtherTable::new(entry.table, index < own)).collect()
    }
}

fn live_entries(stored: Option<&[u8]>, now: Timestamp) -> Vec<Entry> {
    let entries =
        stored.map_or(Ok(Vec::new()), serde_json::from_slice::<Vec<Entry>>).unwrap_or_else(|error| {
            tracing::error!(%error, "the note of key spaces can't be read, and is started anew");
            Vec::new()
        });
    entries.into_iter().filter(|entry| entry.until > now.0).collect()
}
