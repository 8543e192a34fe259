//! What a duplicate does while the first call runs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::{ConflictAction, Doubt, Error, Operation, Refusal};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::support::*;

fn waiters(operation: &Operation, count: u32) -> Vec<JoinHandle<Answer>> {
    (0..count).map(|number| spawn_call(operation, "k", Ok(100 + number))).collect()
}

async fn results(waiters: Vec<JoinHandle<Answer>>) -> Vec<u32> {
    join_all(waiters).await.into_iter().map(|answer| answer.unwrap().unwrap()).collect()
}

async fn time_to_refusal(operation: &Operation) -> Duration {
    let (_holder, start) = (Holder::start(operation, "k").await, Instant::now());
    assert_is!(retry(operation, "k").await, Err(Error::NotRun(Refusal::InProgress)));
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_is_rejected_at_once_by_default() {
    assert_eq!(time_to_refusal(&Rig::new().pay()).await, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_wait_runs_out_at_max_duration() {
    assert_eq!(time_to_refusal(&Rig::new().pay_with(waits())).await, SECOND * 30);
}

#[tokio::test(start_paused = true)]
async fn max_attempts_bounds_the_pauses() {
    for (attempts, waited) in [(0, 0), (1, 10), (3, 10 + 20 + 40)] {
        let rig = Rig::new();
        let pay = rig.pay_with(waits().wait_multiplier(2.0).wait_max_attempts(attempts));
        assert_eq!(time_to_refusal(&pay).await, MS * waited);
        assert_eq!(rig.ops_sent(is_claim), 2 + attempts as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_in_the_same_process_wakes_waiters_at_once() {
    let rig = Rig::new();
    let pay = rig.pay_with(waits().wait_delay(SECOND * 20));
    let (holder, waiting) = (Holder::start(&pay, "k").await, waiters(&pay, 50));
    sleep(SECOND).await;
    let start = Instant::now();
    holder.end(Ok(1)).await.unwrap();
    assert_eq!((results(waiting).await, start.elapsed()), (vec![1; 50], Duration::ZERO));
    sleep(MS).await;
    assert!(rig.engine.is_idle());
}

#[tokio::test(start_paused = true)]
async fn there_is_one_poll_per_key_however_many_wait() {
    let mut polls = Vec::new();
    for count in [1, 200] {
        let rig = Rig::new();
        let holder = Holder::start(&rig.peer().pay(), "k").await;
        let mut waiting = Vec::new();
        for _ in 0..count {
            waiting.extend(waiters(&rig.pay_with(waits()), 1));
            sleep(MS * 7).await;
        }
        sleep(SECOND * 10 - MS * 7 * count).await;
        polls.push(rig.ops_sent(is_claim) - count as usize);
        let start = Instant::now();
        holder.end(Ok(1)).await.unwrap();
        assert_eq!(results(waiting).await, vec![1; count as usize]);
        assert!(start.elapsed() <= SECOND);
    }
    assert!((10..30).contains(&polls[0]) && polls[1] <= polls[0], "{polls:?}");
}

#[tokio::test(start_paused = true)]
async fn another_waiter_polls_when_the_poller_leaves() {
    let rig = Rig::new();
    let holder = Holder::start(&rig.peer().pay(), "k").await;
    let mut waiting = waiters(&rig.pay_with(waits()), 3);
    sleep(SECOND).await;
    waiting.remove(0).abort();
    holder.end(Ok(1)).await.unwrap();
    assert_eq!(results(waiting).await, [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn one_waiter_runs_after_a_release() {
    let rig = Rig::new();
    let (here, there) = (rig.pay_with(waits()), rig.peer().pay_with(waits()));
    let holder = Holder::start(&here, "k").await;
    let waiting = Vec::from_iter(waiters(&here, 20).into_iter().chain(waiters(&there, 20)));
    sleep(SECOND).await;
    holder.end(Err(Bank::Unreachable)).await.unwrap_err();
    let results = results(waiting).await;
    assert_eq!((rig.ops_sent(is_completion), &results), (1, &vec![results[0]; 40]));
}

#[tokio::test(start_paused = true)]
async fn waiters_do_not_run_after_an_unknown_outcome() {
    let pay = Rig::new().pay_with(waits());
    let (holder, waiting) = (Holder::start(&pay, "k").await, waiters(&pay, 5));
    sleep(SECOND).await;
    holder.cancel().await;
    for answer in join_all(waiting).await {
        assert_is!(answer.unwrap(), Err(Error::MayHaveRun(Doubt::Unsettled)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_handler_decides_each_try() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let pay =
        Rig::new().pay().on_conflict(move |conflict| {
            log.lock().push((conflict.key, conflict.tries, conflict.waited));
            async move {
                if conflict.tries < 3 { ConflictAction::RetryIn(SECOND) } else { ConflictAction::Reject }
            }
        });
    assert_eq!(time_to_refusal(&pay).await, SECOND * 2);
    assert_eq!(*seen.lock(), [0, 1, 2].map(|pauses| ("k".to_owned(), pauses + 1, SECOND * pauses)));
}

#[tokio::test(start_paused = true)]
async fn a_conflict_handler_cannot_wait_past_max_duration() {
    for pause in [Duration::ZERO, Duration::MAX] {
        let pay = Rig::new().pay_with(waits().wait_max_duration(SECOND));
        let pay = pay.on_conflict(move |_| async move { ConflictAction::RetryIn(pause) });
        assert_eq!(time_to_refusal(&pay).await, SECOND);
    }
}
