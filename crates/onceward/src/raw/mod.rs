//! The engine without types, for building entry points such as the HTTP layer.
//!
//! [`Operation::run`](crate::Operation::run) claims a key in a [`Mode`] or finds its answer, does the work, and
//! records its [`Ending`].

mod admission;
mod claim;
mod detached;
mod ending;
mod lease;
mod recovery;
mod run;
mod transactional;

pub(crate) use self::admission::{Admission, Judged, broken_contract, outcome_of};
pub use self::detached::Detached;
pub(crate) use self::ending::Resolved;
pub use self::ending::{Ended, Ending};
pub use self::lease::{Lease, Leased};
pub(crate) use self::recovery::{Findings, ask};
pub use self::recovery::{Recover, Recovery, Unsettled};
pub use self::run::{Claim, Mode, Performed, Run, Subject, UnitOf};
pub(crate) use self::transactional::apply_in;
pub use self::transactional::{InTransaction, OnDatabase, TransactionClaim, begin_plain, commit, rollback};
use crate::Fingerprint;
pub use crate::record::Stored;

/// A comparison of fingerprints, in place of equality.
pub trait Compare: Sync {
    /// Whether a request with the fingerprint `retry` repeats the one that stored `first`.
    fn is_retry_of(&self, first: &Fingerprint, retry: &Fingerprint) -> bool;
}

impl<F: Fn(&Fingerprint, &Fingerprint) -> bool + Sync> Compare for F {
    fn is_retry_of(&self, first: &Fingerprint, retry: &Fingerprint) -> bool {
        self(first, retry)
    }
}

/// All that the engine needs to know of a call.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The key: 1 to 1,024 bytes.
    pub key: &'a str,
    /// The caller whose key space it is, if callers have their own. It may not be empty.
    pub scope: Option<&'a [u8]>,
    /// What the record is bound to, if not empty. Only a salted digest is stored.
    pub credentials: &'a [u8],
    /// What it is compared by.
    pub fingerprint: &'a Fingerprint,
    /// Replaces the comparison of fingerprints.
    pub compare: Option<&'a dyn Compare>,
    /// Shown to operators.
    pub route: &'a str,
    /// Asked about an unknown outcome.
    pub recover: Option<&'a dyn Recover>,
}

impl<'a> Request<'a> {
    /// How many bytes of the route are stored.
    pub const LONGEST_ROUTE: usize = 200;

    /// A request with nothing but these.
    pub fn new(key: &'a str, fingerprint: &'a Fingerprint) -> Self {
        Self { key, scope: None, credentials: &[], fingerprint, compare: None, route: "", recover: None }
    }
}

/// How a call goes on.
pub enum Start<Claim> {
    /// The key is this call's: do the work, and end the claim.
    Run(Claim),
    /// It has run before.
    Replay(Stored),
}

impl<Claim> Start<Claim> {
    /// Converts the claim, if there is one.
    pub fn map<Other>(self, convert: impl FnOnce(Claim) -> Other) -> Start<Other> {
        match self {
            Self::Run(claim) => Start::Run(convert(claim)),
            Self::Replay(stored) => Start::Replay(stored),
        }
    }
}
