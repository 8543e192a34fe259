//! The store in this process's memory.

mod entry;

use std::hash::BuildHasher;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::{DefaultHashBuilder, HashTable};
use parking_lot::Mutex;

use self::entry::Entry;
use super::bounds::Bounds;
use super::contract::{Durability, Page, Scan, Store};
use super::op::{Action, Effect, Op, Reply, Write};
use crate::base::{BoxFuture, Clock, StoreError, SystemClock, Timestamp};

/// Many small tables keep each resize and each sweep short.
const SHARDS: usize = 256;
const DEFAULT_BOUNDS: Bounds = Bounds { entries: usize::MAX, bytes: 1 << 30 };

/// Records in this process's memory, for tests and for work that need not survive a restart.
///
/// It holds 1 GiB unless told otherwise. When it is full it refuses new keys; it never evicts a live record, and it
/// always takes the result of a key that it has admitted.
#[derive(derive_more::Debug)]
#[debug("MemoryStore({entries:?} entries)")]
pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    hasher: DefaultHashBuilder,
    clock: Box<dyn Clock>,
    bounds: Bounds,
    entries: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct Shard {
    table: HashTable<Entry>,
    /// Nothing in the table expires earlier, so most sweeps pass it by.
    first_expiry: Timestamp,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            hasher: DefaultHashBuilder::default(),
            clock: Box::new(SystemClock),
            bounds: DEFAULT_BOUNDS,
            entries: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
        }
    }

    /// A store from `memory://`, which takes `max_entries` and `max_bytes`.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        Ok(Self { bounds: DEFAULT_BOUNDS.with_url(url)?, ..Self::new() })
    }

    /// Sets how many records and bytes it holds before it refuses new keys.
    pub fn with_bounds(self, entries: usize, bytes: usize) -> Self {
        Self { bounds: Bounds { entries, bytes }, ..self }
    }

    /// Sets the clock that leases and expiry follow.
    pub fn with_clock(self, clock: impl Clock) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    fn apply_one(&self, op: &Op) -> Reply {
        loop {
            match self.try_apply(op) {
                Reply::Full if self.drop_expired(1) > 0 => {}
                reply => return reply,
            }
        }
    }

    fn try_apply(&self, op: &Op) -> Reply {
        let hash = self.hasher.hash_one(op.id);
        let mut guard = self.shards[op.id.spread() as usize % SHARDS].lock();
        let Shard { table, first_expiry } = &mut *guard;
        let now = self.clock.now();
        let slot = table.find_entry(hash, |entry| entry.is(hash, &op.id)).ok();
        let mut make = |write: &Write, head: &[u8]| {
            let entry = Entry::new(hash, &op.id, write, head, now);
            *first_expiry = entry.expires_at.min(*first_expiry);
            self.bytes.fetch_add(entry.size(), Relaxed);
            entry
        };
        match (op.action.effect(slot.as_ref().map(|slot| slot.get().stamp()), now), slot) {
            (Effect::Answer(reply), _) => return reply,
            (Effect::Show, Some(slot)) => return Reply::Found(slot.get().record(now)),
            (Effect::Delete, Some(slot)) => self.discount(&slot.remove().0),
            (Effect::Put(write) | Effect::Amend(write), Some(mut slot)) => {
                let stored = slot.get().head();
                let keeps_head = matches!(op.action, Action::Update(_)) && write.head.len() <= stored.len();
                let entry = make(write, if keeps_head { stored } else { &write.head });
                self.bytes.fetch_sub(std::mem::replace(slot.get_mut(), entry).size(), Relaxed);
            }
            (Effect::Put(write), None) => {
                if !self.reserve_entry() {
                    return Reply::Full;
                }
                table.insert_unique(hash, make(write, &write.head), |entry| entry.hash);
            }
            (Effect::Show | Effect::Delete | Effect::Amend(_), None) => return Reply::Refused,
        }
        Reply::Applied
    }

    fn reserve_entry(&self) -> bool {
        let one_more = |entries| (entries < self.bounds.entries).then_some(entries + 1);
        self.bytes.load(Relaxed) < self.bounds.bytes
            && self.entries.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    fn discount(&self, entry: &Entry) {
        self.entries.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(entry.size(), Relaxed);
    }

    /// Clears whole shards of their expired records until `enough` have gone.
    fn drop_expired(&self, enough: usize) -> usize {
        let now = self.clock.now();
        let start = rand::random_range(0..SHARDS);
        let mut dropped = 0;
        for shard in self.shards[start..].iter().chain(&self.shards[..start]) {
            let Shard { table, first_expiry } = &mut *shard.lock();
            if *first_expiry > now {
                continue;
            }
            *first_expiry = Timestamp(i64::MAX);
            table.retain(|entry| {
                let live = entry.expires_at > now;
                if live {
                    *first_expiry = entry.expires_at.min(*first_expiry);
                } else {
                    self.discount(entry);
                    dropped += 1;
                }
                live
            });
            table.shrink_to(table.len() * 4, |entry| entry.hash);
            if dropped >= enough {
                break;
            }
        }
        dropped
    }

    /// A page is made of whole shards, and the cursor is the next shard's number.
    fn page(&self, scan: &Scan) -> Page {
        let first = scan.cursor.as_deref().and_then(<[u8]>::first).map_or(0, |shard| usize::from(*shard));
        let now = self.clock.now();
        let mut records = Vec::new();
        for (number, shard) in self.shards.iter().enumerate().skip(first) {
            if records.len() >= scan.limit.max(1) {
                return Page { records, next: Some(vec![number as u8]) };
            }
            let shard = shard.lock();
            let live = shard.table.iter().filter(|entry| entry.expires_at > now);
            let wanted = live.filter(|entry| {
                let version = entry.stamp().version;
                entry.id().0.starts_with(&scan.prefix)
                    && !(scan.lapsed_only && (version.done || version.lease_until > now))
            });
            records.extend(wanted.map(|entry| (entry.id(), entry.record(now))));
        }
        Page { records, next: None }
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move { Ok(ops.iter().map(|op| self.apply_one(op)).collect()) })
    }

    fn apply_now(&self, op: &Op) -> Option<Reply> {
        Some(self.apply_one(op))
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(async move { Ok(self.page(scan)) })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move { Ok(self.drop_expired(limit)) })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        let detail = "records are in this process's memory, and a restart forgets them".into();
        Box::pin(async move { Ok(Durability { durable: false, detail }) })
    }

    fn is_volatile(&self) -> bool {
        true
    }

    fn location(&self) -> String {
        "memory://".into()
    }
}
