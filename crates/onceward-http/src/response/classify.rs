//! Decides what a response does to its key. A verdict that the application declares wins over the status.

use http::HeaderMap;
use http::response::Parts;
use onceward::Verdict;
use onceward::raw::{Ending, Stored};

use crate::protocol::{Endpoint, Protocol, Status};
use crate::wire::{IDEMPOTENCY_OUTCOME, Problem, list, remove_in_order};

pub(super) struct Classification {
    pub(super) status: Status,
    declared: Option<Declared>,
}

/// What the application has said about the key, by an extension or by `Idempotency-Outcome`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Declared {
    As(Verdict),
    Invalid,
}

impl Classification {
    /// Classifies a response by its head, and takes out the header that is meant for the layer alone.
    pub(super) fn of(endpoint: Endpoint, head: &mut Parts) -> Self {
        let (mut status, problem) =
            (endpoint.protocol.status(endpoint.route, head), head.extensions.get::<Problem>());
        // Retries are told only of a status that the application gave.
        status.code = status.code.filter(|_| problem.is_none());
        let by_header = take_declared(&mut head.headers);
        let by_extension = head.extensions.get::<Verdict>().copied().or(problem.map(Problem::verdict));
        Self { status, declared: by_extension.map(Declared::As).or(by_header) }
    }

    /// Takes in the end of a complete body.
    pub(super) fn finish(
        &mut self,
        protocol: &dyn Protocol,
        mut trailers: Option<&mut HeaderMap>,
        had_data: bool,
    ) {
        self.declared = trailers.as_deref_mut().and_then(take_declared).or(self.declared);
        if self.status.verdict.is_none() {
            self.status = protocol.final_status(trailers.as_deref(), had_data);
        }
    }

    /// The verdict if the body is complete, as far as it is known yet.
    pub(super) fn if_complete(&self) -> Verdict {
        let verdict = match (self.declared, self.status.verdict.unwrap_or(Verdict::Keep)) {
            (Some(Declared::As(verdict)), _) => verdict,
            // The application wanted something other than the status says, so a failure is not taken at its word.
            (Some(Declared::Invalid), Verdict::Release | Verdict::Undeclared) => Verdict::Unknown,
            (_, by_status) => by_status,
        };
        if verdict.is_kept() && !self.status.is_replayable { Verdict::Unknown } else { verdict }
    }

    /// The verdict if the body breaks. The status then counts for nothing, and only a declared verdict stands.
    pub(super) fn if_broken(&self) -> Verdict {
        if matches!(self.declared, Some(Declared::As(_))) { self.if_complete() } else { Verdict::Unknown }
    }

    /// `encode` is called if the response is kept.
    pub(super) fn ending(&self, verdict: Verdict, encode: impl FnOnce() -> Stored) -> Ending {
        if verdict.is_kept() && !self.status.is_failure {
            Ending::Keep(encode())
        } else {
            Ending::of_failure(verdict, self.status.code, encode)
        }
    }
}

fn take_declared(fields: &mut HeaderMap) -> Option<Declared> {
    let declared = list(fields, &IDEMPOTENCY_OUTCOME).map(parse).reduce(|a, b| a.filter(|_| a == b));
    remove_in_order(fields, &IDEMPOTENCY_OUTCOME);
    Some(declared?.map(Declared::As).unwrap_or_else(|| {
        tracing::error!("Idempotency-Outcome must be one of keep, commit, release and unknown");
        Declared::Invalid
    }))
}

fn parse(word: &[u8]) -> Option<Verdict> {
    let words = [
        ("keep", Verdict::Keep),
        ("commit", Verdict::Commit),
        ("release", Verdict::Release),
        ("unknown", Verdict::Unknown),
    ];
    words.into_iter().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes())).map(|(_, verdict)| verdict)
}
