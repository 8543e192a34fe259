//! A later attempt never erases an earlier doubt, and no attempt number repeats after one.

use onceward::admin::KeyState;
use onceward::policy::OnUnknown;
use onceward::{Attempt, Doubt, Error, Operation, Policy, Recovery, Refusal, Unsettled};
use parking_lot::Mutex;

use crate::support::*;

async fn other_request(operation: &Operation) -> Answer {
    operation.call("k").arguments("other").run(async |attempt| Ok(attempt.number())).await
}

#[tokio::test(start_paused = true)]
async fn a_failed_rerun_leaves_the_key_unknown_and_bound() {
    let rig = Rig::new();
    let pay = rig.pay_with(reruns());
    make_unknown(&pay, "k").await;
    for _ in 0..2 {
        let rerun = ends(&pay, "k", Err(Bank::Unreachable)).await;
        assert_is!(rerun, Err(Error::MayHaveRun(Doubt::Reported(Bank::Unreachable))));
        assert_is!(other_request(&pay).await, Err(Error::NotRun(Refusal::RequestMismatch)));
        assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
    }
    assert_is!(attempt(&pay, "k").await, Ok(4));
}

/// Gives the attempts that the hook was asked about. It clears those in `not_done`.
async fn ask(operation: &Operation, not_done: &[u32], outcome: Result<u32, Bank>) -> (Vec<u32>, Answer) {
    let asked = Mutex::new(Vec::new());
    let hook = |question: Unsettled| {
        asked.lock().push(question.attempt);
        async move {
            Ok(if not_done.contains(&question.attempt) { Recovery::NotDone } else { Recovery::CantTell })
        }
    };
    let answer =
        operation.call("k").recover(hook).run(async |attempt| outcome.map(|_| attempt.number())).await;
    (asked.into_inner(), answer)
}

#[tokio::test(start_paused = true)]
async fn a_hook_must_clear_each_attempt_in_doubt_and_is_asked_about_no_other() {
    let rig = Rig::new();
    for outcome in [Bank::TimedOut, Bank::Unreachable, Bank::TimedOut] {
        ends(&rig.pay_with(reruns()), "k", Err(outcome)).await.unwrap_err();
    }
    assert_is!(ask(&rig.pay(), &[2, 3], Ok(0)).await, (asked, Err(Error::MayHaveRun(_))) if asked == [3, 1]);
    assert_is!(ask(&rig.pay(), &[1, 3], Ok(0)).await, (_, Ok(4)));
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_doubts_keeps_the_record_small_and_is_never_cleared_by_a_part() {
    let rig = Rig::new();
    for _ in 0..200 {
        make_unknown(&rig.pay_with(reruns()), "k").await;
    }
    assert!(rig.record("k").await.1.head.len() < 150);
    let all = Vec::from_iter(0..=200);
    assert_is!(ask(&rig.pay(), &all, Ok(0)).await, (asked, Err(Error::MayHaveRun(_))) if asked.len() < 10);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_was_settled_and_then_released_is_free_and_keeps_its_count() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    assert_is!(ask(&rig.pay(), &[1], Err(Bank::Unreachable)).await, (_, Err(Error::Failed(_))));
    assert_eq!(rig.state("k").await, Some(KeyState::Released));
    assert_is!(ask(&rig.pay(), &[], Err(Bank::Unreachable)).await, (asked, Err(Error::Failed(_))) if asked.is_empty());
    assert_is!(other_request(&rig.pay()).await, Ok(4));
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::NotRun(Refusal::RequestMismatch)));
}

#[tokio::test(start_paused = true)]
async fn an_operators_release_keeps_the_count() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    rig.engine.admin().release(&rig.info("k").await).await.unwrap();
    assert_is!(attempt(&rig.pay(), "k").await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn a_release_that_lands_after_its_lease_has_lapsed_keeps_the_count() {
    let rig = Rig::new();
    let holder = Holder::start(&rig.pay(), "k").await;
    rig.faults.down();
    holder.end(Err(Bank::Unreachable)).await.unwrap_err();
    sleep(LEASE).await;
    assert_eq!(rig.peer().state("k").await, Some(KeyState::Unknown));
    rig.faults.up();
    sleep(SECOND * 5).await;
    assert_is!(attempt(&rig.pay(), "k").await, Ok(2));
}

/// An operation whose one step may run again. Before that step it fails if `outcome` is `None`.
async fn with_step(operation: &Operation, outcome: Option<Result<u32, Bank>>) -> Answer {
    let work = async |attempt: Attempt| {
        let outcome = outcome.ok_or(Error::Failed(Bank::Unreachable))?;
        let step = attempt.prepare_step("charge").on_unknown(OnUnknown::Rerun);
        step.run(async |_| outcome.map(|_| attempt.number())).await
    };
    operation.call("k").run(work).await.map_err(Error::flatten)
}

#[tokio::test(start_paused = true)]
async fn a_step_stays_in_doubt_when_its_rerun_fails_or_is_not_reached() {
    let rig = Rig::new();
    let pay = rig.pay().resumable();
    for outcome in [Some(Err(Bank::TimedOut)), Some(Err(Bank::Unreachable)), None] {
        assert_is!(with_step(&pay, outcome).await, Err(Error::MayHaveRun(Doubt::Reported(_))));
        assert_is!(rig.info("k").await, info if info.state == KeyState::Unknown && info.open_steps == ["charge"]);
        assert_is!(other_request(&pay).await, Err(Error::NotRun(Refusal::RequestMismatch)));
    }
    assert_is!(with_step(&pay, Some(Ok(0))).await, Ok(4));
}

#[tokio::test(start_paused = true)]
async fn a_step_that_its_hook_cleared_may_fail_for_good() {
    let rig = Rig::new();
    let pay = rig.pay_with(Policy::new()).resumable();
    with_step(&pay, Some(Err(Bank::TimedOut))).await.unwrap_err();
    let work = async |attempt: Attempt| {
        let step = attempt.prepare_step("charge").recover(async |_| Ok(Recovery::NotDone));
        step.run(async |_| Err::<u32, _>(Bank::Unreachable)).await
    };
    assert_is!(pay.call("k").run(work).await.map_err(Error::flatten), Err(Error::Failed(_)));
    assert_is!(with_step(&pay, Some(Ok(0))).await, Ok(3));
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_lapsed_and_was_renewed_keeps_the_count() {
    let rig = Rig::new();
    let holder = Holder::start(&rig.pay(), "k").await;
    rig.faults.down();
    sleep(LEASE * 2).await;
    assert_is!(retry(&rig.peer().pay(), "k").await, Err(Error::MayHaveRun(_)));
    rig.faults.up();
    sleep(LEASE).await;
    assert_eq!(rig.state("k").await, Some(KeyState::Running));
    assert_is!(holder.end(Err(Bank::Unreachable)).await, Err(Error::Failed(_)));
    assert_is!(attempt(&rig.pay(), "k").await, Ok(2));
}

#[tokio::test(start_paused = true)]
async fn a_kept_failure_of_a_rerun_is_final() {
    let rig = Rig::new();
    let pay = rig.pay_with(reruns());
    make_unknown(&pay, "k").await;
    assert_is!(ends(&pay, "k", Err(Bank::Declined(1))).await, Err(Error::Failed(Bank::Declined(1))));
    assert_is!(retry(&pay, "k").await, Err(Error::Failed(Bank::Declined(1))));
}

#[tokio::test(start_paused = true)]
async fn a_refused_step_does_not_free_the_key_of_an_operation_with_other_effects() {
    let rig = Rig::new();
    let pay = rig.pay();
    let first = pay.call("k").run(async |attempt: Attempt| {
        rig.faults.down();
        let mailed = attempt.step("mail", async |_| Ok::<u32, Bank>(1)).await;
        rig.faults.up();
        mailed
    });
    assert_is!(first.await, Err(Error::MayHaveRun(Doubt::Reported(Error::NotRun(Refusal::Store(_))))));
    assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(Doubt::Undeclared { .. })));
}

#[tokio::test(start_paused = true)]
async fn no_step_starts_once_the_lease_was_ended() {
    let pay = Rig::new().pay().resumable();
    let late = pay.call("k").run(async |attempt: Attempt| {
        attempt.end_lease().await;
        attempt.step("mail", async |_| -> Result<u32, Bank> { panic!("the step ran") }).await
    });
    assert_is!(late.await, Err(Error::Failed(Error::NotRun(Refusal::InProgress))));
}
