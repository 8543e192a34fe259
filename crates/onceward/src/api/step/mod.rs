//! Steps: the effects of one operation, each recorded so that a later attempt skips it.

mod recorder;

use futures_util::TryFutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::recorder::Recorder;
use super::call::{EncodingHook, Hook};
use super::codec::{Codec, Json};
use super::failure::Failure;
use super::results::{Encoder, answer_of, ending_of, restore};
use crate::base::{BoxError, Doubt, Error, Refusal, Verdict, nesting};
use crate::format::{Head, Run, Stored, downstream_key};
use crate::policy::{KeyFormat, OnConflict, OnUnknown, STEP_OPERATION};
use crate::run::{Attempt, Ended, Findings, Recovery, Resolved, Unsettled, ask};
use crate::runtime::{ClaimMode, Earlier, Operation};
use crate::store::{Database, FOREVER, Transaction};

/// The step that is running.
#[derive(Clone, Debug)]
pub struct Step {
    downstream_key: String,
}

impl Step {
    /// An idempotency key for the API that this step calls, in the form of a UUID. It is the same in every attempt.
    pub fn downstream_key(&self) -> &str {
        &self.downstream_key
    }
}

/// A step with options of its own, from [`Attempt::prepare_step`].
#[must_use = "a step does nothing until it is run"]
pub struct StepCall<'a, T, C = Json> {
    attempt: &'a Attempt,
    name: &'a str,
    on_unknown: OnUnknown,
    recover: Option<Hook<'a, T>>,
    codec: C,
}

impl Attempt {
    /// Runs one effect of the operation and records its result, so that later attempts skip it. See
    /// [`StepCall::run`].
    pub async fn step<T, E, Fut>(&self, name: &str, effect: impl FnOnce(Step) -> Fut) -> Result<T, Error<E>>
    where
        T: Serialize + DeserializeOwned,
        E: Failure,
        Fut: Future<Output = Result<T, E>>,
    {
        self.prepare_step(name).run(effect).await
    }

    /// Starts a step that needs options of its own. Its name has 1 to 255 bytes, is used once in an attempt, and
    /// must stay the same across versions of your program.
    pub fn prepare_step<'a, T>(&'a self, name: &'a str) -> StepCall<'a, T> {
        StepCall { attempt: self, name, on_unknown: OnUnknown::Hold, recover: None, codec: Json }
    }
}

impl<'a, T: Serialize + DeserializeOwned, C: Codec> StepCall<'a, T, C> {
    /// What happens when this step may or may not have had its effect. It holds the whole operation by default,
    /// whatever the operation's own setting. Choose `Rerun` where the API honours the step's downstream key.
    pub fn on_unknown(self, on_unknown: OnUnknown) -> Self {
        Self { on_unknown, ..self }
    }

    /// Asks `hook` first when this step's outcome is unknown, as [`Call::recover`](crate::Call::recover) does. It
    /// is asked about each attempt that started the step and has no outcome.
    pub fn recover<Fut>(self, hook: impl Fn(Unsettled) -> Fut + Send + Sync + 'a) -> Self
    where
        Fut: Future<Output = Result<Recovery<T>, BoxError>> + Send + 'a,
    {
        Self { recover: Some(Box::new(move |question| Box::pin(hook(question)))), ..self }
    }

    /// Stores the result with this codec in place of JSON.
    pub fn codec<Other: Codec>(self, codec: Other) -> StepCall<'a, T, Other> {
        let Self { attempt, name, on_unknown, recover, .. } = self;
        StepCall { attempt, name, on_unknown, recover, codec }
    }

    /// Runs `effect`, unless an earlier attempt has finished a step of this name; it then gives that result. A name that
    /// this attempt has used already is refused.
    ///
    /// Its error has a verdict like an operation's. An unknown step makes the operation unknown, and so does
    /// cancelling this while `effect` runs.
    pub async fn run<E: Failure, Fut>(self, effect: impl FnOnce(Step) -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        noting_failure(self.attempt, self.perform(effect).await)
    }

    /// Runs `effect` in a transaction on `database`, together with a record of its own. Such a step never blocks a retry:
    /// after a crash it has either committed, and gives its result, or runs again.
    pub async fn run_on<D: Database, E: Failure>(
        self,
        database: &D,
        effect: impl AsyncFnOnce(&mut <D::Transaction as Transaction>::Connection, Step) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        let claim = &self.attempt.0;
        let mut settings = claim.operation.settings().clone();
        // That record matters until the journal has its result, which a crash can put off until the last retry.
        settings.ttl = (settings.unknown_ttl() * 2).min(FOREVER);
        (settings.key_format, settings.on_conflict, settings.use_cache) =
            (KeyFormat::Any, OnConflict::Wait, false);
        let operation = Operation::new(&claim.operation.engine, STEP_OPERATION, settings);
        let key =
            format!("{}/{}/{}", claim.id, Head::decode(claim.progress.lock().head())?.created_at, self.name);
        let Self { attempt, name, codec, .. } = self;
        let in_transaction = |step| {
            let call = operation.call(&key).codec(&codec);
            let call = call.run_on(database, async move |connection, _| effect(connection, step).await);
            Box::pin(call).map_err(TransactionError)
        };
        let step = attempt.prepare_step(name).on_unknown(OnUnknown::Rerun).codec(&codec);
        let answer = step.perform(in_transaction).await.map_err(|error| match error {
            // The step is nothing but that transaction, so its refusal is the step's.
            Error::Failed(TransactionError(error)) => error,
            other => other.map(|TransactionError(error)| error).flatten(),
        });
        noting_failure(attempt, answer)
    }

    fn step(&self) -> Step {
        Step { downstream_key: downstream_key(&self.attempt.0.id, self.name) }
    }

    async fn perform<E: Failure, Fut>(&self, effect: impl FnOnce(Step) -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        let claim = &self.attempt.0;
        if claim.mode == ClaimMode::Transactional {
            let problem = "a transactional operation has no steps, since a rollback would forget them";
            return Err(Refusal::Invalid(problem.into()).into());
        }
        let recorder = Recorder::new(claim, self.name).map_err(Error::widen)?;
        let is_recorded = claim.mode == ClaimMode::Leased;
        let earlier_doubt = match is_recorded {
            true => match self.enter(&recorder).await.map_err(Error::widen)? {
                Entered::Started { earlier_doubt } => earlier_doubt,
                Entered::Finished(stored) => return restore(&stored, &self.codec),
            },
            false => false,
        };
        let ((ending, result), nested) = nesting::in_frame(async {
            let result = effect(self.step()).await;
            (ending_of(&result, &Encoder(&self.codec, &claim.operation)), result)
        })
        .await;
        if !is_recorded {
            return answer_of(result, ending.unguarded());
        }
        let ended = match ending.after(nested, false).resolve(claim.operation.settings().on_error, false) {
            Resolved::Keep(stored) => {
                recorder.finished(&stored).await;
                Ended::Settled
            }
            Resolved::Release => {
                recorder.failed().await;
                if earlier_doubt { Ended::Unknown } else { Ended::Settled }
            }
            Resolved::Unknown(cause) => {
                claim.progress.lock().steps().any_undeclared |= cause.undeclared;
                Ended::Unknown
            }
        };
        answer_of(result, ended)
    }

    /// Records the start, or gives what an earlier run left.
    async fn enter(&self, recorder: &Recorder<'_>) -> Result<Entered, Error> {
        let reruns = self.on_unknown == OnUnknown::Rerun;
        let earlier_doubt = match recorder.earlier()? {
            Earlier::Nothing => false,
            Earlier::Finished(sealed) => return recorder.read(&sealed).map(Entered::Finished),
            Earlier::Open(runs) => match self.findings(&runs).await? {
                Findings::Done(stored) => {
                    recorder.finished(&stored).await;
                    return Ok(Entered::Finished(stored));
                }
                Findings::NotDone(cleared) => {
                    cleared.iter().for_each(|attempt| recorder.clear(*attempt));
                    runs.iter().any(|run| !cleared.contains(&run.attempt))
                }
            },
        };
        if earlier_doubt && !reruns {
            return Err(Error::MayHaveRun(Doubt::Unsettled));
        }
        recorder.started(!reruns && self.recover.is_none()).await?;
        Ok(Entered::Started { earlier_doubt })
    }

    async fn findings(&self, runs: &[Run]) -> Result<Findings, Error> {
        let (claim, Some(hook)) = (&self.attempt.0, &self.recover) else {
            return Ok(Findings::NotDone(Vec::new()));
        };
        let (hook, head) = (
            EncodingHook(hook, Encoder(&self.codec, &claim.operation)),
            claim.progress.lock().head().clone(),
        );
        let timeout = claim.operation.settings().recover_timeout;
        Ok(ask(&hook, &Head::decode(&head)?, &self.step().downstream_key, runs, timeout).await)
    }
}

/// A step's own verdict stands for its operation. A refusal, as when the store is down, is nobody's verdict.
fn noting_failure<T, E>(attempt: &Attempt, answer: Result<T, Error<E>>) -> Result<T, Error<E>> {
    if matches!(answer, Err(Error::Failed(_))) {
        attempt.0.progress.lock().steps().any_failed = true;
    }
    answer
}

enum Entered {
    /// With `earlier_doubt`, an earlier run still has no outcome.
    Started {
        earlier_doubt: bool,
    },
    Finished(Stored),
}

/// The error of a step's own transaction. What is not kept was rolled back, so it had no effect.
struct TransactionError<E>(Error<E>);

impl<E: Failure> Failure for TransactionError<E> {
    fn verdict(&self) -> Verdict {
        match &self.0 {
            Error::MayHaveRun(_) => Verdict::Unknown,
            error if error.verdict().is_kept() => Verdict::Keep,
            _ => Verdict::Release,
        }
    }

    fn encode(&self, codec: &impl Codec) -> Result<Vec<u8>, BoxError> {
        self.0.encode(codec)
    }

    fn decode(bytes: &[u8], codec: &impl Codec) -> Result<Self, BoxError> {
        Error::decode(bytes, codec).map(Self)
    }
}
