//! The engine without types, for building entry points such as the HTTP layer.
//!
//! [`Operation::begin`](crate::Operation::begin) claims a key or finds its answer. The winner does the work and ends
//! its [`Lease`].

mod admission;
mod claim;
mod detached;
mod lease;
mod recovery;
mod transactional;

pub(crate) use self::admission::{Admission, broken_contract, outcome_of};
pub use self::detached::Detached;
pub use self::lease::Lease;
pub(crate) use self::recovery::ask;
pub use self::recovery::{Recover, Recovery, Unsettled};
pub use self::transactional::{TransactionClaim, begin_plain, commit, rollback};
pub(crate) use self::transactional::{apply_in, undo};
pub use crate::record::Stored;
use crate::{Fingerprint, Outcome};

/// Says whether a request with the second fingerprint is a retry of the one that stored the first.
pub type Compare<'a> = dyn Fn(&Fingerprint, &Fingerprint) -> bool + Send + Sync + 'a;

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
    pub compare: Option<&'a Compare<'a>>,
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

/// How the work ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// Retries get this. Use [`Stored::Omitted`] unless [`Operation::stores`](crate::Operation::stores) agrees.
    Keep(Stored),
    /// Nothing happened, and a retry runs.
    Release,
    /// The effect may have happened.
    Unknown,
}

impl Ending {
    fn outcome(&self) -> Outcome {
        match self {
            Self::Keep(Stored::Value(_) | Stored::Omitted(_)) => Outcome::Success,
            Self::Keep(Stored::Failure(_)) | Self::Release => Outcome::Failure,
            Self::Unknown => Outcome::Unknown,
        }
    }
}
