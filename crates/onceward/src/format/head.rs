//! What a claim notes about its request.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::{Timestamp, Unreadable};

/// Format 1 has no binding, and fewer kinds of entry in its journal.
const FORMAT: u8 = 2;
/// The most bytes that the format, the three numbers and the six lengths take.
const MAX_NUMBER_BYTES: usize = 1 + 9 * 10;

/// Stored as the format byte, these fields in postcard's encoding, and the journal of steps.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Head<'a> {
    pub(crate) attempt: u32,
    /// When attempt 1 was claimed, in milliseconds. It also tells this record from an earlier one of the same key.
    pub(crate) created_at: u64,
    /// How many milliseconds after that this attempt was claimed.
    pub(crate) claimed_after: u64,
    #[serde(with = "serde_bytes")]
    pub(crate) fingerprint: &'a [u8],
    /// The digest of the credentials of a request that was first claimed in format 1, and otherwise empty.
    #[serde(with = "serde_bytes")]
    pub(crate) caller: &'a [u8],
    pub(crate) operation: &'a str,
    pub(crate) key: &'a str,
    pub(crate) route: &'a str,
    /// What its entry point compares beside the fingerprint, such as digests of headers.
    #[serde(skip)]
    pub(crate) binding: &'a [u8],
    #[serde(skip)]
    pub(crate) journal: &'a [u8],
}

/// One run of a step or of the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    /// Whether nothing may run again while it is open.
    pub(crate) blocks_retries: bool,
    /// [`Head::attempt`] at the time, or [`Run::UNLISTED`].
    pub(crate) attempt: u32,
    /// [`Head::claimed_after`] at the time.
    pub(crate) claimed_after: u64,
}

impl Run {
    /// Stands for the oldest runs once there are too many to list. No hook can clear it.
    pub(crate) const UNLISTED: u32 = 0;
}

impl<'a> Head<'a> {
    pub(crate) fn decode(stored: &'a [u8]) -> Result<Self, Unreadable> {
        match stored {
            [1, fields @ ..] => {
                let (head, journal) = postcard::take_from_bytes::<Self>(fields)?;
                Ok(Self { journal, ..head })
            }
            [FORMAT, fields @ ..] => {
                let ((head, binding), journal) = postcard::take_from_bytes::<(Self, &[u8])>(fields)?;
                Ok(Self { binding, journal, ..head })
            }
            [] => Err(Unreadable("it is damaged".into())),
            [other, ..] => {
                Err(Unreadable(format!("its format is {other}; it is damaged or from a later version")))
            }
        }
    }

    pub(crate) fn claimed_at(&self) -> Timestamp {
        Timestamp(self.created_at.saturating_add(self.claimed_after) as i64)
    }

    /// This attempt, as a run of the operation or of a step.
    pub(crate) fn run(&self, blocks_retries: bool) -> Run {
        Run { blocks_retries, attempt: self.attempt, claimed_after: self.claimed_after }
    }

    pub(crate) fn encode(&self) -> Bytes {
        let texts = self.operation.len() + self.key.len() + self.route.len();
        let digests = self.fingerprint.len() + self.caller.len() + self.binding.len();
        let room = MAX_NUMBER_BYTES + digests + texts + self.journal.len();
        let mut out = Vec::with_capacity(room);
        out.resize(room - self.journal.len(), 0);
        let fields = (FORMAT, self, serde_bytes::Bytes::new(self.binding));
        let length = postcard::to_slice(&fields, &mut out).expect("there is room for each field").len();
        out.truncate(length);
        out.extend_from_slice(self.journal);
        out.into()
    }
}

pub(super) fn append(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("plain fields always fit a vector");
}
