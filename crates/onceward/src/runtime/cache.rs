//! The engine's side of the response cache. It encodes copies with a checksum, and skips a cache that is slow or fails.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::timeout::{STORE_TIMEOUT, call_with_timeout};
use crate::base::{Clock, Detached, Listeners, Signal, Timestamp};
use crate::format::REOPENED;
use crate::store::{Bytes, Cache, Owner, Record, RecordId, StoreError};

const GET_TIMEOUT: Duration = Duration::from_millis(100);
const PUT_TIMEOUT: Duration = Duration::from_secs(1);
/// A cache that has failed is passed by for this long, so that calls do not each wait for it.
const COOLDOWN: Duration = Duration::from_secs(1);
/// A larger copy would take longer to fetch than a look-up may.
const MAX_COPY_BYTES: usize = 1 << 20;
const CHECKSUM_BYTES: usize = 8;

/// A copy is a checksum and then, in postcard's encoding, its expiry by the writer's clock, the head and the result.
type Copy<'a> = (i64, &'a serde_bytes::Bytes, &'a serde_bytes::Bytes);

pub(crate) struct ResponseCache {
    cache: Box<dyn Cache>,
    clock: Arc<dyn Clock>,
    listeners: Arc<Listeners>,
    cooldown_until: Mutex<Option<Instant>>,
}

impl ResponseCache {
    pub(super) fn new(cache: Box<dyn Cache>, clock: Arc<dyn Clock>, listeners: Arc<Listeners>) -> Self {
        Self { cache, clock, listeners, cooldown_until: Mutex::default() }
    }

    /// A copy of a done record, if there is a sound one.
    pub(crate) async fn get(&self, id: &RecordId) -> Option<Record> {
        if self.is_cooling_down() {
            return None;
        }
        let copy = call_with_timeout(GET_TIMEOUT, || self.cache.get(*id))
            .await
            .map_err(|error| self.failed(&error))
            .ok()?;
        let record = copy.and_then(|copy| decode(id, &copy, self.clock.now()));
        self.listeners.signal(if record.is_some() { Signal::CacheHit } else { Signal::CacheMiss });
        record
    }

    /// Copies a record that the store has committed. `asked` is when the store was asked, so that what is left of
    /// its life is never overestimated.
    pub(crate) fn fill(self: &Arc<Self>, id: RecordId, record: &Record, asked: Instant) {
        // Whole milliseconds on two clocks can each be off by one.
        let spent = asked.elapsed() + Duration::from_millis(2);
        let ttl = record.expires_at.since(record.read_at).saturating_sub(spent);
        let Some(result) = record.result.as_ref().filter(|result| *result != REOPENED) else { return };
        if ttl.as_millis() == 0 || record.size() > MAX_COPY_BYTES || self.is_cooling_down() {
            return;
        }
        let Some(copy) = encode(&id, ((self.clock.now() + ttl).0, record.head[..].into(), result[..].into()))
        else {
            return;
        };
        let front = self.clone();
        // Polled once here, so that a cache in this process needs no task.
        Detached::new(async move {
            if let Err(error) = call_with_timeout(PUT_TIMEOUT, || front.cache.put(id, copy, ttl)).await {
                front.failed(&error);
            }
        })
        .now_or_never();
    }

    pub(crate) async fn remove(&self, id: &RecordId) -> Result<(), StoreError> {
        call_with_timeout(STORE_TIMEOUT, || self.cache.remove(*id)).await
    }

    fn is_cooling_down(&self) -> bool {
        self.cooldown_until.lock().is_some_and(|until| until > Instant::now())
    }

    fn failed(&self, error: &StoreError) {
        self.listeners.signal(Signal::CacheError);
        if !self.is_cooling_down() {
            tracing::warn!(%error, "the cache is failing, and is passed by");
            *self.cooldown_until.lock() = Some(Instant::now() + COOLDOWN);
        }
    }
}

fn encode(id: &RecordId, contents: Copy<'_>) -> Option<Bytes> {
    let mut copy = Vec::with_capacity(32 + contents.1.len() + contents.2.len());
    copy.extend([0; CHECKSUM_BYTES]);
    postcard::to_io(&contents, &mut copy).ok()?;
    let sum = checksum(id, &copy[CHECKSUM_BYTES..]);
    copy[..CHECKSUM_BYTES].copy_from_slice(&sum);
    Some(copy.into())
}

fn decode(id: &RecordId, copy: &Bytes, now: Timestamp) -> Option<Record> {
    let (sum, contents) = copy.split_first_chunk()?;
    let (expires_at, head, result) = postcard::from_bytes::<Copy<'_>>(contents).ok()?;
    (*sum == checksum(id, contents) && expires_at > now.0).then(|| Record {
        owner: Owner([0; 16]),
        head: copy.slice_ref(head),
        result: Some(copy.slice_ref(result)),
        lease_until: now,
        expires_at: Timestamp(expires_at),
        read_at: now,
    })
}

fn checksum(id: &RecordId, contents: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let digest = Sha256::new().chain_update(id.0).chain_update(contents).finalize();
    std::array::from_fn(|index| digest[index])
}
