//! The operations on a record, and their replies.

use std::time::Duration;

use bytes::Bytes;

use super::record::{Owner, Record, Stamp, Version};
use crate::base::Timestamp;
use crate::format::RecordId;

/// One operation on one record.
#[derive(Clone, Debug)]
pub struct Op {
    /// The record.
    pub id: RecordId,
    /// What to do with it.
    pub action: Action,
}

/// What an operation does. An expired record counts as absent for all of them, and each is harmless when it is
/// applied twice. Any of them may be answered with [`Reply::Locked`] while an open transaction holds the record.
#[derive(Clone, Debug)]
pub enum Action {
    /// Answers [`Reply::Found`] or [`Reply::Absent`].
    Read,
    /// Makes the record if it is absent, and answers [`Reply::Applied`], or [`Reply::Full`] if there is no room.
    /// Otherwise it writes nothing and answers [`Reply::Found`], also where the record is this owner's.
    Claim(Write),
    /// Replaces the whole record if it has this version, and answers [`Reply::Applied`]. Otherwise it writes nothing
    /// and answers [`Reply::Refused`].
    TakeOver(Version, Write),
    /// Renews, ends or completes a lease. If the record is this owner's and has no result, whether or not its lease
    /// has lapsed, it sets the times and the result and answers [`Reply::Applied`]. The head is replaced only by a
    /// longer one: heads only grow, so a delayed update can't undo a later one. Otherwise it writes nothing and
    /// answers [`Reply::Refused`].
    Update(Write),
    /// Deletes the record if it is this owner's and has no result, and answers [`Reply::Applied`]. Otherwise it
    /// writes nothing and answers [`Reply::Refused`].
    Release(Owner),
}

/// The contents of a write. Times count from the store's clock, in whole milliseconds.
#[derive(Clone, Debug)]
pub struct Write {
    /// Becomes [`Record::owner`].
    pub owner: Owner,
    /// Becomes [`Record::head`].
    pub head: Bytes,
    /// Becomes [`Record::result`]. With a result, `lease` is zero.
    pub result: Option<Bytes>,
    /// [`Record::lease_until`] becomes now plus this. Zero ends the lease at once.
    pub lease: Duration,
    /// [`Record::expires_at`] becomes the lease's end plus this. At least a millisecond.
    pub keep: Duration,
}

impl Write {
    /// A write that makes a done record in one go, under a new token.
    pub(crate) fn done(head: Bytes, result: Bytes, keep: Duration) -> Self {
        Self { owner: Owner::random(), head, result: Some(result), lease: Duration::ZERO, keep }
    }

    /// The record that this write makes at `now`.
    pub fn record(&self, now: Timestamp) -> Record {
        Record {
            owner: self.owner,
            head: self.head.clone(),
            result: self.result.clone(),
            lease_until: now + self.lease,
            expires_at: now + self.lease + self.keep,
            read_at: now,
        }
    }

    /// The bytes that it carries.
    pub fn size(&self) -> usize {
        self.head.len() + self.result.as_ref().map_or(0, Bytes::len)
    }
}

/// A store's answer to one operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// It was written.
    Applied,
    /// Its condition did not hold.
    Refused,
    /// This record is there.
    Found(Record),
    /// No record is there.
    Absent,
    /// A transaction that has not committed holds the record. Nothing was written.
    Locked,
    /// There is no room for another record. Nothing was written.
    Full,
}

/// What an action does to a given record.
#[derive(Debug)]
pub enum Effect<'a> {
    /// Answer [`Reply::Found`] with the record.
    Show,
    /// Write nothing, and answer this.
    Answer(Reply),
    /// Store [`Write::record`] in place of whatever is there, and answer [`Reply::Applied`].
    Put(&'a Write),
    /// The same, but keep the stored head unless the write's is longer.
    Amend(&'a Write),
    /// Delete the record, and answer [`Reply::Applied`].
    Delete,
}

impl Action {
    /// The contract as a function, for a store that can read and then write under a lock.
    pub fn effect(&self, stored: Option<Stamp>, now: Timestamp) -> Effect<'_> {
        let live = stored.filter(|stamp| stamp.expires_at > now).map(|stamp| stamp.version);
        let held_by = |owner| live.is_some_and(|version| version.owner == owner && !version.done);
        match self {
            Self::Read | Self::Claim(_) if live.is_some() => Effect::Show,
            Self::Read => Effect::Answer(Reply::Absent),
            Self::Claim(write) => Effect::Put(write),
            Self::TakeOver(seen, write) if live == Some(*seen) => Effect::Put(write),
            Self::Update(write) if held_by(write.owner) => Effect::Amend(write),
            Self::Release(owner) if held_by(*owner) => Effect::Delete,
            Self::TakeOver(..) | Self::Update(_) | Self::Release(_) => Effect::Answer(Reply::Refused),
        }
    }

    /// What it writes, if anything.
    pub fn write(&self) -> Option<&Write> {
        match self {
            Self::Claim(write) | Self::TakeOver(_, write) | Self::Update(write) => Some(write),
            Self::Read | Self::Release(_) => None,
        }
    }
}
