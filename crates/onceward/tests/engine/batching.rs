//! Round trips are shared.

use std::time::Duration;

use futures_util::future::join_all;
use onceward::store::{Capacity, MemoryStore};
use onceward::{Engine, Error, Operation, Policy, Refusal};
use onceward_testkit::{Fault, Faults, FaultyStore, TokioClock};

use crate::support::*;

fn sizes(rig: &Rig) -> Vec<usize> {
    rig.faults.log().iter().map(|batch| batch.ops.len()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_is_sent_at_once_and_a_replay_takes_one_trip_and_writes_nothing() {
    let (rig, start) = (Rig::new(), Instant::now());
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    assert_eq!(sizes(&rig), [1, 1]);
    let before = rig.record("k").await;
    retry(&rig.pay(), "k").await.unwrap();
    assert_eq!((sizes(&rig).len(), start.elapsed(), rig.record("k").await), (3, Duration::ZERO, before));
}

#[tokio::test(start_paused = true)]
async fn calls_are_gathered_while_a_batch_is_in_flight() {
    let rig = Rig::new();
    rig.faults.once(Fault::Delay(SECOND), is_claim);
    let mut calls = Vec::new();
    for key in 0..50 {
        calls.push(spawn_call(&rig.pay(), &key.to_string(), Ok(key)));
        sleep(MS).await;
    }
    for (key, call) in (0..).zip(calls) {
        assert_eq!(call.await.unwrap().unwrap(), key);
    }
    assert_eq!(sizes(&rig), [1, 49, 50]);
}

fn with_two_lanes() -> (Operation, Faults) {
    let store = FaultyStore::new(MemoryStore::new().with_clock(TokioClock::new()));
    let (faults, capacity) = (store.faults(), Capacity { lanes: 2, ..Capacity::default() });
    (Engine::new(store.with_capacity(capacity)).operation("pay", Policy::new()).unwrap(), faults)
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_is_overtaken_does_not_revive_an_ended_lease() {
    let (pay, faults) = with_two_lanes();
    let holder = Holder::start(&pay, "k").await;
    faults.once(Fault::Delay(SECOND), |_| true);
    sleep(LEASE / 3 + SECOND / 2).await;
    assert_is!(holder.end(Err(Bank::TimedOut)).await, Err(Error::MayHaveRun(_)));
    sleep(SECOND).await;
    assert_is!(retry(&pay, "k").await, Err(Error::MayHaveRun(_)));
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_gets_past_a_stalled_batch() {
    let ((pay, faults), start) = (with_two_lanes(), Instant::now());
    faults.once(Fault::Delay(2 * SECOND), is_claim);
    let stalled = spawn_call(&pay, "stalled", Ok(0));
    sleep(MS).await;
    assert_eq!(ends(&pay, "k", Ok(1)).await.unwrap(), 1);
    assert!(start.elapsed() <= 110 * MS && !stalled.is_finished());
}

#[tokio::test(start_paused = true)]
async fn completions_go_before_new_claims_and_a_batch_is_bounded() {
    let rig = Rig::new();
    let (pay, holder) = (rig.pay(), Holder::start(&rig.pay(), "held").await);
    rig.faults.once(Fault::Delay(SECOND), is_claim);
    let mut calls = vec![spawn_call(&pay, "slow", Ok(0))];
    sleep(MS).await;
    calls.extend((0..1200).map(|key| spawn_call(&pay, &key.to_string(), Ok(key))));
    sleep(MS).await;
    holder.end(Ok(1)).await.unwrap();
    assert!(join_all(calls).await.iter().all(|answer| matches!(answer, Ok(Ok(_)))));
    let (first, held) = (&rig.faults.log()[2].ops[0], rig.info("held").await.id);
    assert!(is_completion(first) && first.id == held);
    assert_eq!(sizes(&rig).into_iter().max(), Some(512));
}

#[tokio::test(start_paused = true)]
async fn a_thousand_duplicates_share_one_row() {
    let rig = Rig::new();
    let pay = rig.pay();
    let answers = join_all((0..1000).map(|value| ends(&pay, "k", Ok(value)))).await;
    let refused = answers.iter().filter(|answer| matches!(answer, Err(Error::NotRun(Refusal::InProgress))));
    assert_eq!((refused.count(), sizes(&rig)), (999, vec![1, 1]));
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_that_shares_a_row_is_still_judged_by_its_own_fingerprint() {
    let pay = Rig::new().pay();
    let call =
        |amount: u32| pay.call("k").arguments(&amount).run(move |_| async move { Ok::<_, ()>(amount) });
    assert_is!(tokio::join!(biased; call(1), call(2)), (Ok(1), Err(Error::NotRun(Refusal::RequestMismatch))));
}

#[tokio::test(start_paused = true)]
async fn a_bulky_write_holds_up_no_small_ones() {
    let rig = Rig::new();
    rig.faults.once(Fault::Delay(SECOND * 2), is_completion);
    let pay = rig.pay();
    let bulky = pay.call("bulky").run(|_| async { Ok::<_, ()>("x".repeat(1 << 20)) });
    let small = async {
        sleep(MS).await;
        let start = Instant::now();
        ends(&pay, "small", Ok(1)).await.unwrap();
        start.elapsed()
    };
    assert_eq!(tokio::join!(bulky, small).1, Duration::ZERO);
    let replay = pay.call::<String>("bulky").run(|_| async { Err(()) }).await;
    assert_eq!(replay.unwrap().len(), 1 << 20);
}

#[tokio::test(start_paused = true)]
async fn few_replays_of_large_results_share_a_batch() {
    let rig = Rig::new();
    let (pay, keys) = (rig.pay(), Vec::from_iter((0..12).map(|key| key.to_string())));
    let call = |key| pay.call(key).run(|_| async { Ok::<_, ()>("r".repeat(4 << 20)) });
    for key in keys.iter().chain(&keys[..1]) {
        call(key).await.unwrap();
    }
    let before = sizes(&rig).len();
    assert!(join_all(keys.iter().map(|key| call(key))).await.iter().all(Result::is_ok));
    assert_eq!(sizes(&rig)[before..], [3; 4]);
}
