//! What a call does about the record that it finds. It is one pure function, which every entry point uses.

use super::compare::First;
use super::marker::is_marker;
use super::request::Request;
use crate::base::{Doubt, Error, Refusal, Unreadable};
use crate::format::{Cause, Head, Journal, OpenRuns, REOPENED};
use crate::policy::OnUnknown;
use crate::store::{Bytes, Record, RecordId};

/// The settings that bear on an unknown outcome.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub(crate) on_unknown: OnUnknown,
    pub(crate) resumable: bool,
}

/// What a recover hook has said so far.
#[derive(Clone, Copy)]
pub(crate) enum Evidence<'a> {
    /// There is a hook, and it has not been asked.
    Pending,
    /// These attempts had no effect. Nothing more can be learnt.
    NotDone(&'a [u32]),
}

impl Evidence<'_> {
    pub(crate) const NONE: Self = Self::NotDone(&[]);
}

/// The next action of a call that is not refused.
#[derive(Debug)]
pub(crate) enum Next<'a> {
    /// Answer with this sealed result.
    Replay(&'a Bytes),
    /// The holder is at work.
    Wait,
    /// Ask the recover hook about these attempts, and decide again.
    Recover(OpenRuns),
    /// Run as the next attempt of the same request, which inherits this journal.
    Resume(Journal<'a>),
    /// The key is free, and this request is another than the last. Only the count of attempts carries over.
    Replace,
}

/// Judges by caller, then fingerprint, then state.
pub(crate) fn decide<'a>(
    id: &RecordId,
    record: &'a Record,
    head: &Head<'a>,
    request: &Request<'_>,
    rules: Rules,
    evidence: Evidence<'_>,
) -> Result<Next<'a>, Error> {
    if is_marker(record) {
        // An instance that knows the other key space answers the retry.
        let is_retry = head.route == request.stored_route();
        return Err(if is_retry { Refusal::InProgress } else { Refusal::RequestMismatch }.into());
    }
    let is_reopened = record.result.as_deref() == Some(REOPENED);
    // A first attempt never reopens its record without an entry, so the record is corrupt; do not run.
    if is_reopened && head.attempt == 1 && head.journal.is_empty() {
        return Err(Unreadable("its result is damaged".into()).into());
    }
    if let Err(mismatch) = request.compare.check(First { id, head }, request.fingerprint) {
        let is_free = is_reopened && Journal::of(head)?.step_count() == 0;
        return if is_free { Ok(Next::Replace) } else { Err(mismatch) };
    }
    match &record.result {
        Some(result) if !is_reopened => return Ok(Next::Replay(result)),
        None if !record.lapsed() => return Ok(Next::Wait),
        _ => {}
    }

    let mut journal = Journal::of(head)?;
    if is_reopened {
        journal.attempts.clear();
    }
    match evidence {
        Evidence::Pending if !journal.attempts.is_empty() => return Ok(Next::Recover(journal.attempts)),
        Evidence::Pending => {}
        Evidence::NotDone(cleared) => journal.attempts.retain(|run| !cleared.contains(&run.attempt)),
    }
    // All the effects of a resumable operation are in steps, which keep their own doubts.
    if rules.resumable {
        journal.attempts.clear();
    }
    let is_blocked = !journal.attempts.is_empty() && rules.on_unknown == OnUnknown::Hold;
    if is_blocked || journal.open_steps().any(|run| run.blocks_retries) {
        return Err(Error::MayHaveRun(doubt(journal.cause)));
    }
    Ok(Next::Resume(journal))
}

fn doubt(cause: Cause) -> Doubt {
    match cause {
        Cause { undeclared: true, status } => Doubt::Undeclared { status },
        Cause { status: Some(status), .. } => Doubt::UnknownStatus(status),
        Cause { status: None, .. } => Doubt::Unsettled,
    }
}
