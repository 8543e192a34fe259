//! `StepCall::run_on`: a step in a transaction, inside a leased operation.

use std::time::Duration;

use onceward::policy::OnConflict;
use onceward::{Engine, Error, Policies, Policy, Refusal};
use onceward_e2e::{Backend, Connection};
use onceward_testkit::FaultyStore;
use tokio::sync::Notify;

use crate::bench::{Bench, Fault, Outcome, effect};

rules! {
    a_failed_step_rolls_back_and_a_finished_one_is_skipped,
    a_step_that_was_cut_off_runs_again,
    a_step_that_committed_unrecorded_does_not_run_again,
    a_transactional_operation_has_no_steps,
}

/// An operation of one step, which fails after it unless it `succeeds`.
async fn checkout<S: Backend>(
    bench: &Bench<S>,
    succeeds: bool,
    reserve: impl AsyncFnOnce(&mut Connection<S>) -> Result<i64, Fault>,
) -> Outcome {
    let policy = Policy::new().on_conflict(OnConflict::Wait);
    let operation = bench.operation_with(policy).resumable();
    let call = operation.call("k").run(async |attempt| {
        let n =
            attempt.prepare_step("reserve").run_on(&bench.database, async |db, _| reserve(db).await).await?;
        if succeeds { Ok(n) } else { Err(Error::Failed(Fault::Released)) }
    });
    call.await.map_err(Error::flatten)
}

async fn a_failed_step_rolls_back_and_a_finished_one_is_skipped<S: Backend>(bench: Bench<S>) {
    let failing = checkout(&bench, true, async |db| effect::<S>(db, 8).await.and(Err(Fault::Released)));
    assert!(matches!(failing.await, Err(Error::Failed(Fault::Released))));
    checkout(&bench, false, async |db| effect::<S>(db, 1).await).await.unwrap_err();
    assert_eq!(checkout(&bench, true, async |db| effect::<S>(db, 9).await).await.unwrap(), 1);
    assert_eq!(bench.effects().await, [1]);
}

async fn a_step_that_was_cut_off_runs_again<S: Backend>(bench: Bench<S>) {
    let written = Notify::new();
    let hanging = checkout(&bench, true, async |db| {
        effect::<S>(db, 9).await?;
        written.notify_one();
        std::future::pending().await
    });
    tokio::select! {
        outcome = hanging => panic!("{outcome:?}"),
        () = written.notified() => {}
    }
    assert_eq!(checkout(&bench, true, async |db| effect::<S>(db, 1).await).await.unwrap(), 1);
    assert_eq!(bench.effects().await, [1]);
}

async fn a_step_that_committed_unrecorded_does_not_run_again<S: Backend>(bench: Bench<S>) {
    let (mut doomed, store) = (bench.neighbour().await, FaultyStore::new(bench.store.clone()));
    let faults = store.faults();
    // Only this engine's lease has to lapse. The others keep the default, so that a slow machine can't make them lose it.
    let short_lease = Policies::new().defaults(Policy::new().lease(Duration::from_millis(500)));
    doomed.engine = Engine::builder(store).policies(short_lease).build().unwrap();
    let unrecorded = checkout(&doomed, true, async |db| {
        faults.down();
        effect::<S>(db, 1).await
    });
    tokio::select! {
        _ = unrecorded => {}
        () = crate::bench::until(async || !bench.effects().await.is_empty()) => {}
    }
    assert_eq!(bench.engine.admin().find("k").await.unwrap()[0].open_steps, ["reserve"]);
    assert_eq!(checkout(&bench, true, async |db| effect::<S>(db, 9).await).await.unwrap(), 1);
    assert_eq!(bench.effects().await, [1]);
}

async fn a_transactional_operation_has_no_steps<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    let call = operation.call("k").run_on(&bench.database, async |_, attempt| {
        attempt.step("charge", async |_| Ok::<_, Fault>(1)).await
    });
    assert!(matches!(call.await, Err(Error::Failed(Error::NotRun(Refusal::Invalid(_))))));
}
