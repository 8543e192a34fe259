//! Steps: the effects of one operation, each recorded so that a later attempt skips it.

mod progress;
mod recorder;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::progress::Earlier;
pub(crate) use self::progress::Progress;
use self::recorder::Recorder;
use crate::attempt::Mode;
use crate::call::{EncodingHook, Hook};
use crate::codec::{Encoder, conclude, restore};
use crate::policy::{KeyFormat, OnConflict, OnUnknown};
use crate::raw::{Ending, Stored, ask};
use crate::record::{Head, StepRun, downstream_key};
use crate::store::{Database, FOREVER, Transaction};
use crate::{Attempt, BoxError, Codec, Doubt, Error, Failure, Json, Operation, Recovery, Refusal, Unsettled};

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
    /// Whether a failure leaves an earlier attempt's run open, because that run may have committed.
    stays_open: bool,
    codec: C,
}

impl<'a, T> StepCall<'a, T> {
    pub(crate) fn new(attempt: &'a Attempt, name: &'a str) -> Self {
        Self { attempt, name, on_unknown: OnUnknown::Hold, recover: None, stays_open: false, codec: Json }
    }
}

impl<'a, T: Serialize + DeserializeOwned, C: Codec> StepCall<'a, T, C> {
    /// What happens when this step may or may not have had its effect. It holds the whole operation by default,
    /// whatever the operation's own setting. Choose `Rerun` where the API honours the step's downstream key.
    pub fn on_unknown(self, on_unknown: OnUnknown) -> Self {
        Self { on_unknown, ..self }
    }

    /// Asks `hook` first when this step's outcome is unknown, as [`Call::recover`](crate::Call::recover) does. It
    /// is asked about the attempt that started the step.
    pub fn recover<Fut>(self, hook: impl Fn(Unsettled) -> Fut + Send + Sync + 'a) -> Self
    where
        Fut: Future<Output = Result<Recovery<T>, BoxError>> + Send + 'a,
    {
        Self { recover: Some(Box::new(move |question| Box::pin(hook(question)))), ..self }
    }

    /// Stores the result with this codec in place of JSON.
    pub fn codec<Other: Codec>(self, codec: Other) -> StepCall<'a, T, Other> {
        let Self { attempt, name, on_unknown, recover, stays_open, .. } = self;
        StepCall { attempt, name, on_unknown, recover, stays_open, codec }
    }

    /// Runs `effect`, unless a step of this name has finished under the operation's key; it then gives that result.
    ///
    /// Its error has a verdict like an operation's. An unknown step makes the operation unknown, and so does
    /// cancelling this while `effect` runs.
    pub async fn run<E: Failure, Fut>(self, effect: impl FnOnce(Step) -> Fut) -> Result<T, Error<E>>
    where
        Fut: Future<Output = Result<T, E>>,
    {
        let (held, step) = (&self.attempt.0, self.step());
        let encoder = Encoder(&self.codec, &held.operation);
        let recorder = match held.mode {
            Mode::Leased => match self.enter().await.map_err(Error::widen)? {
                Ok(recorder) => Some(recorder),
                Err(stored) => return restore(&stored, &self.codec),
            },
            Mode::Unguarded => None,
            Mode::Transactional => {
                let problem = "a transactional operation has no steps, since a rollback would forget them";
                return Err(Refusal::Invalid(problem.into()).into());
            }
        };
        let (ending, answer) = conclude(effect(step).await, &encoder);
        match (recorder, ending) {
            (Some(recorder), Ending::Keep(stored)) => recorder.finished(&stored).await,
            (Some(recorder), Ending::Release) => recorder.failed(self.stays_open).await,
            (None, _) | (_, Ending::Unknown) => {}
        }
        answer
    }

    /// Runs `effect` in a transaction on `database`, together with a record of its own. Such a step is never held:
    /// after a crash it has either committed, and gives its result, or runs again.
    pub async fn run_on<D: Database, E: Failure>(
        self,
        database: &D,
        effect: impl AsyncFnOnce(&mut <D::Transaction as Transaction>::Connection, Step) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        let held = &self.attempt.0;
        let mut settings = held.operation.settings().clone();
        // That record matters until the journal has its result, which a crash can put off until the last retry.
        settings.ttl = (settings.unknown_ttl() * 2).min(FOREVER);
        (settings.key_format, settings.on_conflict, settings.use_cache) =
            (KeyFormat::Any, OnConflict::Wait, false);
        let operation = Operation::new(&held.operation.engine, "step", settings);
        let key =
            format!("{}/{}/{}", held.id, Head::decode(held.progress.lock().head())?.created_at, self.name);
        let Self { attempt, name, codec, .. } = self;
        let in_transaction = |step| {
            let call = operation.call(&key).codec(&codec);
            Box::pin(call.run_on(database, async move |connection, _| effect(connection, step).await))
        };
        let step = StepCall { stays_open: true, ..StepCall::new(attempt, name) };
        step.on_unknown(OnUnknown::Rerun).codec(&codec).run(in_transaction).await.map_err(Error::flatten)
    }

    fn step(&self) -> Step {
        Step { downstream_key: downstream_key(&self.attempt.0.id, self.name) }
    }

    /// Records the start, or gives what an earlier run left.
    async fn enter(&self) -> Result<Result<Recorder<'a>, Stored>, Error> {
        let held = &self.attempt.0;
        let (recorder, earlier) = Recorder::open(held, self.name)?;
        let reruns = self.on_unknown == OnUnknown::Rerun;
        match &earlier {
            Earlier::Nothing => {}
            Earlier::Finished(sealed) => return recorder.read(sealed).map(Err),
            Earlier::Open(run) => match self.recovery(*run).await? {
                Recovery::Done(stored) => {
                    recorder.finished(&stored).await;
                    return Ok(Err(stored));
                }
                Recovery::CantTell if !reruns => return Err(Error::MayHaveRun(Doubt::Unsettled)),
                Recovery::CantTell | Recovery::NotDone => {}
            },
        }
        recorder.started(!reruns && self.recover.is_none()).await?;
        Ok(Ok(recorder))
    }

    async fn recovery(&self, run: StepRun) -> Result<Recovery<Stored>, Error> {
        let (held, Some(hook)) = (&self.attempt.0, &self.recover) else { return Ok(Recovery::CantTell) };
        let question = Unsettled {
            key: held.key.to_string(),
            attempt: run.attempt,
            downstream_key: self.step().downstream_key,
            claimed_at: Head {
                claimed_after: run.claimed_after,
                ..Head::decode(held.progress.lock().head())?
            }
            .claimed_at(),
        };
        let hook = EncodingHook(hook, Encoder(&self.codec, &held.operation));
        Ok(ask(&hook, question, held.operation.settings().recover_timeout).await)
    }
}
