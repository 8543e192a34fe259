//! What a store implements.

use super::op::{Op, Reply};
use super::record::Record;
use crate::base::{BoxFuture, StoreError};
use crate::format::RecordId;

/// Keeps records, and applies operations to them in batches.
///
/// The engine puts a timeout on each call and drops the future when it runs out. A store must therefore survive a
/// dropped future: a connection that was left in mid-conversation is not used again.
#[auto_impl::auto_impl(Arc)]
pub trait Store: Send + Sync + 'static {
    /// Applies each operation atomically and gives one reply for each, in order, once the writes are durable.
    ///
    /// The ids in a batch are distinct. The batch need not be atomic as a whole: after an error any of its
    /// operations may have been applied, or may yet be, unless the error's kind says otherwise.
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>>;

    /// Applies one operation without waiting. A store in this process's memory answers here, and is then not
    /// batched; all others leave this alone.
    fn apply_now(&self, _op: &Op) -> Option<Reply> {
        None
    }

    /// One page of the unexpired records that match, in any order. Following the cursors to the end gives every
    /// record that existed throughout, perhaps more than once. A page may be empty before the end.
    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>>;

    /// Deletes about `limit` expired records and says how many; fewer than `limit` means that none are left. It
    /// never waits for another sweep or an open transaction. A store that expires records itself answers 0.
    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>>;

    /// Asks the server what it keeps through a crash, for operators to read.
    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>>;

    /// Checks that the server is still set up to keep every record. The engine asks every few seconds. An error of the
    /// kind [`Setup`](super::StoreErrorKind::Setup) says that it is not, and how to go on; any other is an outage.
    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async { Ok(()) })
    }

    /// Whether its operator has accepted that it may lose records.
    fn is_volatile(&self) -> bool {
        false
    }

    /// A number that changes before a new connection is first used. That connection may lead to a server that has
    /// lost its records, so the engine checks them before it acts on a claim.
    fn generation(&self) -> u64 {
        0
    }

    /// Where the records are, for logs. It holds no password.
    fn location(&self) -> String;

    /// How the engine should size its calls.
    fn capacity(&self) -> Capacity {
        Capacity::default()
    }
}

/// How much a store takes at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// How many ordinary batches an engine keeps in flight when one falls behind. One more call may be in flight for a
    /// large write, and scans and sweeps come on top.
    pub lanes: usize,
    /// How many waiting operations are worth the fixed cost of a batch beside the one in flight.
    pub backlog: usize,
    /// The most operations in a batch.
    pub batch: usize,
    /// The largest result that the store can take. A larger one is recorded as done but not stored. It also bounds
    /// the results of steps, and the bytes at which a batch is closed.
    pub result_bytes: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { lanes: 1, backlog: 64, batch: 512, result_bytes: 256 << 20 }
    }
}

/// Selects records for [`Store::scan`].
#[derive(Clone, Debug, Default)]
pub struct Scan {
    /// Only ids that start with these bytes.
    pub prefix: Vec<u8>,
    /// Only records with no result whose lease has lapsed. This is asked every minute, for a gauge, and must not
    /// cost a pass over all records where the store can avoid it.
    pub lapsed_only: bool,
    /// [`Page::next`] of the page before.
    pub cursor: Option<Vec<u8>>,
    /// About how many records to return.
    pub limit: usize,
}

/// One page of a [`Scan`].
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// The records. A store may cut each result down to its first byte, since a listing shows no results.
    pub records: Vec<(RecordId, Record)>,
    /// Where the scan goes on, unless it is at its end.
    pub next: Option<Vec<u8>>,
}

/// What a store keeps through its own crash.
#[derive(Clone, Debug)]
pub struct Durability {
    /// Whether every acknowledged write survives.
    pub durable: bool,
    /// The settings that decide it, in a sentence.
    pub detail: String,
}
