//! Results that a store never takes, although it works.

use futures_util::future::join_all;
use onceward::admin::KeyState;
use onceward::store::{MemoryCache, Op};
use onceward::{Doubt, Error, Operation};
use onceward_testkit::Fault;

use crate::support::*;

const LIMIT: usize = 20_000;

fn is_too_large(op: &Op) -> bool {
    op.action.write().is_some_and(|write| write.size() > LIMIT)
}

fn limit_writes(rig: &Rig, fault: Fault) {
    rig.faults.decide(move |ops| if ops.iter().any(is_too_large) { fault } else { Fault::Delay(MS) });
}

async fn report(pay: &Operation, key: &str, size: usize) -> Result<usize, Error<()>> {
    pay.call(key).run(|_| async { Ok("x".repeat(size)) }).await.map(|text| text.len())
}

#[tokio::test(start_paused = true)]
async fn a_result_that_the_store_never_takes_ends_as_done_and_not_stored() {
    for fault in [Fault::Refuse, Fault::LoseRequest, Fault::Hang] {
        let rig = Rig::with(|engine| engine.cache(MemoryCache::default()));
        limit_writes(&rig, fault);
        assert_eq!(report(&rig.pay(), "k", LIMIT).await.unwrap(), LIMIT);
        sleep(LEASE * 2).await;
        assert!(rig.engine.is_idle(), "{fault:?}");
        assert_is!(report(&rig.pay(), "k", 1).await, Err(Error::MayHaveRun(Doubt::NotStored)));
    }
}

#[tokio::test(start_paused = true)]
async fn its_neighbours_in_a_batch_keep_their_results_and_their_claims() {
    let rig = Rig::new();
    limit_writes(&rig, Fault::Refuse);
    let (pay, keys) = (rig.pay(), Vec::from_iter((0..60).map(|key| (key.to_string(), key))));
    let size = |number: u32| if number.is_multiple_of(4) { LIMIT } else { 10 };
    let calls = keys.iter().map(async |(key, number)| {
        sleep(MS * (number / 20) * 20).await;
        assert_eq!(report(&pay, key, size(*number)).await.unwrap(), size(*number));
    });
    join_all(calls).await;
    sleep(LEASE).await;
    for (key, number) in &keys {
        assert_eq!(report(&pay, key, 1).await.ok(), (size(*number) < LIMIT).then_some(10), "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn outages_that_come_and_go_lose_no_result() {
    let rig = Rig::new();
    let (holder, mut batches) = (Holder::start(&rig.pay(), "k").await, 0);
    rig.faults.decide(move |ops| {
        batches += 1;
        if ops.iter().any(is_completion) || batches % 20 > 10 { Fault::LoseRequest } else { Fault::Pass }
    });
    holder.end(Ok(1)).await.unwrap();
    sleep(LEASE * 10).await;
    let completions = rig.faults.log().into_iter().flat_map(|batch| batch.ops).filter(is_completion);
    assert!(
        completions.into_iter().all(|op| contains(op.action.write().unwrap().result.as_ref().unwrap(), "1"))
    );
    rig.faults.heal();
    sleep(SECOND * 2).await;
    assert_eq!(retry(&rig.pay(), "k").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_step_result_that_the_store_never_takes_is_not_retried_for_ever() {
    for (ending, state) in [(Ok(1), KeyState::Done), (Err(Bank::Unreachable), KeyState::Unknown)] {
        let rig = Rig::new();
        limit_writes(&rig, Fault::Refuse);
        let pay = rig.pay();
        let call = pay.call("k").run(|attempt| async move {
            attempt.step("large", |_| async { Ok::<_, Bank>("x".repeat(LIMIT)) }).await.unwrap();
            ending
        });
        assert_eq!(call.await.ok(), ending.ok());
        sleep(LEASE * 3).await;
        assert_eq!((rig.state("k").await, rig.engine.is_idle()), (Some(state), true));
    }
}
