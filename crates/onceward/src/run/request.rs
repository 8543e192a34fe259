//! What an entry point tells the engine about a call, and what it is told in return.

use super::compare::Compare;
use super::recovery::Recover;
use crate::format::Stored;
use crate::format::fingerprint::Fingerprint;

/// All that the engine needs to know of a call.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The key: 1 to 1,024 bytes.
    pub key: &'a str,
    /// The caller whose key space it is, if callers have their own. It may not be empty.
    pub scope: Option<&'a [u8]>,
    /// The name of the operation whose key space it is, if that is not the one that runs.
    pub operation: Option<&'a str>,
    /// Stored as it is, for `compare` to judge retries by.
    pub binding: &'a [u8],
    /// What it is compared by.
    pub fingerprint: &'a Fingerprint,
    /// Judges whether it repeats the request of a record.
    pub compare: &'a dyn Compare,
    /// Shown to operators.
    pub route: &'a str,
    /// Asked about an unknown outcome.
    pub recover: Option<&'a dyn Recover>,
}

impl<'a> Request<'a> {
    /// How many bytes of the route are stored.
    pub const MAX_ROUTE_LENGTH: usize = 200;

    /// A request with nothing but these.
    pub fn new(key: &'a str, fingerprint: &'a Fingerprint) -> Self {
        let compare = &<Fingerprint as PartialEq>::eq;
        Self {
            key,
            scope: None,
            operation: None,
            binding: &[],
            fingerprint,
            compare,
            route: "",
            recover: None,
        }
    }

    /// As much of the route as is stored.
    pub(crate) fn stored_route(&self) -> &'a str {
        &self.route[..self.route.floor_char_boundary(Self::MAX_ROUTE_LENGTH)]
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
