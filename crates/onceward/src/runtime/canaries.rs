//! Records that only show whether the store still has what it was given.
//!
//! The engines of a namespace share them. An engine remembers the token in each, so one that has gone is missed even
//! after another engine has written it anew.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;

use super::batcher::BATCH_TIMEOUT;
use super::timeout::{STORE_TIMEOUT, call_with_timeout};
use crate::base::Timestamp;
use crate::format::Namespace;
use crate::store::{Action, Bytes, FOREVER, Op, Owner, Record, RecordId, Reply, Store, StoreError, Write};

/// Of ten shards, a given one has none of them less than once in a hundred times.
pub(super) const COUNT: usize = 48;
/// A trial record takes as much room as a usual key does.
const TRIAL_BYTES: usize = 512;

// A canary's head and results are a storage format.
const HEAD: Bytes = Bytes::from_static(b"canary");
const PLANTED: &[u8] = b"planted";
/// An operator wrote it, to accept whatever was lost before.
const ACCEPTED: &[u8] = b"accepted";

pub(super) struct Canaries {
    ids: Vec<RecordId>,
    known: Mutex<[Option<Known>; COUNT]>,
}

#[derive(Clone, Copy)]
struct Known {
    owner: Owner,
    written_at: Timestamp,
}

/// What a reading of all canaries showed.
#[derive(Default)]
pub(super) struct CanaryStatus {
    /// How many of those that this engine has seen are gone or replaced.
    pub(super) lost: usize,
    /// Those that it has never seen.
    pub(super) unplanted: Vec<RecordId>,
}

impl Canaries {
    pub(super) fn new(namespace: &Namespace) -> Self {
        let ids = (0..COUNT).map(|number| canary_id(namespace.record_id("", b"canary", &number.to_string())));
        Self { ids: ids.collect(), known: Mutex::new([None; COUNT]) }
    }

    /// Whether these are just as they were last seen.
    pub(super) async fn are_unchanged(
        &self,
        store: &dyn Store,
        some: Range<usize>,
    ) -> Result<bool, StoreError> {
        let records = read(store, &self.ids[some.clone()]).await?;
        let is_same = |(known, record): (&Option<Known>, Option<Record>)| {
            known.zip(record).is_some_and(|(known, record)| known.owner == record.owner)
        };
        Ok(self.known.lock()[some].iter().zip(records).all(is_same))
    }

    /// Reads them all, and remembers those that are new to it or that an operator has written since.
    pub(super) async fn status(&self, store: &dyn Store) -> Result<CanaryStatus, StoreError> {
        let (records, mut status) = (read(store, &self.ids).await?, CanaryStatus::default());
        for ((id, known), record) in self.ids.iter().zip(self.known.lock().iter_mut()).zip(records) {
            match record {
                Some(record) if known.is_none_or(|known| known.admits(&record)) => {
                    *known = Some(Known { owner: record.owner, written_at: record.lease_until });
                }
                _ if known.is_some() => status.lost += 1,
                _ => status.unplanted.push(*id),
            }
        }
        Ok(status)
    }

    pub(super) fn are_known(&self) -> bool {
        self.known.lock().iter().any(Option::is_some)
    }

    pub(super) fn forget(&self) {
        *self.known.lock() = [None; COUNT];
    }

    /// Replaces them all with ones that every engine takes in place of those that it knew.
    pub(super) async fn accept_loss(&self, store: &dyn Store) -> Result<(), StoreError> {
        let write = canary(ACCEPTED);
        let replace = |(id, record): (&RecordId, Option<Record>)| Op {
            id: *id,
            action: match record {
                Some(record) => Action::TakeOver(record.version(), write.clone()),
                None => Action::Claim(write.clone()),
            },
        };
        let ops = Vec::from_iter(self.ids.iter().zip(read(store, &self.ids).await?).map(replace));
        if apply(store, &ops).await?.iter().all(|reply| *reply == Reply::Applied) {
            Ok(())
        } else {
            Err(StoreError::uncertain("it is full, or another process wrote at the same time; try again"))
        }
    }
}

impl Known {
    /// An earlier acceptance, which a backup may bring back, does not cover what was lost after it.
    fn admits(self, record: &Record) -> bool {
        record.owner == self.owner
            || (record.result.as_deref() == Some(ACCEPTED) && record.lease_until >= self.written_at)
    }
}

/// Writes those of these canaries that no other engine has written first.
pub(super) async fn plant(store: &dyn Store, ids: &[RecordId]) -> Result<(), StoreError> {
    let write = canary(PLANTED);
    let claims = Vec::from_iter(ids.iter().map(|id| Op { id: *id, action: Action::Claim(write.clone()) }));
    if apply(store, &claims).await?.contains(&Reply::Full) { Err(full()) } else { Ok(()) }
}

/// Writes a record that no listing shows, and deletes it. One that is left behind expires within seconds.
pub async fn trial_write(store: &dyn Store) -> Result<(), StoreError> {
    let (owner, random) = (Owner::random(), [Owner::random().0, Owner::random().0]);
    let id = canary_id(RecordId(std::array::from_fn(|at| random.as_flattened()[at])));
    let (head, keep) = (vec![0; TRIAL_BYTES].into(), Duration::from_millis(1));
    let claim = Write { owner, head, result: None, lease: 2 * STORE_TIMEOUT, keep };
    match &apply(store, &[Op { id, action: Action::Claim(claim) }]).await?[..] {
        // A driver may have sent it twice.
        [Reply::Applied | Reply::Found(_)] => {}
        [Reply::Full] => return Err(full()),
        other => return Err(StoreError::uncertain(format!("it answered a trial write with {other:?}"))),
    }
    apply(store, &[Op { id, action: Action::Release(owner) }]).await.map(drop)
}

fn full() -> StoreError {
    StoreError::not_applied("it is full")
}

fn canary_id(mut id: RecordId) -> RecordId {
    id.0[..RecordId::CANARY_PREFIX.len()].copy_from_slice(RecordId::CANARY_PREFIX);
    id
}

/// It is done and never expires, so that no sweep, outage or pause can take it.
fn canary(result: &'static [u8]) -> Write {
    Write::done(HEAD, Bytes::from_static(result), FOREVER)
}

async fn read(store: &dyn Store, ids: &[RecordId]) -> Result<Vec<Option<Record>>, StoreError> {
    let reads = Vec::from_iter(ids.iter().map(|id| Op { id: *id, action: Action::Read }));
    let record = |reply| match reply {
        Reply::Found(record) => Ok(Some(record)),
        Reply::Absent => Ok(None),
        other => Err(StoreError::not_applied(format!("it answered a read with {other:?}"))),
    };
    apply(store, &reads).await?.into_iter().map(record).collect()
}

/// It goes past the batcher, so that it waits behind no backlog and holds no caller up.
async fn apply(store: &dyn Store, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
    let mut replies = Vec::with_capacity(ops.len());
    for batch in ops.chunks(store.capacity().batch.max(1)) {
        replies.extend(call_with_timeout(BATCH_TIMEOUT, || store.apply(batch)).await?);
    }
    if replies.len() == ops.len() {
        Ok(replies)
    } else {
        Err(StoreError::uncertain("it miscounted its replies"))
    }
}
