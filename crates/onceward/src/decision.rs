//! How a duplicate is judged: by caller, then fingerprint, then state.

use crate::Fingerprint;
use crate::raw::Compare;
use crate::record::{Head, Journal, REOPENED, Unreadable};
use crate::store::{Bytes, Record};

/// Who asks, and for what.
#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    pub(crate) caller: &'a [u8],
    pub(crate) fingerprint: &'a Fingerprint,
    pub(crate) compare: Option<&'a Compare<'a>>,
}

#[derive(Debug)]
pub(crate) enum Decision<'a> {
    CallerMismatch,
    RequestMismatch,
    InProgress,
    /// Done, with this sealed result.
    Replay(&'a Bytes),
    /// It failed after some steps, and a retry goes on from there.
    Resume,
    /// The effect may have happened. With `step_held`, not even `rerun` may run it again.
    Unknown {
        step_held: bool,
    },
}

pub(crate) fn decide<'a>(
    claimant: Claimant<'_>,
    head: &Head<'_>,
    record: &'a Record,
) -> Result<Decision<'a>, Unreadable> {
    if head.caller != claimant.caller {
        return Ok(Decision::CallerMismatch);
    }
    let same_request = match claimant.compare {
        Some(compare) => compare(&Fingerprint::from_stored(head.fingerprint), claimant.fingerprint),
        None => head.fingerprint == claimant.fingerprint.as_bytes(),
    };
    if !same_request {
        return Ok(Decision::RequestMismatch);
    }
    Ok(match &record.result {
        Some(result) if result != REOPENED => Decision::Replay(result),
        // Only steps reopen a record, so this is a damaged result and no leave to run.
        Some(_) if head.journal.is_empty() => return Err(Unreadable("its result is damaged".into())),
        None if !record.lapsed() => Decision::InProgress,
        reopened_or_lapsed => match Journal::decode(head.journal)?.is_held() {
            false if reopened_or_lapsed.is_some() => Decision::Resume,
            step_held => Decision::Unknown { step_held },
        },
    })
}
