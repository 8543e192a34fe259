//! The names of keys.

use onceward::store::RecordId;

/// Holds the number of replicas that a primary is known to have, where no sentinel or cluster lists them.
pub(crate) const REPLICA_COUNT: &str = "onceward:replicas";

const RECORD: &[u8; PREFIX] = b"onceward:r:";
const COPY: &[u8; PREFIX] = b"onceward:c:";
const PREFIX: usize = 11;

/// A prefix and an id in hex. Raw bytes could hold braces, which would put a whole namespace in one Cluster slot.
pub(crate) struct Key([u8; PREFIX + 64]);

impl Key {
    /// The key of a record in the store.
    pub(crate) fn record(id: RecordId) -> Self {
        Self::new(RECORD, id)
    }

    /// The key of a copy in the cache.
    pub(crate) fn copy(id: RecordId) -> Self {
        Self::new(COPY, id)
    }

    fn new(prefix: &[u8; PREFIX], id: RecordId) -> Self {
        let mut key = [0; PREFIX + 64];
        key[..PREFIX].copy_from_slice(prefix);
        hex::encode_to_slice(id.0, &mut key[PREFIX..]).expect("32 bytes make 64 digits");
        Self(key)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The `MATCH` pattern for records whose ids start with `prefix`.
    pub(crate) fn record_pattern(prefix: &[u8]) -> Vec<u8> {
        [RECORD, hex::encode(prefix).as_bytes(), b"*"].concat()
    }

    /// The record that this key names, if it names one.
    pub(crate) fn record_id(key: &[u8]) -> Option<RecordId> {
        hex::FromHex::from_hex(key.strip_prefix(RECORD)?).ok().map(RecordId)
    }
}
