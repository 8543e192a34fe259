//! An operation with several effects.

use std::future::pending;

use onceward::admin::{AdminError, KeyState};
use onceward::policy::OnUnknown;
use onceward::store::{Action, Op};
use onceward::{Attempt, Clock, Doubt, Error, Operation, Policy, Recovery, Refusal, Unsettled};
use onceward_testkit::Fault;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::support::*;

const STEPS: [&str; 3] = ["reserve", "charge", "mail"];

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    Never,
    HangIn(&'static str),
    HangAfter(&'static str),
    Fail(&'static str, Bank),
}

/// Three steps that log their effects. Each gives its attempt's number, and the checkout their sum.
#[derive(Default)]
struct Checkout {
    effects: Mutex<Vec<&'static str>>,
    reruns: bool,
}

impl Checkout {
    async fn run(&self, operation: &Operation, stop: Stop) -> Answer {
        let steps = async |attempt: Attempt| {
            let mut sum = 0;
            for name in STEPS {
                let rule = if self.reruns { OnUnknown::Rerun } else { OnUnknown::Hold };
                let effect = async |_| self.effect(name, stop).await.map(|()| attempt.number());
                sum += attempt.prepare_step(name).on_unknown(rule).run(effect).await?;
                if stop == Stop::HangAfter(name) {
                    pending::<()>().await;
                }
            }
            Ok::<u32, Error<Bank>>(sum)
        };
        operation.call("k").run(steps).await.map_err(Error::flatten)
    }

    async fn effect(&self, name: &'static str, stop: Stop) -> Result<(), Bank> {
        if let Stop::Fail(step, error) = stop
            && step == name
        {
            return Err(error);
        }
        self.effects.lock().push(name);
        if stop == Stop::HangIn(name) { pending().await } else { Ok(()) }
    }

    /// Runs in another process, which dies where it hangs.
    async fn crash(&self, rig: &Rig, stop: Stop) {
        let peer = rig.peer();
        timeout(SECOND, self.run(&peer.pay(), stop)).await.unwrap_err();
        peer.faults.down();
        sleep(LEASE).await;
    }
}

fn is_step(op: &Op) -> bool {
    matches!(&op.action, Action::Update(write) if write.result.is_none() && !write.head.is_empty())
}

#[tokio::test(start_paused = true)]
async fn a_resumable_operation_goes_on_after_a_crash_after_each_step() {
    for (name, sum) in STEPS.into_iter().zip([5, 4, 3]) {
        let (rig, checkout) = (Rig::new(), Checkout::default());
        checkout.crash(&rig, Stop::HangAfter(name)).await;
        assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
        assert_eq!(checkout.run(&rig.pay().resumable(), Stop::Never).await.unwrap(), sum);
        assert_eq!(*checkout.effects.lock(), STEPS);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_in_each_step_holds_the_operation_until_the_step_is_resolved() {
    for (name, sum) in STEPS.into_iter().zip([14, 13, 12]) {
        let (rig, checkout) = (Rig::new(), Checkout::default());
        checkout.crash(&rig, Stop::HangIn(name)).await;
        let eager = rig.pay_with(reruns()).resumable();
        let call = eager.call("k").recover(async |_| Ok(Recovery::NotDone));
        assert_is!(call.run(async |_| Ok::<u32, ()>(0)).await, Err(Error::MayHaveRun(Doubt::Unsettled)));

        let (admin, info) = (rig.engine.admin(), rig.info("k").await);
        assert_eq!(info.open_steps, [name]);
        assert_is!(admin.resolve_step(&info, "other", &json("10")).await, Err(AdminError::NoSuchStep(_)));
        admin.resolve_step(&info, name, &json("10")).await.unwrap();
        assert_eq!(checkout.run(&rig.pay(), Stop::Never).await.unwrap(), sum);
        assert_eq!(*checkout.effects.lock(), STEPS);
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_release_repeats_only_the_open_step() {
    let (rig, checkout) = (Rig::new(), Checkout::default());
    checkout.crash(&rig, Stop::HangIn("charge")).await;
    rig.engine.admin().release(&rig.info("k").await).await.unwrap();
    assert_eq!(rig.info("k").await.finished_steps, ["reserve"]);
    checkout.run(&rig.pay(), Stop::Never).await.unwrap();
    assert_eq!(*checkout.effects.lock(), ["reserve", "charge", "charge", "mail"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_chose_rerun_runs_again_by_itself() {
    let (rig, checkout) = (Rig::new(), Checkout { reruns: true, ..Checkout::default() });
    checkout.crash(&rig, Stop::HangIn("charge")).await;
    checkout.run(&rig.pay().resumable(), Stop::Never).await.unwrap();
    assert_eq!(*checkout.effects.lock(), ["reserve", "charge", "charge", "mail"]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_after_a_step_keeps_the_key_bound_and_the_step_for_seven_days() {
    let (rig, checkout) = (Rig::new(), Checkout::default());
    let pay = rig.pay_with(Policy::new().ttl(SECOND));
    let failed = checkout.run(&pay, Stop::Fail("charge", Bank::Unreachable)).await;
    assert_is!(failed, Err(Error::Failed(Bank::Unreachable)));
    sleep(DAY * 7 - MS).await;
    let other = pay.call("k").arguments("other").run(async |_| Ok::<u32, ()>(0)).await;
    assert_is!(other, Err(Error::NotRun(Refusal::RequestMismatch)));
    assert_eq!(checkout.run(&pay, Stop::Never).await.unwrap(), 5);
    assert_eq!(*checkout.effects.lock(), STEPS);
}

#[tokio::test(start_paused = true)]
async fn a_failure_in_the_first_step_frees_the_key() {
    let rig = Rig::new();
    Checkout::default().run(&rig.pay(), Stop::Fail("reserve", Bank::Unreachable)).await.unwrap_err();
    assert_eq!(rig.state("k").await, None);
}

#[tokio::test(start_paused = true)]
async fn steps_expire_with_their_operation() {
    let (pay, checkout) = (Rig::new().pay(), Checkout::default());
    checkout.run(&pay, Stop::Never).await.unwrap();
    sleep(DAY).await;
    checkout.run(&pay, Stop::Never).await.unwrap();
    assert_eq!(*checkout.effects.lock(), STEPS.repeat(2));
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_retry_of_a_failed_operation_does_not_make_it_unknown() {
    let (rig, checkout) = (Rig::new(), Checkout::default());
    checkout.run(&rig.pay(), Stop::Fail("charge", Bank::Unreachable)).await.unwrap_err();
    rig.faults.once(Fault::DelayReply(SECOND), is_takeover);
    timeout(MS, retry(&rig.pay(), "k")).await.unwrap_err();
    sleep(SECOND * 2).await;
    checkout.run(&rig.pay(), Stop::Never).await.unwrap();
    assert_eq!(*checkout.effects.lock(), STEPS);
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_start_is_not_recorded_does_not_run() {
    let (rig, checkout) = (Rig::new(), Checkout::default());
    rig.faults.decide(|ops| if ops.iter().any(is_step) { Fault::LoseReply } else { Fault::Pass });
    let pay = rig.pay().resumable();
    let refused = checkout.run(&pay, Stop::Never).await;
    assert_is!(refused, Err(Error::MayHaveRun(Doubt::Interrupted(Refusal::Store(_)))));
    rig.faults.heal();
    sleep(SECOND * 2).await;
    checkout.run(&pay, Stop::Never).await.unwrap();
    assert_eq!(*checkout.effects.lock(), STEPS);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_step_makes_its_operation_unknown_even_if_that_carries_on() {
    let rig = Rig::new();
    let carries_on = async |attempt: Attempt| {
        attempt.step("charge", async |_| Err::<u32, _>(Bank::TimedOut)).await.unwrap_err();
        Ok::<u32, ()>(1)
    };
    assert_is!(rig.pay().call("k").run(carries_on).await, Err(Error::MayHaveRun(Doubt::Unsettled)));
    assert_eq!(rig.state("k").await, Some(KeyState::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_steps_hook_is_asked_about_the_attempt_that_started_it() {
    let rig = Rig::new();
    let (pay, claimed_at, asked) = (rig.pay().resumable(), rig.clock.now(), Mutex::new(Vec::new()));
    let step_key = Mutex::new(String::new());
    for (verdict, expected) in
        [(Recovery::CantTell, None), (Recovery::CantTell, None), (Recovery::Done(7), Some(7))]
    {
        let hook = |question: Unsettled| {
            asked.lock().push((question.attempt, question.claimed_at, question.downstream_key));
            async { Ok(verdict.clone()) }
        };
        let effect = async |step: onceward::Step| {
            assert_eq!(std::mem::replace(&mut *step_key.lock(), step.downstream_key().into()), "");
            Err::<u32, _>(Bank::TimedOut)
        };
        let steps = async |attempt: Attempt| attempt.prepare_step("charge").recover(hook).run(effect).await;
        assert_eq!(pay.call("k").run(steps).await.ok(), expected);
        sleep(SECOND).await;
    }
    assert_eq!(*asked.lock(), vec![(1, claimed_at, step_key.lock().clone()); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_step_does_not_start_once_its_operation_has_ended() {
    let pay = Rig::new().pay().resumable();
    let step = async |attempt: Attempt| {
        let hook = async |_| {
            sleep(SECOND).await;
            Ok(Recovery::NotDone)
        };
        attempt.prepare_step("charge").recover(hook).run(async |_| Err::<u32, _>(Bank::TimedOut)).await
    };
    pay.call("k").run(step).await.unwrap_err();
    let mut stray = None;
    let leaves_it_behind = async |attempt| {
        stray = Some(tokio::spawn(step(attempt)));
        sleep(MS).await;
        Ok::<u32, ()>(1)
    };
    pay.call("k").run(leaves_it_behind).await.unwrap_err();
    assert_is!(stray.unwrap().await.unwrap(), Err(Error::NotRun(Refusal::Invalid(_))));
}

#[tokio::test(start_paused = true)]
async fn steps_can_run_together_but_each_needs_a_name_of_its_own() {
    let rig = Rig::new();
    let steps = async |attempt: Attempt| {
        let slow = async |_| {
            sleep(SECOND).await;
            Ok::<u32, ()>(1)
        };
        let step = |name| attempt.step(name, slow);
        let (a, b, twice, unnamed) = tokio::join!(biased; step("a"), step("b"), step("a"), step(""));
        for refused in [twice, unnamed] {
            assert_is!(refused, Err(Error::NotRun(Refusal::Invalid(_))));
        }
        Ok::<u32, Error<()>>(a? + b?)
    };
    assert_eq!(rig.pay().call("k").run(steps).await.unwrap(), 2);
    assert_eq!(rig.info("k").await.finished_steps, ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_used_twice_in_one_attempt_is_an_error() {
    for (policy, first) in [
        (Policy::new(), Ok(1)),
        (Policy::new(), Err(Bank::Unreachable)),
        (Policy::new().enabled(false), Ok(1)),
    ] {
        let (pay, runs) = (Rig::new().pay_with(policy), Mutex::new(0));
        let pays_two_sellers = async |attempt: Attempt| {
            let effect = async |_| {
                *runs.lock() += 1;
                first
            };
            let _ = attempt.step("pay", effect).await;
            attempt.step("pay", effect).await
        };
        let answer = pay.call("k").run(pays_two_sellers).await.map_err(Error::flatten);
        assert_is!(answer, Err(Error::MayHaveRun(Doubt::Interrupted(Refusal::Invalid(why)))) if why.contains("\"pay\""));
        assert_eq!(*runs.lock(), 1);
    }
}
