//! The run loop behind every entry point: begin, perform, end.

use tracing::Instrument;

use super::attempt::Attempt;
use super::ending::{Ended, Ending};
use super::request::{Request, Start};
use crate::base::{Error, Nested, Outcome, nesting};
use crate::format::Stored;
use crate::runtime::Operation;

/// What is called for: an HTTP request, a function's arguments or an event.
pub trait Subject {
    /// What the engine needs to know of it.
    fn request(&self) -> Request<'_>;
}

impl Subject for Request<'_> {
    fn request(&self) -> Request<'_> {
        *self
    }
}

/// How a key is claimed: under a [lease](super::Leased), [in the caller's transaction](super::InTransaction), or
/// [in one of the engine's](super::OnDatabase).
pub trait Mode {
    /// The right to run.
    type Claim: Claim;

    /// Claims the request's key, or finds its answer. If it is cancelled, a claim that it made is taken back.
    fn begin(
        self,
        operation: &Operation,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Begun<Self>, Error>> + Send;
}

/// A claim with what it lends, or else the answer.
type Begun<M> = Start<(<M as Mode>::Claim, UnitOf<M>)>;

/// What a mode lends to the work.
pub type UnitOf<M> = <<M as Mode>::Claim as Claim>::Unit;

/// The right to run an operation, until it is ended.
pub trait Claim {
    /// What the work writes through: a transaction, or nothing.
    type Unit;

    /// The attempt that it is for.
    fn attempt(&self) -> &Attempt;

    /// Records the ending. With no unit, since the work did not give it back, nothing is committed.
    fn finish(
        self,
        unit: Option<Self::Unit>,
        ending: Ending,
    ) -> impl Future<Output = Result<Ended, Error>> + Send;
}

/// What the work gives back.
pub struct Performed<Unit, Answer> {
    /// How it ended.
    pub ending: Ending,
    /// What it was lent.
    pub unit: Option<Unit>,
    /// What its caller gets.
    pub answer: Answer,
}

/// What became of a call.
pub enum Run<S, Answer> {
    /// It has run before, with this result.
    Replayed(S, Stored),
    /// It did not run now.
    Refused(S, Error),
    /// It ran now. An error is a transaction's, which could not be ended as the work asked.
    Ran(Answer, Result<Ended, Error>),
}

impl Operation {
    /// Runs `work` once for the subject's key.
    ///
    /// The work has a `tracing` span at the debug level, and the calls that it makes are admitted during a drain.
    /// Cancelling this while the work runs makes a leased key unknown, and rolls a transaction back.
    pub async fn run<M: Mode, S: Subject, Answer, Fut>(
        &self,
        mode: M,
        subject: S,
        work: impl FnOnce(S, UnitOf<M>, Attempt) -> Fut,
    ) -> Run<S, Answer>
    where
        Fut: Future<Output = Performed<UnitOf<M>, Answer>>,
    {
        let start = mode.begin(self, &subject.request()).await;
        let (claim, unit) = match start {
            Ok(Start::Run(claimed)) => claimed,
            Ok(Start::Replay(stored)) => {
                nesting::report(if matches!(stored, Stored::Value(_)) {
                    Nested::Succeeded
                } else {
                    Nested::Failed
                });
                return Run::Replayed(subject, stored);
            }
            Err(error) => {
                nesting::report(as_nested(&error));
                return Run::Refused(subject, error);
            }
        };

        let attempt = claim.attempt().clone();
        let (operation, key, number) = (self.name(), attempt.key(), attempt.number());
        let span = tracing::debug_span!("onceward", operation, ?key, attempt = number);
        let (Performed { ending, unit, answer }, nested) =
            nesting::in_frame(work(subject, unit, attempt)).instrument(span).await;

        let succeeded = ending.outcome() == Outcome::Success;
        let ended = claim.finish(unit, ending.after(nested, self.config.resumable)).await;
        nesting::report(match &ended {
            Ok(Ended::Settled) if succeeded => Nested::Succeeded,
            Ok(Ended::Settled) => Nested::Failed,
            Ok(Ended::Unknown) => Nested::Unknown,
            Err(error) => as_nested(error),
        });
        Run::Ran(answer, ended)
    }
}

fn as_nested(error: &Error) -> Nested {
    if matches!(error, Error::MayHaveRun(_)) { Nested::Unknown } else { Nested::Failed }
}
