//! A record as a store sees it.

use bytes::Bytes;

use crate::base::{FOREVER, Timestamp};

/// The random token of one claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner(pub [u8; 16]);

impl Owner {
    /// A token that nobody else has.
    pub fn random() -> Self {
        Self(rand::random::<u128>().to_le_bytes())
    }
}

/// A record as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Who claimed it last.
    pub owner: Owner,
    /// What the engine noted about the request. Any bytes.
    pub head: Bytes,
    /// Present once the record is done. Any bytes, at least one.
    pub result: Option<Bytes>,
    /// When the lease ends. In a done record that is when it was completed.
    pub lease_until: Timestamp,
    /// From this time on the record counts as absent.
    pub expires_at: Timestamp,
    /// The store's time when it was read.
    pub read_at: Timestamp,
}

impl Record {
    /// Stands for stored data that is no record. It is done, so nothing runs again because of it. A store lets a
    /// takeover of its version succeed, so that an operator can forget it.
    pub fn unreadable(read_at: Timestamp) -> Self {
        Self {
            owner: Owner([0; 16]),
            head: Bytes::new(),
            result: Some(Bytes::from_static(&[0])),
            lease_until: Timestamp(0),
            expires_at: read_at + FOREVER,
            read_at,
        }
    }

    /// Whether it has no result and its lease has ended, so that its outcome is unknown.
    pub fn lapsed(&self) -> bool {
        self.result.is_none() && self.lease_until <= self.read_at
    }

    /// The bytes of its head and result.
    pub fn size(&self) -> usize {
        self.head.len() + self.result.as_ref().map_or(0, Bytes::len)
    }

    /// What a takeover must find unchanged.
    pub fn version(&self) -> Version {
        Version { owner: self.owner, lease_until: self.lease_until, done: self.result.is_some() }
    }
}

/// The parts of a record that tell whether it was written since it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// [`Record::owner`].
    pub owner: Owner,
    /// [`Record::lease_until`].
    pub lease_until: Timestamp,
    /// Whether it has a [`Record::result`].
    pub done: bool,
}

/// What [`Action::effect`](super::Action::effect) needs to know of a stored record.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// Its version.
    pub version: Version,
    /// [`Record::expires_at`].
    pub expires_at: Timestamp,
}
