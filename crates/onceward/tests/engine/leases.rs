//! Leases, the unknown state, and expiry.

use std::time::Duration;

use onceward::admin::KeyState;
use onceward::policy::Span;
use onceward::{Doubt, Error, Policy, Refusal};

use crate::support::*;

/// Starts a call in another process, which then loses the store until its lease has lapsed.
async fn silent_holder(rig: &Rig, policy: Policy) -> (Rig, Holder) {
    let peer = rig.peer();
    let holder = Holder::start(&peer.pay_with(policy), "k").await;
    peer.faults.down();
    sleep(LEASE - MS).await;
    assert_is!(retry(&rig.pay_with(reruns()), "k").await, Err(Error::NotRun(Refusal::InProgress)));
    sleep(MS).await;
    (peer, holder)
}

#[tokio::test(start_paused = true)]
async fn a_holder_renews_for_as_long_as_it_works_however_short_the_ttl() {
    let rig = Rig::new();
    let pay = rig.pay_with(reruns().ttl(SECOND));
    let holder = Holder::start(&pay, "k").await;
    for _ in 0..100 {
        sleep(SECOND * 7).await;
        assert_is!(retry(&pay, "k").await, Err(Error::NotRun(Refusal::InProgress)));
    }
    holder.end(Ok(1)).await.unwrap();
    let sent = rig.faults.count();
    sleep(LEASE * 2).await;
    assert_eq!((rig.faults.count(), rig.engine.is_idle()), (sent, true));
}

#[tokio::test(start_paused = true)]
async fn a_short_lease_is_renewed_beside_a_long_one() {
    let rig = Rig::new();
    let _long = Holder::start(&rig.pay(), "long").await;
    sleep(MS).await;
    let _short = Holder::start(&rig.pay_with(Policy::new().lease(MS * 90)), "short").await;
    for _ in 0..50 {
        sleep(MS * 20).await;
        assert_eq!(rig.state("short").await, Some(KeyState::Running));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_outlasts_a_shorter_outage() {
    let rig = Rig::new();
    let _holder = Holder::start(&rig.pay(), "k").await;
    rig.faults.down();
    sleep(LEASE - SECOND * 2).await;
    rig.faults.up();
    sleep(SECOND * 3).await;
    assert_eq!(rig.state("k").await, Some(KeyState::Running));
}

#[tokio::test(start_paused = true)]
async fn a_panic_makes_the_key_unknown_at_once() {
    let rig = Rig::new();
    let pay = rig.pay();
    assert!(tokio::spawn(async move { retry(&pay, "k").await }).await.unwrap_err().is_panic());
    sleep(MS).await;
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_makes_the_key_unknown_at_once() {
    let rig = Rig::new();
    Holder::start(&rig.pay(), "k").await.cancel().await;
    assert!(rig.engine.is_idle());
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_lease_is_held_and_its_late_result_is_accepted() {
    let rig = Rig::new();
    let (peer, holder) = silent_holder(&rig, Policy::new()).await;
    assert_is!(retry(&rig.pay(), "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
    peer.faults.up();
    holder.end(Ok(5)).await.unwrap();
    assert_eq!(retry(&rig.pay(), "k").await.unwrap(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_late_renewal_is_accepted() {
    let rig = Rig::new();
    let (peer, _holder) = silent_holder(&rig, Policy::new()).await;
    peer.faults.up();
    sleep(SECOND * 2).await;
    assert_eq!(rig.state("k").await, Some(KeyState::Running));
}

#[tokio::test(start_paused = true)]
async fn rerun_takes_over_as_the_next_attempt() {
    let pay = Rig::new().pay_with(reruns());
    make_unknown(&pay, "k").await;
    make_unknown(&pay, "k").await;
    assert_eq!(attempt(&pay, "k").await.unwrap(), 3);
    assert_eq!(retry(&pay, "k").await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_superseded_holder_changes_nothing() {
    for late in [Ok(1), Err(Bank::Unreachable), Err(Bank::TimedOut)] {
        let rig = Rig::new();
        let (peer, first) = silent_holder(&rig, reruns()).await;
        let second = Holder::start(&rig.pay_with(reruns()), "k").await;
        peer.faults.up();
        assert_eq!(first.end(late).await.ok(), late.ok());
        assert_eq!(rig.state("k").await, Some(KeyState::Running));
        second.end(Ok(2)).await.unwrap();
        assert_eq!(retry(&peer.pay(), "k").await.unwrap(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn ttl_counts_from_completion() {
    let pay = Rig::new().pay_with(Policy::new().ttl(SECOND * 10));
    let holder = Holder::start(&pay, "k").await;
    sleep(SECOND * 25).await;
    holder.end(Ok(1)).await.unwrap();
    sleep(SECOND * 10 - MS).await;
    assert_eq!(retry(&pay, "k").await.unwrap(), 1);
    sleep(MS).await;
    assert_eq!(ends(&pay, "k", Ok(2)).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_unknown_key_is_kept_for_ttl_or_seven_days_whichever_is_longer() {
    for (ttl, kept) in [(SECOND, DAY * 7), (DAY * 30, DAY * 30)] {
        let pay = Rig::new().pay_with(Policy::new().ttl(ttl));
        make_unknown(&pay, "k").await;
        sleep(kept - MS).await;
        assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(Doubt::Unsettled)));
        sleep(MS).await;
        assert_eq!(attempt(&pay, "k").await.unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_longest_spans_overflow_nothing() {
    for span in [Span::FOREVER, Duration::MAX.into(), Span(Duration::MAX)] {
        let policy = waits().ttl(span).lease(span).wait_delay(span).wait_max_duration(span);
        let policy = policy.recover_timeout(span).wait_multiplier(f64::MAX).wait_max_attempts(u32::MAX);
        let pay = Rig::new().pay_with(policy);
        let holder = Holder::start(&pay, "k").await;
        let waiter = spawn_call(&pay, "k", Ok(2));
        sleep(DAY).await;
        holder.end(Ok(1)).await.unwrap();
        assert_eq!(waiter.await.unwrap().unwrap(), 1);
    }
}
