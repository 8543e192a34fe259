//! A record packed into one allocation.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::{Bytes, Timestamp};
use crate::format::RecordId;
use crate::store::op::Write;
use crate::store::record::{Owner, Record, Stamp, Version};

// The packed form: id, owner, end of the lease, length of the head, head, result.
const OWNER: usize = 32;
const LEASE_UNTIL: usize = 48;
const HEAD_LENGTH: usize = 56;
const HEAD: usize = 60;
/// A table slot at average load, and the allocation's reference counts.
const OVERHEAD: usize = 64;

/// What a resize or a sweep reads is kept outside the allocation, so that they touch only the table.
pub(super) struct Entry {
    pub(super) hash: u64,
    pub(super) expires_at: Timestamp,
    packed: Arc<[u8]>,
}

impl Entry {
    pub(super) fn new(hash: u64, id: &RecordId, write: &Write, head: &[u8], now: Timestamp) -> Self {
        let lease_until = now + write.lease;
        let parts: [&[u8]; 6] = [
            &id.0,
            &write.owner.0,
            &lease_until.0.to_le_bytes(),
            &(head.len() as u32).to_le_bytes(),
            head,
            write.result.as_deref().unwrap_or_default(),
        ];
        let mut packed = SmallVec::<[u8; 512]>::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| packed.extend_from_slice(part));
        Self { hash, expires_at: lease_until + write.keep, packed: packed[..].into() }
    }

    pub(super) fn is(&self, hash: u64, id: &RecordId) -> bool {
        self.hash == hash && self.id() == *id
    }

    pub(super) fn id(&self) -> RecordId {
        RecordId(self.field(0))
    }

    pub(super) fn head(&self) -> &[u8] {
        &self.packed[HEAD..self.head_end()]
    }

    pub(super) fn size(&self) -> usize {
        self.packed.len() + OVERHEAD
    }

    pub(super) fn stamp(&self) -> Stamp {
        let version = Version {
            owner: Owner(self.field(OWNER)),
            lease_until: Timestamp(i64::from_le_bytes(self.field(LEASE_UNTIL))),
            done: self.packed.len() > self.head_end(),
        };
        Stamp { version, expires_at: self.expires_at }
    }

    pub(super) fn record(&self, read_at: Timestamp) -> Record {
        let Version { owner, lease_until, done } = self.stamp().version;
        let packed = Bytes::from_owner(self.packed.clone());
        Record {
            owner,
            head: packed.slice(HEAD..self.head_end()),
            result: done.then(|| packed.slice(self.head_end()..)),
            lease_until,
            expires_at: self.expires_at,
            read_at,
        }
    }

    fn head_end(&self) -> usize {
        HEAD + u32::from_le_bytes(self.field(HEAD_LENGTH)) as usize
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self.packed[at..at + N]);
        field
    }
}
