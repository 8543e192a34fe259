//! The helpers with which the rules call a store and check its replies.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Action, Bytes, Op, Owner, Record, RecordId, Reply, Store, StoreError, Write};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

/// Longer than any test. The odd milliseconds catch a store that rounds.
pub(super) const LEASE: Duration = Duration::from_millis(1_200_123);
pub(super) const KEEP: Duration = Duration::from_millis(3_600_457);
/// How far the clocks of a store's nodes may differ.
pub(super) const SKEW: Duration = Duration::from_millis(200);
pub(super) const MS: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(120);

/// Rules that sweep run alone, or they would remove the expired records with which other rules test a shared store.
static SWEEPING: RwLock<()> = RwLock::const_new(());

/// A store, and a part of its key space that belongs to one rule.
#[derive(Clone)]
pub(super) struct Probe {
    pub(super) store: Arc<dyn Store>,
    pub(super) prefix: [u8; 6],
    /// How many races the rule has run.
    pub(super) races: Arc<AtomicUsize>,
    /// A record outside the prefix, which is read to learn the store's time.
    clock_record: RecordId,
    _sweep_lock: Arc<dyn Any + Send + Sync>,
}

impl Probe {
    pub(super) async fn new(store: Arc<dyn Store>) -> Self {
        Self::with_lock(store, Arc::new(SWEEPING.read().await)).await
    }

    pub(super) async fn for_sweeping(store: Arc<dyn Store>) -> Self {
        Self::with_lock(store, Arc::new(SWEEPING.write().await)).await
    }

    async fn with_lock(store: Arc<dyn Store>, _sweep_lock: Arc<dyn Any + Send + Sync>) -> Self {
        let (prefix, clock_record) = (rand::random(), RecordId(rand::random()));
        let probe = Self { store, prefix, races: Arc::default(), clock_record, _sweep_lock };
        probe.must(clock_record, Action::Claim(running())).await;
        probe
    }

    /// An id that was never used.
    pub(super) fn id(&self) -> RecordId {
        id_under(&self.prefix)
    }

    pub(super) fn ids(&self, count: usize) -> Vec<RecordId> {
        (0..count).map(|_| self.id()).collect()
    }

    /// Applies the operations in the largest batches that the store takes. Those answered `Locked` are sent again,
    /// because a store may count a concurrent batch of its own as an open transaction.
    pub(super) async fn apply(&self, ops: &[Op]) -> Vec<Reply> {
        let mut replies = vec![Reply::Locked; ops.len()];
        let attempts = async {
            loop {
                let open: Vec<_> = (0..ops.len()).filter(|&index| replies[index] == Reply::Locked).collect();
                for indexes in open.chunks(self.store.capacity().batch) {
                    let batch: Vec<_> = indexes.iter().map(|&index| ops[index].clone()).collect();
                    let answers = self.store.apply(&batch).await?;
                    assert_eq!(answers.len(), batch.len(), "each operation gets one reply");
                    indexes.iter().zip(answers).for_each(|(&index, answer)| replies[index] = answer);
                }
                if !replies.contains(&Reply::Locked) {
                    return Ok(());
                }
                sleep(5 * MS).await;
            }
        };
        succeed("a batch", attempts).await;
        replies
    }

    pub(super) async fn one(&self, id: RecordId, action: Action) -> Reply {
        self.apply(&[Op { id, action }]).await.remove(0)
    }

    /// Applies an action that must be answered `Applied`.
    pub(super) async fn must(&self, id: RecordId, action: Action) {
        self.must_all(&[id], action).await;
    }

    pub(super) async fn must_all(&self, ids: &[RecordId], action: Action) {
        for reply in self.apply(&each(ids, &action)).await {
            assert!(
                reply == Reply::Applied,
                "{:.500} got {:.500}",
                format!("{action:?}"),
                format!("{reply:?}")
            );
        }
    }

    /// Applies an action that must be refused and leave the record, or its absence, as it is.
    pub(super) async fn must_refuse(&self, id: RecordId, action: Action) {
        let before = self.stored(id).await;
        assert_eq!(self.one(id, action.clone()).await, Reply::Refused, "{action:?} on {before:?}");
        assert_eq!(self.stored(id).await, before, "{action:?} was refused, yet wrote");
    }

    /// Makes a new record.
    pub(super) async fn make(&self, write: &Write) -> RecordId {
        self.make_all(1, write).await[0]
    }

    pub(super) async fn make_all(&self, count: usize, write: &Write) -> Vec<RecordId> {
        let ids = self.ids(count);
        self.must_all(&ids, Action::Claim(write.clone())).await;
        ids
    }

    /// Makes records like `write` that have expired when this returns.
    pub(super) async fn make_expired(&self, count: usize, write: &Write) -> Vec<RecordId> {
        let ids = self.make_all(count, &Write { lease: Duration::ZERO, keep: MS, ..write.clone() }).await;
        self.wait_past(MS).await;
        ids
    }

    pub(super) async fn read_all(&self, ids: &[RecordId]) -> Vec<Option<Record>> {
        let record = |reply| match reply {
            Reply::Found(record) => Some(record),
            Reply::Absent => None,
            other => panic!("a read was answered {other:?}"),
        };
        self.apply(&each(ids, &Action::Read)).await.into_iter().map(record).collect()
    }

    pub(super) async fn read(&self, id: RecordId) -> Option<Record> {
        self.read_all(&[id]).await.remove(0)
    }

    /// Reads a record that must be there.
    pub(super) async fn found(&self, id: RecordId) -> Record {
        self.read(id).await.expect("a record that should be there is absent")
    }

    /// The record without its time of reading, to compare with another reading.
    pub(super) async fn stored(&self, id: RecordId) -> Option<Record> {
        self.read(id).await.map(unstamped)
    }

    /// The store's time.
    pub(super) async fn now(&self) -> Timestamp {
        self.found(self.clock_record).await.read_at
    }

    /// Waits until more than `span` has passed on every clock of the store.
    pub(super) async fn wait_past(&self, span: Duration) {
        let end = self.now().await + span + SKEW;
        let wait = async {
            while self.now().await <= end {
                sleep(25 * MS).await;
            }
        };
        timeout(span + TIMEOUT, wait).await.expect("the store's clock does not advance");
    }

    /// Applies a write, and checks all of the record that it leaves, also that its times count from now.
    pub(super) async fn must_write(&self, id: RecordId, action: Action) -> Record {
        let write = action.write().expect("the action writes").clone();
        let before = self.now().await;
        self.must(id, action).await;
        let record = self.found(id).await;
        assert_stored(&record, &write);
        assert!(
            before + write.lease <= record.lease_until + SKEW
                && record.lease_until <= record.read_at + write.lease,
            "a lease of {:?}, written between {before} and {}, ends at {}",
            write.lease,
            record.read_at,
            record.lease_until,
        );
        record
    }
}

/// Awaits a store call that must succeed.
pub(super) async fn succeed<T>(what: &str, call: impl Future<Output = Result<T, StoreError>>) -> T {
    match timeout(TIMEOUT, call).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(error)) => panic!("{what} failed ({:?}): {error}", error.kind()),
        Err(_) => panic!("{what} was not done after {TIMEOUT:?}"),
    }
}

/// A random id that starts with these bytes.
pub(super) fn id_under(prefix: &[u8]) -> RecordId {
    let mut id: [u8; 32] = rand::random();
    id[..prefix.len()].copy_from_slice(prefix);
    RecordId(id)
}

pub(super) fn each(ids: &[RecordId], action: &Action) -> Vec<Op> {
    ids.iter().map(|&id| Op { id, action: action.clone() }).collect()
}

/// A new owner's write with a long lease.
pub(super) fn running() -> Write {
    Write {
        owner: Owner::random(),
        head: Bytes::from_static(b"head"),
        result: None,
        lease: LEASE,
        keep: KEEP,
    }
}

/// The same owner's write that ends its lease.
pub(super) fn ended(write: &Write) -> Write {
    Write { lease: Duration::ZERO, ..write.clone() }
}

/// The same owner's write that completes the record.
pub(super) fn done(write: &Write) -> Write {
    Write { result: Some(Bytes::from_static(b"result")), ..ended(write) }
}

pub(super) fn with_head(write: &Write, head: &[u8]) -> Write {
    Write { head: Bytes::copy_from_slice(head), ..write.clone() }
}

/// A running, a lapsed and a done write, each of a new owner.
pub(super) fn every_state() -> [Write; 3] {
    [running(), ended(&running()), done(&running())]
}

pub(super) fn unstamped(record: Record) -> Record {
    Record { read_at: Timestamp(0), ..record }
}

#[track_caller]
pub(super) fn assert_stored(record: &Record, write: &Write) {
    // Cut short, since a result may have megabytes.
    let brief = |bytes: &Bytes| (bytes.len(), bytes.slice(..bytes.len().min(64)));
    assert_eq!(record.owner, write.owner, "the owner");
    assert!(record.head == write.head, "the head is {:?}, not {:?}", brief(&record.head), brief(&write.head));
    let [found, written] = [&record.result, &write.result].map(|result| result.as_ref().map(brief));
    assert!(record.result == write.result, "the result is {found:?}, not {written:?}");
    assert_eq!(record.expires_at, record.lease_until + write.keep, "a record expires `keep` after its lease");
}
