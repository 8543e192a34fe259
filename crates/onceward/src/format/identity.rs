//! The digests that name a record and its caller.

use super::fingerprint::Hasher;

// An id is three digests: of the namespace, of the key, and of the whole identity. The first two let an operator
// list a namespace, and find a key without knowing its scope. The last, of 144 bits, tells records apart.
const NAMESPACE_END: usize = 6;
const KEY_END: usize = 14;

/// A record's primary key: digests of its namespace, operation, scope and key. It is displayed in hex.
///
/// The first bytes are shared within a namespace; the last 16 are uniformly distributed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Debug, derive_more::Display)]
#[display("{}", hex::encode(_0))]
#[debug("{self}")]
pub struct RecordId(pub [u8; 32]);

impl RecordId {
    /// It stands where a namespace's digest does, so no listing shows such a record.
    pub(crate) const CANARY_PREFIX: &[u8; 6] = b"canary";

    /// Whether it is a record that an engine keeps to watch the store, and not a key's.
    pub fn is_canary(&self) -> bool {
        self.0.starts_with(Self::CANARY_PREFIX)
    }

    /// 64 uniformly distributed bits of the id, to shard or lock by.
    pub fn spread(&self) -> u64 {
        self.0.last_chunk().map_or(0, |tail| u64::from_be_bytes(*tail))
    }
}

impl std::hash::Hash for RecordId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.spread());
    }
}

pub(crate) struct Namespace {
    name: String,
    digest: [u8; 32],
}

impl Namespace {
    pub(crate) fn new(name: String) -> Self {
        Self { digest: digest(b'n', &[name.as_bytes()]), name }
    }

    pub(crate) fn record_id(&self, operation: &str, scope: &[u8], key: &str) -> RecordId {
        let mut id = digest(b'i', &[self.name.as_bytes(), operation.as_bytes(), scope, key.as_bytes()]);
        id[..KEY_END].copy_from_slice(&self.key_prefix(key));
        RecordId(id)
    }

    /// The id of a shared note. It lacks the prefix, so that no listing shows it.
    pub(crate) fn note_id(&self, name: &str) -> RecordId {
        RecordId(digest(b'm', &[self.name.as_bytes(), name.as_bytes()]))
    }

    /// How the ids of all its records start.
    pub(crate) fn prefix(&self) -> &[u8] {
        &self.digest[..NAMESPACE_END]
    }

    /// How the ids of its records with this key start.
    pub(crate) fn key_prefix(&self, key: &str) -> [u8; KEY_END] {
        let mut prefix = [0; KEY_END];
        prefix[..NAMESPACE_END].copy_from_slice(self.prefix());
        prefix[NAMESPACE_END..].copy_from_slice(&digest(b'k', &[key.as_bytes()])[NAMESPACE_END..KEY_END]);
        prefix
    }
}

/// Salted with the id, so that a store's reader can't tell which records share credentials.
pub(crate) fn caller_digest(id: &RecordId, credentials: &[u8]) -> [u8; 16] {
    first_half(digest(b'c', &[&id.0, credentials]))
}

/// A UUID, because most APIs that take a key take that form.
pub(crate) fn downstream_key(id: &RecordId, step: &str) -> String {
    let bytes = first_half(digest(b'd', &[&id.0, step.as_bytes()]));
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}

fn digest(purpose: u8, parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = Hasher::new();
    parts.iter().for_each(|part| hasher.part(purpose, part));
    hasher.digest()
}

fn first_half(digest: [u8; 32]) -> [u8; 16] {
    std::array::from_fn(|index| digest[index])
}
