//! What a response does to its key.

use http::response::Parts;
use http::{HeaderMap, StatusCode, header};
use onceward::Verdict;
use onceward::raw::{Ending, Stored};

use crate::Problem;
use crate::grpc::{self, Protocol};
use crate::guard::Route;
use crate::headers::{IDEMPOTENCY_OUTCOME, list, remove_in_order};

#[derive(Clone, Copy)]
pub(super) struct Judgement {
    /// `None` while a gRPC status is still to come.
    by_status: Option<Verdict>,
    declared: Option<Declared>,
    /// The application's own HTTP or gRPC status, for retries of an unknown key.
    status: Option<u16>,
    is_failure: bool,
    /// An HTTP error to a gRPC call is not a reply that could be replayed.
    is_replayable: bool,
    /// A trailers-only gRPC reply.
    pub(super) head_is_all: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Declared {
    As(Verdict),
    Garbled,
}

impl Judgement {
    /// Judges a response by its head, and takes out the header that is meant for the layer alone.
    pub(super) fn of(head: &mut Parts, route: &Route) -> Self {
        let (status, problem) = (head.status.as_u16(), head.extensions.get::<Problem>());
        let by_table =
            route.settings().status_table.verdict(status, head.headers.contains_key(header::RETRY_AFTER));
        let by_header = take_declared(&mut head.headers);
        let by_extension = head.extensions.get::<Verdict>().copied().or(problem.map(Problem::verdict));
        let declared = by_extension.map(Declared::As).or(by_header);
        let plain = Self {
            by_status: Some(by_table),
            declared,
            status: problem.is_none().then_some(status),
            is_failure: status >= 400,
            is_replayable: true,
            head_is_all: false,
        };
        if route.protocol == Protocol::Http {
            return plain;
        }
        match grpc::status::verdict(&head.headers) {
            _ if head.status != StatusCode::OK => Self { is_replayable: false, ..plain },
            None if route.protocol == Protocol::GrpcWeb => plain,
            by_status => Self {
                by_status,
                status: plain.status.and(grpc::status::code(&head.headers)),
                is_failure: grpc::status::is_error(&head.headers),
                head_is_all: by_status.is_some(),
                ..plain
            },
        }
    }

    /// Takes in the end of a body that came whole.
    pub(super) fn conclude(&mut self, mut trailers: Option<&mut HeaderMap>, had_data: bool) {
        self.declared = trailers.as_deref_mut().and_then(take_declared).or(self.declared);
        if self.by_status.is_some() {
            return;
        }
        let trailers = trailers.as_deref();
        let by_status = trailers.and_then(grpc::status::verdict);
        self.status = trailers.and_then(grpc::status::code);
        self.is_failure = trailers.is_some_and(grpc::status::is_error);
        self.is_replayable = by_status.is_some();
        self.by_status = Some(match by_status {
            // A stream that fails after some replies has done part of its work.
            Some(Verdict::Release | Verdict::Undeclared) if had_data => Verdict::Unknown,
            by_status => by_status.unwrap_or(Verdict::Unknown),
        });
    }

    /// If the body comes whole, as far as is known.
    pub(super) fn whole(&self) -> Verdict {
        let verdict = match (self.declared, self.by_status.unwrap_or(Verdict::Keep)) {
            (Some(Declared::As(verdict)), _) => verdict,
            // The application wanted something other than the status says, so a failure is not taken at its word.
            (Some(Declared::Garbled), Verdict::Release | Verdict::Undeclared) => Verdict::Unknown,
            (_, by_status) => by_status,
        };
        if verdict.is_kept() && !self.is_replayable { Verdict::Unknown } else { verdict }
    }

    /// If it breaks. The status then counts for nothing, and the application's own word stands.
    pub(super) fn broken(&self) -> Verdict {
        if matches!(self.declared, Some(Declared::As(_))) { self.whole() } else { Verdict::Unknown }
    }

    /// `encode` is called if the response is kept.
    pub(super) fn ending(&self, verdict: Verdict, encode: impl FnOnce() -> Stored) -> Ending {
        if verdict.is_kept() && !self.is_failure {
            Ending::Keep(encode())
        } else {
            Ending::of_failure(verdict, self.status, encode)
        }
    }
}

fn take_declared(fields: &mut HeaderMap) -> Option<Declared> {
    let declared = list(fields, &IDEMPOTENCY_OUTCOME).map(parse).reduce(|a, b| a.filter(|_| a == b));
    remove_in_order(fields, &IDEMPOTENCY_OUTCOME);
    Some(declared?.map(Declared::As).unwrap_or_else(|| {
        tracing::error!("Idempotency-Outcome must be one of keep, commit, release and unknown");
        Declared::Garbled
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
