//! Fingerprints tell a retry from another request under the same key.
//!
//! The recipes here are a storage format: records hold their output, and test vectors pin it.

mod json;
mod number;
mod selection;

use serde::Serialize;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use self::json::with_prefix;
pub use self::selection::Selection;
use crate::base::Refusal;

/// The first byte of a fingerprint names its recipe.
const SHA256_RECIPE: u8 = 1;
const CUSTOM_RECIPE: u8 = 0;

/// What a request is compared by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(SmallVec<[u8; 33]>);

impl Fingerprint {
    /// The fingerprint of a request that has nothing to compare. It equals only itself.
    pub fn none() -> Self {
        Self::default()
    }

    /// The fingerprint of a value, by the meaning of its JSON: a map's order plays no part. A set's order does,
    /// so use a `BTreeSet`. What JSON writes as `null` is all alike: `None`, `()`, NaN and the infinities.
    pub fn of<T: Serialize + ?Sized>(value: &T) -> Result<Self, Refusal> {
        Self::of_selected(value, &Selection::default())
    }

    pub(crate) fn of_selected<T: Serialize + ?Sized>(
        value: &T,
        selection: &Selection,
    ) -> Result<Self, Refusal> {
        let json = serde_json::to_vec(value)
            .map_err(|error| Refusal::Invalid(format!("the arguments can't be fingerprinted: {error}")))?;
        let mut hasher = Hasher::new();
        hasher.json(&json, selection);
        Ok(hasher.finish())
    }

    /// The fingerprint of exactly these bytes.
    pub fn of_bytes(bytes: impl AsRef<[u8]>) -> Self {
        let mut hasher = Hasher::new();
        hasher.raw(bytes.as_ref());
        hasher.finish()
    }

    /// A fingerprint of your own recipe. The bytes are stored as they are, not hashed, so that your own comparison
    /// can look into them. They may be 4,096 at most.
    pub fn custom(bytes: impl AsRef<[u8]>) -> Self {
        Self([CUSTOM_RECIPE].iter().chain(bytes.as_ref()).copied().collect())
    }

    /// The bytes given to [`custom`](Self::custom), unless another recipe made it.
    pub fn as_custom(&self) -> Option<&[u8]> {
        self.0.strip_prefix(&[CUSTOM_RECIPE])
    }

    /// The stored form: the recipe's version, then its output.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn from_stored(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

/// Builds a fingerprint from tagged, length-prefixed parts, so that no two lists of parts run together.
#[derive(Clone, Debug, Default)]
pub struct Hasher(Sha256);

impl Hasher {
    /// A hasher with no parts yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one part. `tag` says what kind of thing it is; `B`, `J` and `N` are taken by the methods below.
    pub fn part(&mut self, tag: u8, bytes: &[u8]) {
        with_prefix(tag, bytes.len(), |prefix| self.0.update(prefix));
        self.0.update(bytes);
    }

    /// Adds a body by its bytes.
    pub fn raw(&mut self, body: &[u8]) {
        self.part(b'B', body);
    }

    /// Adds the selected parts of a JSON body by their meaning. A body that is invalid, repeats a member or nests
    /// deeper than 128 counts whole, by its bytes.
    pub fn json(&mut self, body: &[u8], selection: &Selection) {
        match json::canonical(body, selection) {
            Some(canonical) => self.part(b'J', &canonical),
            None => self.raw(body),
        }
    }

    /// Adds a body by its bytes, less the white space outside JSON strings.
    pub fn normalized(&mut self, body: &[u8]) {
        let (mut in_string, mut escaped) = (false, false);
        let mut kept = body.to_vec();
        kept.retain(|byte| {
            let counts = in_string || !matches!(byte, b' ' | b'\t' | b'\r' | b'\n');
            in_string ^= *byte == b'"' && !escaped;
            escaped = in_string && *byte == b'\\' && !escaped;
            counts
        });
        self.part(b'N', &kept);
    }

    /// The fingerprint of the parts so far.
    pub fn finish(self) -> Fingerprint {
        let mut stored = [SHA256_RECIPE; 33];
        stored[1..].copy_from_slice(&self.digest());
        Fingerprint(stored.into())
    }

    /// The SHA-256 of the parts so far.
    pub fn digest(self) -> [u8; 32] {
        self.0.finalize().into()
    }
}
