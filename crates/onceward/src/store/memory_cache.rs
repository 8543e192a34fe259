//! The in-process response cache.

use std::time::Duration;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::bounds::Bounds;
use super::cache::Cache;
use crate::base::{BoxFuture, Bytes, StoreError};
use crate::format::RecordId;

/// An operator who forgets a key can't reach other processes' copies, so they are short-lived.
const MAX_AGE: Duration = Duration::from_secs(60);
const DEFAULT_BOUNDS: Bounds = Bounds { entries: 100_000, bytes: 64 << 20 };

/// Copies of done records in this process, each for a minute at most. When it is full the oldest copies go.
#[derive(Debug)]
pub struct MemoryCache {
    bounds: Bounds,
    copies: Mutex<Copies>,
}

#[derive(Debug, Default)]
struct Copies {
    oldest_first: LinkedHashMap<RecordId, (Bytes, Instant)>,
    bytes: usize,
}

impl Copies {
    fn remove(&mut self, id: &RecordId) {
        if let Some((copy, _)) = self.oldest_first.remove(id) {
            self.bytes -= copy.len();
        }
    }
}

impl MemoryCache {
    /// A cache of at most this many copies and bytes.
    pub fn new(entries: usize, bytes: usize) -> Self {
        Self { bounds: Bounds { entries, bytes }, copies: Mutex::default() }
    }

    /// A cache from `memory://`, which takes `max_entries` and `max_bytes`.
    pub fn from_url(url: &str) -> Result<Self, StoreError> {
        DEFAULT_BOUNDS.with_url(url).map(|bounds| Self::new(bounds.entries, bounds.bytes))
    }
}

impl Default for MemoryCache {
    /// 100,000 copies and 64 MiB.
    fn default() -> Self {
        Self::new(DEFAULT_BOUNDS.entries, DEFAULT_BOUNDS.bytes)
    }
}

impl Cache for MemoryCache {
    fn get(&self, id: RecordId) -> BoxFuture<'_, Result<Option<Bytes>, StoreError>> {
        Box::pin(async move {
            let copies = self.copies.lock();
            let live = copies.oldest_first.get(&id).filter(|(_, until)| *until > Instant::now());
            Ok(live.map(|(copy, _)| copy.clone()))
        })
    }

    fn put(&self, id: RecordId, copy: Bytes, ttl: Duration) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            if copy.len() > self.bounds.bytes {
                return Ok(());
            }
            let now = Instant::now();
            let mut copies = self.copies.lock();
            copies.remove(&id);
            copies.bytes += copy.len();
            copies.oldest_first.insert(id, (copy, now + ttl.min(MAX_AGE)));
            while let Some((&oldest, &(_, until))) = copies.oldest_first.front() {
                let fits =
                    copies.oldest_first.len() <= self.bounds.entries && copies.bytes <= self.bounds.bytes;
                if fits && until > now {
                    break;
                }
                copies.remove(&oldest);
            }
            Ok(())
        })
    }

    fn remove(&self, id: RecordId) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            self.copies.lock().remove(&id);
            Ok(())
        })
    }

    fn is_shared(&self) -> bool {
        false
    }
}
