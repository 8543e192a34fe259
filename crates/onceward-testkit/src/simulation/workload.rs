//! The simulated application: its calls, effects, steps and recover hooks. Each effect yields a unique receipt.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use onceward::policy::OnUnknown;
use onceward::{
    Attempt, BoxError, Clock, Codec, Doubt, Error, Failure, Fingerprint, Operation, Recovery, Refusal,
    Timestamp, Unsettled, Verdict,
};

use super::network::Network;
use super::oracle::{self, Answer, Site};
use super::scenario::{Call, Kind, OnDoubt};
use super::world::World;

/// The step that may be repeated goes first: a superseded holder is then stopped before it has an answer.
const STEPS: [(&str, OnDoubt); 3] =
    [("reserve", OnDoubt::Rerun), ("charge", OnDoubt::Recover), ("ship", OnDoubt::Hold)];

/// The cause of an operation's panic.
pub(super) struct PlannedPanic;

#[derive(Debug)]
enum AppError {
    Declined(String),
    Unreachable,
    TimedOut,
    Unexplained,
}

impl Failure for AppError {
    fn verdict(&self) -> Verdict {
        match self {
            Self::Declined(_) => Verdict::Keep,
            Self::Unreachable => Verdict::Release,
            Self::TimedOut => Verdict::Unknown,
            Self::Unexplained => Verdict::Undeclared,
        }
    }

    fn encode(&self, codec: &impl Codec) -> Result<Vec<u8>, BoxError> {
        let Self::Declined(receipt) = self else { return Err("only a decline is kept".into()) };
        codec.encode(receipt)
    }

    fn decode(bytes: &[u8], codec: &impl Codec) -> Result<Self, BoxError> {
        codec.decode(bytes).map(Self::Declined)
    }
}

pub(super) struct Caller {
    network: Arc<Network>,
    call: Call,
    arrived: Timestamp,
    ran: AtomicBool,
}

impl Caller {
    pub(super) fn new(network: Arc<Network>, call: Call) -> Self {
        Self { arrived: network.world.clock.now(), network, call, ran: AtomicBool::new(false) }
    }

    pub(super) async fn call(self, operation: Operation) {
        let (world, this) = (&self.network.world, &self);
        let key = world.scenario.keys[self.call.key];
        let fingerprint = Fingerprint::custom([self.call.request as u8]);
        let mut call = operation.call(key.name).scope(key.scope).fingerprint(fingerprint);
        let result = match key.kind {
            Kind::Effect(on_doubt) => {
                let site = self.site("", on_doubt);
                if on_doubt == OnDoubt::Recover {
                    call = call.recover(move |attempt| this.recover(site, attempt));
                }
                call.run(|attempt| self.perform(site, attempt.number())).await
            }
            Kind::Steps { resumable } => {
                let site = self.site("", if resumable { OnDoubt::Rerun } else { OnDoubt::Hold });
                call.run(|attempt| self.steps(site, attempt)).await.map_err(Error::flatten)
            }
        };
        let (answer, ran, Call { key, request, process, .. }) =
            (answer(result), self.ran.load(Relaxed), self.call);
        let role = if ran { "holder" } else { "duplicate" };
        world.log(format_args!(
            "a {role} of key {key} request {request} in process {process} gets {answer:?}"
        ));
        world.check(|oracle| oracle.answer(self.call, self.arrived, ran, &answer));
    }

    async fn steps(&self, site: Site, attempt: Attempt) -> Result<String, Error<AppError>> {
        let mut run = self.start(site, attempt.number());
        let (mut receipts, resumable) = (String::new(), site.on_doubt == OnDoubt::Rerun);
        for (name, on_doubt) in STEPS {
            let (site, step) = (self.site(name, on_doubt), attempt.prepare_step::<String>(name));
            let step = match on_doubt {
                OnDoubt::Hold => step,
                OnDoubt::Rerun => step.on_unknown(OnUnknown::Rerun),
                OnDoubt::Recover => step.recover(move |attempt| self.recover(site, attempt)),
            };
            let result = step.run(|_| self.perform(site, attempt.number())).await;
            receipts += &result.inspect_err(|error| run.verdict = verdict_of_step(error, resumable))?;
            self.network.work().await;
        }
        run.verdict = Verdict::Keep;
        Ok(receipts)
    }

    /// Asks the provider for one effect.
    async fn perform(&self, site: Site, attempt: u32) -> Result<String, AppError> {
        let (world, mut run) = (&self.network.world, self.start(site, attempt));
        self.network.work().await;
        let roll = if world.faults_enabled() { world.rng.lock().below(100) } else { 99 };
        if roll < 30 || world.oracle.lock().is_fenced(run.number) {
            run.verdict = Verdict::Release;
            return Err(AppError::Unreachable);
        }
        if roll < 35 {
            return Err(AppError::TimedOut);
        }
        let receipt = oracle::receipt(self.call, run.number);
        world.log(format_args!("run {} has its effect", run.number));
        world.check(|oracle| oracle.effect(run.number, &receipt));
        self.network.work().await;
        let result = match roll {
            ..38 => return Err(AppError::TimedOut),
            38..40 => return Err(AppError::Unexplained),
            40..42 => std::panic::resume_unwind(Box::new(PlannedPanic)),
            // A hook can't answer with an error, and a declined step would end its operation early.
            42..50 if site.step.is_empty() && site.on_doubt != OnDoubt::Recover => {
                Err(AppError::Declined(receipt))
            }
            _ => Ok(receipt),
        };
        run.verdict = Verdict::Keep;
        result
    }

    async fn recover(&self, site: Site, attempt: Unsettled) -> Result<Recovery<String>, BoxError> {
        let world = &self.network.world;
        if world.injects_fault() {
            return Err("the provider is down (an injected fault)".into());
        }
        let number = attempt.attempt;
        let found =
            world.oracle.lock().find_or_fence(site, attempt).map_or(Recovery::NotDone, Recovery::Done);
        world.log(format_args!("a hook finds {found:?} for attempt {number} at {site:?}"));
        if !self.call.is_probe {
            self.network.work().await;
        }
        Ok(found)
    }

    fn start(&self, site: Site, attempt: u32) -> Run<'_> {
        let world = &*self.network.world;
        self.ran.store(true, Relaxed);
        world.log(format_args!("attempt {attempt} starts at {site:?} in process {}", self.call.process));
        world.check(|oracle| oracle.may_start(site, self.arrived));
        world.check(|oracle| oracle.keeps_doubts(site, attempt, self.call.request));
        let number = world.oracle.lock().start(site, attempt, self.call.request, self.arrived);
        Run { world, number, verdict: Verdict::Unknown }
    }

    fn site(&self, step: &'static str, on_doubt: OnDoubt) -> Site {
        Site { key: self.call.key, step, on_doubt }
    }
}

/// Tells the oracle how a run ended, also if it is dropped or panics.
struct Run<'a> {
    world: &'a World,
    number: usize,
    verdict: Verdict,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.world.log(format_args!("run {} ends with {:?}", self.number, self.verdict));
        self.world.oracle.lock().end(self.number, self.verdict);
    }
}

fn verdict_of_step(error: &Error<AppError>, resumable: bool) -> Verdict {
    match error.verdict() {
        // A refused step says nothing about what its operation did outside its steps.
        Verdict::PassedOn if matches!(error, Error::NotRun(_)) && !resumable => Verdict::Unknown,
        Verdict::PassedOn => Verdict::Release,
        verdict => verdict,
    }
}

fn answer(result: Result<String, Error<AppError>>) -> Answer {
    match result {
        Ok(receipts) | Err(Error::Failed(AppError::Declined(receipts))) => Answer::Final(receipts),
        Err(Error::Failed(_)) => Answer::Failed,
        Err(Error::NotRun(Refusal::RequestMismatch)) => Answer::Mismatch,
        Err(Error::NotRun(refusal) | Error::MayHaveRun(Doubt::Interrupted(refusal))) => match refusal {
            Refusal::InProgress => Answer::InProgress,
            Refusal::Store(_) => Answer::StoreFailed,
            other => Answer::Unexpected(format!("{other:?}")),
        },
        Err(Error::MayHaveRun(Doubt::Unsettled | Doubt::Undeclared { .. } | Doubt::Reported(_))) => {
            Answer::Unknown
        }
        Err(other) => Answer::Unexpected(format!("{other:?}")),
    }
}
