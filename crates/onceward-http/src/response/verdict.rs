//! What a response does to its key.

use http::response::Parts;
use onceward::Verdict;
use onceward::policy::Settings;

use crate::headers::{IDEMPOTENCY_OUTCOME, list};

#[derive(Clone, Copy)]
pub(super) struct Judgement {
    /// If the body comes whole.
    pub(super) whole: Verdict,
    /// If it breaks.
    pub(super) broken: Verdict,
}

/// Judges a response by its head, and takes out the header that is meant for the layer alone.
pub(super) fn judge(head: &mut Parts, settings: &Settings) -> Judgement {
    let by_status = settings.status_table.verdict(head.status.as_u16());
    let by_header = list(&head.headers, &IDEMPOTENCY_OUTCOME).map(parse).reduce(|a, b| a.filter(|_| a == b));
    head.headers.remove(IDEMPOTENCY_OUTCOME);
    let declared = head.extensions.get::<Verdict>().copied().or_else(|| {
        Some(by_header?.unwrap_or_else(|| {
            // The application wanted something other than the status says, so a failure is not taken at its word.
            tracing::error!("Idempotency-Outcome must be one of keep, release and unknown");
            if by_status == Verdict::Keep { Verdict::Keep } else { Verdict::Unknown }
        }))
    });
    Judgement {
        whole: declared.unwrap_or(by_status),
        broken: if declared == Some(Verdict::Release) { Verdict::Release } else { Verdict::Unknown },
    }
}

fn parse(word: &[u8]) -> Option<Verdict> {
    let words = [("keep", Verdict::Keep), ("release", Verdict::Release), ("unknown", Verdict::Unknown)];
    words.into_iter().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes())).map(|(_, verdict)| verdict)
}
