//! Asking the application about an unknown outcome.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::base::{BoxError, Timestamp};
use crate::format::{Head, Run, Stored};
use crate::store::BoxFuture;

/// A recover hook whose result is already encoded.
pub trait Recover: Sync {
    /// Finds out what became of the attempt.
    fn recover(&self, attempt: Unsettled) -> BoxFuture<'_, Result<Recovery<Stored>, BoxError>>;
}

/// The attempt that a recover hook is asked about.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unsettled {
    /// The caller's key.
    pub key: String,
    /// The attempt's number.
    pub attempt: u32,
    /// The key that it was given for a downstream API.
    pub downstream_key: String,
    /// When it was claimed.
    pub claimed_at: Timestamp,
}

/// A recover hook's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recovery<T> {
    /// It happened, with this result.
    Done(T),
    /// It did not happen and no longer can, so run it.
    NotDone,
    /// There is no telling. `on_unknown` decides.
    CantTell,
}

impl<T> Recovery<T> {
    /// Converts the result, if there is one.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Recovery<U> {
        match self {
            Self::Done(result) => Recovery::Done(convert(result)),
            Self::NotDone => Recovery::NotDone,
            Self::CantTell => Recovery::CantTell,
        }
    }
}

/// What a hook has found out about the runs that have no outcome.
pub(crate) enum Findings {
    /// One of them had its effect.
    Done(Stored),
    /// Those of these attempts had none.
    NotDone(Vec<u32>),
}

/// Asks about each run at once, since the answer for one says nothing about another.
pub(crate) async fn ask(
    hook: &dyn Recover,
    head: &Head<'_>,
    downstream_key: &str,
    runs: &[Run],
    timeout: Duration,
) -> Findings {
    let answers = runs.iter().rev().filter(|run| run.attempt != Run::UNLISTED).map(|run| {
        let question = Unsettled {
            key: head.key.into(),
            attempt: run.attempt,
            downstream_key: downstream_key.into(),
            claimed_at: Head { claimed_after: run.claimed_after, ..*head }.claimed_at(),
        };
        ask_about(hook, question, timeout).map(|recovery| (run.attempt, recovery))
    });
    let mut not_done = Vec::new();
    for (attempt, recovery) in join_all(answers.collect::<Vec<_>>()).await {
        match recovery {
            Recovery::Done(stored) => return Findings::Done(stored),
            Recovery::NotDone => not_done.push(attempt),
            Recovery::CantTell => {}
        }
    }
    Findings::NotDone(not_done)
}

/// A hook that fails, panics or is too slow can't tell.
async fn ask_about(hook: &dyn Recover, question: Unsettled, max_wait: Duration) -> Recovery<Stored> {
    let answer = AssertUnwindSafe(async { hook.recover(question).await }).catch_unwind();
    let cause = match tokio::time::timeout(max_wait, answer).await {
        Ok(Ok(Ok(recovery))) => return recovery,
        Ok(Ok(Err(error))) => error.to_string(),
        Ok(Err(_panic)) => "it panicked".into(),
        Err(_) => format!("no answer within {max_wait:?}"),
    };
    tracing::warn!(?cause, "the recover hook failed");
    Recovery::CantTell
}
