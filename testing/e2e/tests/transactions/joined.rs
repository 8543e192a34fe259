//! `run_in`: an operation inside the caller's transaction.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use onceward::{Error, Refusal};
use onceward_e2e::Backend;

use crate::bench::{Bench, Fault, Outcome, cancel_after, effect, is_in_progress, waits_for};

rules! {
    claim_writes_and_result_commit_or_roll_back_with_the_caller,
    an_error_or_a_panic_leaves_the_callers_transaction_as_it_was,
    cancelling_at_any_point_leaves_all_or_nothing_to_commit,
    a_committed_duplicate_raises_no_error_in_the_callers_transaction,
    a_stale_snapshot_gets_the_replay_or_is_told_to_restart,
    of_two_transactions_one_wins_and_the_other_runs_if_it_rolls_back,
    a_rival_that_has_not_committed_is_in_progress_whatever_its_fingerprint,
}

async fn claim_writes_and_result_commit_or_roll_back_with_the_caller<S: Backend>(bench: Bench<S>) {
    let mut transaction = bench.begin().await;
    assert_eq!(bench.run_in(&mut transaction, "k", 1).await.unwrap(), 1);
    assert_eq!(bench.run_in(&mut transaction, "k", 9).await.unwrap(), 1);
    assert!(bench.effects().await.is_empty());
    transaction.rollback().await.unwrap();

    for n in [2, 3] {
        assert_eq!(bench.restarting(async |transaction| bench.run_in(transaction, "k", n).await).await, 2);
    }
    assert_eq!(bench.effects().await, [2]);
}

async fn an_error_or_a_panic_leaves_the_callers_transaction_as_it_was<S: Backend>(bench: Bench<S>) {
    let (operation, mut transaction) = (bench.operation(), bench.begin().await);
    effect::<S>(&mut transaction, 1).await.unwrap();
    for ending in ["released", "unknown", "failed statement", "panic"] {
        let call = operation.call::<()>("k").run_in(bench.store.unit(&mut transaction), async |db, _| {
            effect::<S>(db, 9).await?;
            Err(match ending {
                "released" => Fault::Released,
                "unknown" => Fault::Unknown,
                "panic" => panic!("the panic that the test asks for"),
                _ => Fault::Sql(S::query(db, "SELECT n FROM nowhere".into()).await.unwrap_err().to_string()),
            })
        });
        let outcome = AssertUnwindSafe(call).catch_unwind().await;
        assert!(
            matches!((ending, &outcome), ("panic", Err(_)) | (_, Ok(Err(Error::Failed(_))))),
            "{outcome:?}"
        );
    }
    effect::<S>(&mut transaction, 2).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(bench.run_on(&operation, "k", 3).await.unwrap(), 3);
    assert_eq!(bench.effects().await, [1, 2, 3]);
}

async fn cancelling_at_any_point_leaves_all_or_nothing_to_commit<S: Backend>(bench: Bench<S>) {
    let mut expected = Vec::new();
    for pauses in 1.. {
        let (key, n, mut transaction) = (pauses.to_string(), pauses * 10, bench.begin().await);
        effect::<S>(&mut transaction, n).await.unwrap();
        let ended = cancel_after(pauses, bench.run_in(&mut transaction, &key, n + 1)).await;
        effect::<S>(&mut transaction, n + 3).await.unwrap();
        transaction.commit().await.unwrap();
        expected.extend([n, bench.run_on(&bench.operation(), &key, n + 2).await.unwrap(), n + 3]);
        assert_eq!(bench.effects().await, expected, "cancelled at pause {pauses}");
        if let Some(outcome) = ended {
            return assert_eq!(outcome.unwrap(), n + 1);
        }
    }
}

async fn a_committed_duplicate_raises_no_error_in_the_callers_transaction<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    bench.run_on(&operation, "k", 1).await.unwrap();
    let mut transaction = bench.begin().await;
    effect::<S>(&mut transaction, 2).await.unwrap();
    assert_eq!(bench.run_in(&mut transaction, "k", 9).await.unwrap(), 1);
    let call = operation.call("k").arguments("others");
    let mismatch =
        call.run_in(bench.store.unit(&mut transaction), async |db, _| effect::<S>(db, 9).await).await;
    assert!(matches!(mismatch, Err(Error::NotRun(Refusal::RequestMismatch))));
    effect::<S>(&mut transaction, 3).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(bench.effects().await, [1, 2, 3]);
}

async fn a_stale_snapshot_gets_the_replay_or_is_told_to_restart<S: Backend>(bench: Bench<S>) {
    bench.query("CREATE TABLE other (n BIGINT)").await;
    let mut stale = bench.begin().await;
    S::query(&mut stale, "SELECT n FROM other".into()).await.unwrap();
    bench.run_on(&bench.operation(), "k", 1).await.unwrap();
    let outcome = bench.run_in(&mut stale, "k", 9).await;
    assert!(matches!(outcome, Ok(1) | Err(Error::NotRun(Refusal::Restart(_)))), "{outcome:?}");
    stale.rollback().await.unwrap();
    assert_eq!(bench.run_in(&mut bench.begin().await, "k", 9).await.unwrap(), 1);
}

async fn of_two_transactions_one_wins_and_the_other_runs_if_it_rolls_back<S: Backend>(bench: Bench<S>) {
    let neighbour = bench.neighbour().await;
    for (key, n, commits, winner) in [("a", 1, true, 1), ("b", 3, false, 4)] {
        let mut first = bench.begin().await;
        bench.run_in(&mut first, key, n).await.unwrap();
        let second = neighbour.restarting(async |second| neighbour.run_in(second, key, n + 1).await);
        let end = async { if commits { first.commit().await } else { first.rollback().await }.unwrap() };
        assert_eq!(waits_for(second, end).await, winner);
    }
    assert_eq!(bench.effects().await, [1, 4]);
}

async fn a_rival_that_has_not_committed_is_in_progress_whatever_its_fingerprint<S: Backend>(bench: Bench<S>) {
    let (operation, holder, mut transaction) =
        (bench.operation(), bench.hold("k", 1).await, bench.begin().await);
    let call = operation.call("k").arguments("others");
    let outcome: Outcome = call.run_in(bench.store.unit(&mut transaction), async |_, _| Ok(9)).await;
    assert!(is_in_progress(&outcome), "{outcome:?}");
    holder.end(true).await;
    effect::<S>(&mut transaction, 2).await.unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(bench.effects().await, [1, 2]);
}
