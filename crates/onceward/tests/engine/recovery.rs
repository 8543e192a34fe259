//! Recover hooks.

use std::future::pending;

use futures_util::future::join_all;
use onceward::admin::KeyState;
use onceward::{Clock, Doubt, Error, Operation, Policy, Recovery};
use onceward_testkit::Fault;

use crate::support::*;

/// Its operation gives 100 plus the attempt's number.
async fn recovers(operation: &Operation, verdict: Recovery<u32>) -> Answer {
    let hook = |_| async {
        sleep(SECOND).await;
        Ok(verdict.clone())
    };
    operation.call("k").recover(hook).run(async |attempt| Ok(100 + attempt.number())).await
}

async fn unknown(policy: Policy) -> (Rig, Operation) {
    let rig = Rig::new();
    let pay = rig.pay_with(policy);
    make_unknown(&pay, "k").await;
    (rig, pay)
}

#[tokio::test(start_paused = true)]
async fn done_is_recorded_and_replayed_even_under_rerun() {
    let (_, pay) = unknown(reruns()).await;
    assert_is!((recovers(&pay, Recovery::Done(7)).await, retry(&pay, "k").await), (Ok(7), Ok(7)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_told_done_does_not_run_however_short_the_ttl() {
    let (rig, pay) = unknown(Policy::new().ttl(MS)).await;
    rig.faults.decide(|_| Fault::Delay(MS * 5));
    assert_is!(recovers(&pay, Recovery::Done(7)).await, Ok(7));
}

#[tokio::test(start_paused = true)]
async fn of_many_retries_that_are_told_not_done_one_runs() {
    let (rig, _) = unknown(Policy::new()).await;
    let processes = [rig.pay_with(waits()), rig.peer().pay_with(waits())];
    let answers = join_all((0..40).map(|racer| recovers(&processes[racer % 2], Recovery::NotDone))).await;
    assert!(answers.iter().all(|answer| matches!(answer, Ok(102))), "{answers:?}");
}

#[tokio::test(start_paused = true)]
async fn cannot_tell_leaves_it_to_on_unknown() {
    let (rig, pay) = unknown(Policy::new()).await;
    assert_is!(recovers(&pay, Recovery::CantTell).await, Err(Error::MayHaveRun(Doubt::Unsettled)));
    assert_is!(recovers(&rig.pay_with(reruns()), Recovery::CantTell).await, Ok(102));
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_panics_or_hangs_cannot_tell() {
    let (rig, pay) = unknown(Policy::new()).await;
    for (call, took) in [
        (pay.call("k").recover(async |_| Err("down".into())), 0),
        (pay.call("k").recover(async |_| panic!("a bug")), 0),
        (pay.call("k").recover(|_| pending()), 10),
    ] {
        let start = Instant::now();
        assert_is!(call.run(async |_| Ok::<u32, ()>(1)).await, Err(Error::MayHaveRun(Doubt::Unsettled)));
        assert_eq!((start.elapsed(), rig.state("k").await), (SECOND * took, Some(KeyState::Unknown)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_lands_while_the_hook_thinks_wins() {
    for verdict in [Recovery::NotDone, Recovery::Done(7)] {
        let rig = Rig::new();
        let (peer, pay) = (rig.peer(), rig.pay());
        let holder = Holder::start(&peer.pay(), "k").await;
        peer.faults.down();
        sleep(LEASE).await;
        let late = async {
            sleep(MS).await;
            peer.faults.up();
            holder.end(Ok(1)).await
        };
        assert_is!(tokio::join!(recovers(&pay, verdict), late), (Ok(1), Ok(1)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_asked_about_the_unknown_attempt_and_only_then() {
    let rig = Rig::new();
    let (pay, asked) = (rig.pay(), parking_lot::Mutex::new(Vec::new()));
    let hook = |question: onceward::Unsettled| {
        asked.lock().push((question.key, question.attempt, question.downstream_key, question.claimed_at));
        async { Ok(Recovery::NotDone) }
    };
    let mut attempts = Vec::new();
    for outcome in [Err(Bank::TimedOut), Err(Bank::TimedOut), Ok(1), Ok(2)] {
        let work = async |attempt: onceward::Attempt| {
            attempts.push((
                attempt.key().into(),
                attempt.number(),
                attempt.downstream_key(),
                rig.clock.now(),
            ));
            outcome
        };
        assert_eq!(pay.call("k").recover(hook).run(work).await.ok(), outcome.ok().map(|_| 1));
        sleep(SECOND).await;
    }
    assert_eq!(*asked.lock(), attempts[..2]);
    assert_eq!(attempts[0].2, attempts[2].2);
}
