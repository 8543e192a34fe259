//! Telling a retry from another request under the same key.

use crate::base::{Error, Refusal};
use crate::format::fingerprint::Fingerprint;
use crate::format::{Head, caller_digest};
use crate::store::RecordId;

/// What a record holds of the request that made it.
#[derive(Clone, Copy)]
pub struct First<'a> {
    pub(crate) id: &'a RecordId,
    pub(crate) head: &'a Head<'a>,
}

impl First<'_> {
    /// Its fingerprint.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::from_stored(self.head.fingerprint)
    }

    /// Its [`binding`](super::Request::binding). That is empty if it was claimed in format 1.
    pub fn binding(&self) -> &[u8] {
        self.head.binding
    }

    /// Whether a request in format 1 had exactly these credentials.
    pub fn had_credentials(&self, credentials: &[u8]) -> bool {
        match credentials {
            [] => self.head.caller.is_empty(),
            _ => self.head.caller == caller_digest(self.id, credentials),
        }
    }
}

/// Decides whether a request repeats the one that made a record.
pub trait Compare: Sync {
    /// Succeeds if the request with the fingerprint `retry` repeats `first`.
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error>;
}

/// A function that is given the stored fingerprint and the retry's.
impl<F: Fn(&Fingerprint, &Fingerprint) -> bool + Sync> Compare for F {
    fn check(&self, first: First<'_>, retry: &Fingerprint) -> Result<(), Error> {
        if !first.binding().is_empty() || !first.had_credentials(&[]) {
            return Err(Refusal::CallerMismatch.into());
        }
        if self(&first.fingerprint(), retry) { Ok(()) } else { Err(Refusal::RequestMismatch.into()) }
    }
}
