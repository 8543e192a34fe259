//! What is known about a reply besides its value: the server's time, and what its replicas have confirmed.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use onceward::Timestamp;
use onceward::store::Record;

#[derive(Clone)]
pub(crate) struct ReplyContext {
    /// The server's time just before. It is not read for a cache.
    pub(crate) time: Timestamp,
    pub(super) replicated: Replicated,
}

/// What the replicas are known to have. `WAIT` covers its connection's writes and all that came before them, so not
/// what a batch has only read.
#[derive(Clone)]
pub(super) enum Replicated {
    /// No replica is waited for.
    None,
    /// The endpoint hides several primaries, and a write to one says nothing of the others.
    OwnWrites,
    /// All that was written before this time.
    Before(Arc<AtomicI64>),
}

impl ReplyContext {
    pub(crate) fn is_replicated(&self) -> bool {
        !matches!(self.replicated, Replicated::None)
    }

    /// Notes that the command wrote something.
    pub(crate) fn note_write(&self) {
        if let Replicated::Before(time) = &self.replicated {
            time.fetch_max(self.time.0, Ordering::Relaxed);
        }
    }

    /// Whether a failover would leave a record that the command read as it is.
    pub(crate) fn is_confirmed(&self, record: &Record) -> bool {
        match &self.replicated {
            Replicated::None => true,
            Replicated::OwnWrites => false,
            Replicated::Before(time) => {
                record.result.is_some() && record.lease_until.0 < time.load(Ordering::Relaxed)
            }
        }
    }
}
