//! What an HTTP status does to a key, and the codes of the engine's own answers.

use serde::{Deserialize, Serialize};

use super::values::StatusPattern;
use crate::base::Verdict;

/// A class in `keep` leaves these out, because each invites the same request again.
const INVITE_A_RETRY: [u16; 9] = [307, 308, 401, 403, 408, 425, 429, 502, 504];

macro_rules! codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $status:literal;)*) => {
        /// The code of one of the engine's own HTTP answers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Code { $($(#[$doc])* #[serde(rename = $name)] $variant,)* }

        impl Code {
            /// Its name in answers and in `statuses`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Its status unless the dialect or `statuses` says otherwise.
            pub fn default_status(self) -> u16 {
                match self { $(Self::$variant => $status,)* }
            }
        }
    };
}

codes! {
    /// A key is required and there is none.
    KeyMissing = "key_missing", 400;
    /// The key is malformed.
    KeyInvalid = "key_invalid", 400;
    /// An empty body is refused.
    BodyEmpty = "body_empty", 400;
    /// The request's body broke off or is malformed.
    BodyInvalid = "body_invalid", 400;
    /// The caller is not named.
    ScopeMissing = "scope_missing", 400;
    /// The request has two `Host` headers, or none where it needs one.
    HostInvalid = "host_invalid", 400;
    /// The bearer token is missing, expired or not valid.
    TokenInvalid = "token_invalid", 401;
    /// The request's body came too slowly.
    RequestTimeout = "request_timeout", 408;
    /// The first request is still running.
    InProgress = "in_progress", 409;
    /// It ran, but its response was not stored.
    ResponseNotStored = "response_not_stored", 410;
    /// The request's body is over the limit.
    RequestTooLarge = "request_too_large", 413;
    /// The key was used for another request.
    RequestMismatch = "request_mismatch", 422;
    /// The key was used with other credentials, headers or cookies.
    CallerMismatch = "caller_mismatch", 422;
    /// It may have run.
    OutcomeUnknown = "outcome_unknown", 500;
    /// The record can't be decoded.
    RecordUnreadable = "record_unreadable", 500;
    /// The handler broke down, and its transaction was rolled back.
    RolledBack = "rolled_back", 500;
    /// The server uses the layer wrongly.
    Misconfigured = "misconfigured", 500;
    /// The upstream could not be reached.
    UpstreamUnreachable = "upstream_unreachable", 502;
    /// The store failed.
    StoreUnavailable = "store_unavailable", 503;
    /// The application could not be asked who the caller is.
    AuthUnavailable = "auth_unavailable", 503;
    /// A bound is reached, or the server is shutting down.
    Overloaded = "overloaded", 503;
}

/// The merged `keep` and `unknown` lists.
#[derive(Clone, Debug)]
pub struct StatusTable {
    /// The first that covers a status decides.
    rules: Vec<(Statuses, Verdict)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Statuses {
    One(u16),
    Class(u16),
}

impl StatusTable {
    /// A named status beats a class. Between equals the list from the higher layer wins, which is given first.
    pub(super) fn new(lists: [(&[StatusPattern], Verdict); 2]) -> Self {
        let rules =
            lists.iter().flat_map(|(list, verdict)| list.iter().flat_map(parse).map(|set| (set, *verdict)));
        let mut rules = Vec::from_iter(rules);
        rules.sort_by_key(|(set, _)| matches!(set, Statuses::Class(_)));
        Self { rules }
    }

    /// What an answer with this status does to its key. A 503 counts as a refusal if it `has_retry_after`: without
    /// that, servers also send it when they give up on a handler that is still running.
    pub fn verdict(&self, status: u16, has_retry_after: bool) -> Verdict {
        let covers = |(set, verdict): &&(Statuses, Verdict)| match *set {
            Statuses::One(named) => named == status,
            Statuses::Class(class) => {
                class == status / 100 && !(*verdict == Verdict::Keep && INVITE_A_RETRY.contains(&status))
            }
        };
        match (self.rules.iter().find(covers), status) {
            (Some((_, verdict)), _) => *verdict,
            (None, ..=499 | 501) => Verdict::Release,
            (None, 503) if has_retry_after => Verdict::Release,
            (None, _) => Verdict::Undeclared,
        }
    }
}

pub(super) fn check(keep: &[StatusPattern], unknown: &[StatusPattern]) -> Result<(), String> {
    keep.iter().chain(unknown).try_for_each(|pattern| parse(pattern).map(drop))?;
    match keep.iter().find(|pattern| unknown.contains(pattern)) {
        Some(both) => Err(format!("{both} is in both keep and unknown; remove it from one")),
        None => Ok(()),
    }
}

fn parse(StatusPattern(text): &StatusPattern) -> Result<Statuses, String> {
    match (text.strip_suffix("xx").map(str::parse), text.parse()) {
        (Some(Ok(class @ 2..=5)), _) => Ok(Statuses::Class(class)),
        (_, Ok(status @ 200..=599)) => Ok(Statuses::One(status)),
        _ => Err(format!(
            "{text:?} in keep or unknown is neither a status from 200 to 599 nor a class such as \"2xx\""
        )),
    }
}
