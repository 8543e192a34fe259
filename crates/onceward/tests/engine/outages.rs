//! A store that fails, or whose requests and replies get lost.

use std::sync::Arc;

use onceward::admin::KeyState;
use onceward::store::Action;
use onceward::{Doubt, Error, Policy, Refusal};
use onceward_testkit::Fault;
use parking_lot::Mutex;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_failing_store_refuses_within_five_seconds_and_leaves_no_key_stuck() {
    for fault in [Fault::Refuse, Fault::LoseRequest, Fault::LoseReply, Fault::Hang, Fault::DelayReply(DAY)] {
        let (rig, start) = (Rig::new(), Instant::now());
        rig.faults.decide(move |_| fault);
        assert_is!(retry(&rig.pay(), "k").await, Err(Error::NotRun(Refusal::Store(_))));
        assert!(start.elapsed() < SECOND * 5, "{fault:?}");
        sleep(LEASE * 3).await;
        rig.faults.heal();
        sleep(SECOND * 5).await;
        assert!(rig.engine.is_idle(), "{fault:?}");
        assert_eq!(attempt(&rig.pay(), "k").await.unwrap(), 1, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_is_lost_finds_its_own_token() {
    for fault in [Fault::LoseReply, Fault::DelayReply(DAY)] {
        let rig = Rig::new();
        rig.faults.once(fault, is_claim);
        assert_eq!(ends(&rig.pay(), "k", Ok(1)).await.unwrap(), 1);
        assert_eq!(retry(&rig.pay(), "k").await.unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_lands_after_its_refusal_is_released() {
    let rig = Rig::new();
    rig.faults.once(Fault::ApplyLate(LEASE - MS), is_claim);
    rig.faults.decide(|ops| if ops.iter().any(is_claim) { Fault::Refuse } else { Fault::Pass });
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::NotRun(Refusal::Store(_))));
    sleep(LEASE + SECOND * 2).await;
    assert_eq!((rig.state("k").await, rig.engine.is_idle()), (None, true));
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_a_claim_that_lands_after_its_record_has_gone_is_released() {
    for (ttl, outcome) in [(DAY, Err(Bank::Unreachable)), (SECOND, Ok(1))] {
        let rig = Rig::new();
        rig.faults.once(Fault::ApplyLate(SECOND * 10), is_claim);
        assert_eq!(ends(&rig.pay_with(Policy::new().ttl(ttl)), "k", outcome).await.ok(), outcome.ok());
        sleep(SECOND * 12).await;
        assert_eq!(rig.state("k").await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_cancelled_during_its_claim_takes_it_back_however_short_the_lease() {
    for fault in [Fault::DelayReply(SECOND), Fault::Delay(SECOND * 2), Fault::ApplyLate(MS * 2500)] {
        let rig = Rig::new();
        rig.faults.once(fault, is_claim);
        rig.faults.once(Fault::DelayReply(MS * 10), is_claim);
        let call = spawn_call(&rig.pay_with(Policy::new().lease(MS * 100)), "k", Ok(1));
        sleep(MS).await;
        call.abort();
        sleep(SECOND * 6).await;
        assert_eq!((rig.state("k").await, rig.engine.is_idle()), (None, true), "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_whose_reply_is_slow_is_not_taken_for_the_last_one() {
    let rig = Rig::new();
    rig.faults.once(Fault::ApplyLate(LEASE - MS), is_claim);
    ends(&rig.pay(), "k", Err(Bank::Unreachable)).await.unwrap_err();
    sleep(LEASE - MS * 1500).await;
    rig.faults.once(Fault::DelayReply(SECOND * 2), |_| true);
    sleep(SECOND * 5).await;
    assert_eq!(rig.state("k").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_was_superseded_while_its_reply_travelled_does_not_run() {
    let (rig, policy) = (Rig::new(), reruns().lease(SECOND));
    rig.faults.once(Fault::DelayReply(SECOND * 2), is_claim);
    let slow = spawn_call(&rig.pay_with(policy.clone()), "k", Ok(1));
    sleep(MS * 1500).await;
    assert_eq!(ends(&rig.peer().pay_with(policy), "k", Ok(2)).await.unwrap(), 2);
    assert_is!(slow.await.unwrap(), Err(Error::NotRun(Refusal::InProgress)));
}

#[tokio::test(start_paused = true)]
async fn a_takeover_whose_reply_is_lost_runs_once() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    rig.faults.lose_next_reply_to(is_takeover);
    assert_eq!(attempt(&rig.pay_with(reruns()), "k").await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_takeover_leaves_the_key_unknown() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    rig.faults.once(Fault::DelayReply(SECOND), is_takeover);
    tokio::time::timeout(MS, retry(&rig.pay_with(reruns()), "k")).await.unwrap_err();
    sleep(SECOND * 2).await;
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
}

#[tokio::test(start_paused = true)]
async fn a_completion_whose_reply_is_lost_is_harmless() {
    let rig = Rig::new();
    rig.faults.lose_next_reply_to(is_completion);
    assert_eq!(ends(&rig.pay(), "k", Ok(1)).await.unwrap(), 1);
    assert_eq!((retry(&rig.pay(), "k").await.unwrap(), rig.ops_sent(is_completion)), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_release_that_is_sent_twice_spares_the_next_holder() {
    let rig = Rig::new();
    rig.faults.once(Fault::ApplyLate(SECOND), |op| matches!(op.action, Action::Release(_)));
    ends(&rig.pay(), "k", Err(Bank::Unreachable)).await.unwrap_err();
    let _next = Holder::start(&rig.pay(), "k").await;
    sleep(SECOND * 2).await;
    assert_eq!(rig.state("k").await, Some(KeyState::Running));
}

#[tokio::test(start_paused = true)]
async fn an_ending_reaches_its_caller_within_five_seconds_and_is_retried_until_it_lands() {
    for (outcome, state) in
        [(Ok(1), Some(KeyState::Done)), (Err(Bank::Unreachable), Some(KeyState::Released))]
    {
        let rig = Rig::new();
        let holder = Holder::start(&rig.pay(), "k").await;
        let (start, tries) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let log = tries.clone();
        rig.faults.decide(move |ops| {
            if ops.iter().any(|op| is_completion(op) || matches!(op.action, Action::Release(_))) {
                log.lock().push(Instant::now());
            }
            if start.elapsed() < LEASE * 10 { Fault::LoseRequest } else { Fault::Pass }
        });
        assert_eq!(holder.end(outcome).await.ok(), outcome.ok());
        assert!(start.elapsed() < SECOND * 5);
        sleep(LEASE * 10).await;
        assert!(tries.lock().windows(2).all(|pair| pair[1] - pair[0] <= SECOND * 2));
        assert_eq!((rig.state("k").await, rig.engine.is_idle()), (state, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_cancelled_after_its_operation_is_still_recorded() {
    let rig = Rig::new();
    rig.faults.once(Fault::Hang, is_completion);
    tokio::time::timeout(MS, ends(&rig.pay(), "k", Ok(1))).await.unwrap_err();
    sleep(SECOND * 5).await;
    assert_eq!(retry(&rig.pay(), "k").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_panics_fails_one_batch() {
    let rig = Rig::new();
    let mut is_first = true;
    rig.faults.decide(move |_| if std::mem::take(&mut is_first) { panic!("a bug") } else { Fault::Pass });
    assert_eq!(ends(&rig.pay(), "k", Ok(1)).await.unwrap(), 1);
}
