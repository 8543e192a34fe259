//! The application: its calls, effects, steps and recover hooks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use onceward::policy::OnUnknown;
use onceward::{
    Attempt, BoxError, Clock, Codec, Doubt, Error, Failure, Fingerprint, Operation, Recovery, Refusal,
    Timestamp, Unsettled, Verdict,
};

use super::link::Link;
use super::oracle::{self, Answer, Site};
use super::scenario::{Call, Guard, Kind};
use super::world::World;

/// The step that may be repeated goes first: a superseded holder is then stopped before it has an answer.
const STEPS: [(&str, Guard); 3] =
    [("reserve", Guard::Rerun), ("charge", Guard::Recover), ("ship", Guard::Hold)];

/// The cause of an operation's panic.
pub(super) struct PlannedPanic;

#[derive(Debug)]
enum Mishap {
    Declined(String),
    Unreachable,
    TimedOut,
    Unexplained,
}

impl Failure for Mishap {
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
    link: Arc<Link>,
    call: Call,
    arrived: Timestamp,
    ran: AtomicBool,
}

impl Caller {
    pub(super) fn new(link: &Arc<Link>, call: Call) -> Self {
        Self { link: link.clone(), call, arrived: link.world.clock.now(), ran: AtomicBool::new(false) }
    }

    pub(super) async fn call(self, operation: Operation) {
        let (world, this) = (&self.link.world, &self);
        let key = world.scenario.keys[self.call.key];
        let fingerprint = Fingerprint::custom([self.call.request as u8]);
        let mut call = operation.call(key.name).scope(key.scope).fingerprint(fingerprint);
        let result = match key.kind {
            Kind::Effect(guard) => {
                let site = self.site("", guard);
                if guard == Guard::Recover {
                    call = call.recover(move |attempt| this.recover(site, attempt));
                }
                call.run(|attempt| self.perform(site, attempt.number())).await
            }
            Kind::Steps { resumable } => {
                let site = self.site("", if resumable { Guard::Rerun } else { Guard::Hold });
                call.run(|attempt| self.steps(site, attempt)).await.map_err(Error::flatten)
            }
        };
        let (answer, ran, Call { key, request, process, .. }) =
            (answer(result), self.ran.load(Relaxed), self.call);
        let role = if ran { "holder" } else { "duplicate" };
        world.note(format_args!(
            "a {role} of key {key} request {request} in process {process} gets {answer:?}"
        ));
        world.check(|oracle| oracle.answer(self.call, self.arrived, ran, &answer));
    }

    async fn steps(&self, site: Site, attempt: Attempt) -> Result<String, Error<Mishap>> {
        let mut run = self.start(site, attempt.number());
        let (mut receipts, resumable) = (String::new(), site.guard == Guard::Rerun);
        for (name, guard) in STEPS {
            let (site, step) = (self.site(name, guard), attempt.prepare_step::<String>(name));
            let step = match guard {
                Guard::Hold => step,
                Guard::Rerun => step.on_unknown(OnUnknown::Rerun),
                Guard::Recover => step.recover(move |attempt| self.recover(site, attempt)),
            };
            let result = step.run(|_| self.perform(site, attempt.number())).await;
            receipts += &result.inspect_err(|error| run.verdict = verdict_of_step(error, resumable))?;
            self.link.work().await;
        }
        run.verdict = Verdict::Keep;
        Ok(receipts)
    }

    /// Asks the provider for one effect.
    async fn perform(&self, site: Site, attempt: u32) -> Result<String, Mishap> {
        let (world, mut run) = (&self.link.world, self.start(site, attempt));
        self.link.work().await;
        let luck = if world.is_stormy() { world.dice.lock().below(100) } else { 99 };
        if luck < 30 || world.oracle.lock().is_fenced(run.number) {
            run.verdict = Verdict::Release;
            return Err(Mishap::Unreachable);
        }
        if luck < 35 {
            return Err(Mishap::TimedOut);
        }
        let receipt = oracle::receipt(self.call, run.number);
        world.note(format_args!("run {} has its effect", run.number));
        world.check(|oracle| oracle.effect(run.number, &receipt));
        self.link.work().await;
        let result = match luck {
            ..38 => return Err(Mishap::TimedOut),
            38..40 => return Err(Mishap::Unexplained),
            40..42 => std::panic::resume_unwind(Box::new(PlannedPanic)),
            // A hook can't answer with an error, and a declined step would end its operation early.
            42..50 if site.step.is_empty() && site.guard != Guard::Recover => Err(Mishap::Declined(receipt)),
            _ => Ok(receipt),
        };
        run.verdict = Verdict::Keep;
        result
    }

    async fn recover(&self, site: Site, attempt: Unsettled) -> Result<Recovery<String>, BoxError> {
        let world = &self.link.world;
        if world.strikes() {
            return Err("the provider is down (an injected fault)".into());
        }
        let number = attempt.attempt;
        let found =
            world.oracle.lock().find_or_fence(site, attempt).map_or(Recovery::NotDone, Recovery::Done);
        world.note(format_args!("a hook finds {found:?} for attempt {number} at {site:?}"));
        if !self.call.is_probe {
            self.link.work().await;
        }
        Ok(found)
    }

    fn start(&self, site: Site, attempt: u32) -> Run<'_> {
        let world = &*self.link.world;
        self.ran.store(true, Relaxed);
        world.note(format_args!("attempt {attempt} starts at {site:?} in process {}", self.call.process));
        world.check(|oracle| oracle.may_start(site, self.arrived));
        world.check(|oracle| oracle.keeps_doubts(site, attempt, self.call.request));
        let number = world.oracle.lock().start(site, attempt, self.call.request, self.arrived);
        Run { world, number, verdict: Verdict::Unknown }
    }

    fn site(&self, step: &'static str, guard: Guard) -> Site {
        Site { key: self.call.key, step, guard }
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
        self.world.note(format_args!("run {} ends with {:?}", self.number, self.verdict));
        self.world.oracle.lock().end(self.number, self.verdict);
    }
}

fn verdict_of_step(error: &Error<Mishap>, resumable: bool) -> Verdict {
    match error.verdict() {
        // A refused step says nothing about what its operation did outside its steps.
        Verdict::PassedOn if matches!(error, Error::NotRun(_)) && !resumable => Verdict::Unknown,
        Verdict::PassedOn => Verdict::Release,
        verdict => verdict,
    }
}

fn answer(result: Result<String, Error<Mishap>>) -> Answer {
    match result {
        Ok(receipts) | Err(Error::Failed(Mishap::Declined(receipts))) => Answer::Final(receipts),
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
