//! `run_on`: an operation in a transaction of the engine's, its rivals, the leased mode and the cache.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::policy::OnUnknown;
use onceward::store::{Cache, MemoryCache, MemoryStore};
use onceward::{Doubt, Engine, Error, Policy, Refusal};
use onceward_e2e::Backend;
use onceward_servers::Relay;
use sqlx::Database;

use crate::bench::{Bench, Fault, Outcome, cancel_after, effect, is_in_progress, until, waits_for};

rules! {
    replays_are_answered_while_the_pool_is_exhausted,
    a_failure_rolls_its_writes_back_unless_it_asks_to_commit,
    an_undeclared_error_rolls_back_and_holds_nothing,
    an_engine_on_another_store_is_refused,
    cancelling_at_any_point_leaves_all_or_nothing,
    a_failed_statement_that_is_swallowed_never_parts_result_and_writes,
    racers_in_two_processes_all_get_the_one_result,
    duplicates_in_flight_are_rejected_or_wait,
    waiting_duplicates_hold_no_connection,
    duplicates_of_a_call_in_this_process_need_no_connection,
    both_modes_honour_each_others_records,
    work_may_outlast_the_lease_and_an_expired_key_runs_again,
    the_cache_is_filled_only_after_the_commit;
    on servers:
    duplicates_in_another_process_wait_with_no_connection,
    an_open_transaction_stalls_no_leased_batch,
    a_lost_reply_to_the_commit_is_no_success_and_a_retry_finds_out,
}

async fn leased(bench: &Bench<impl Backend>, key: &str, result: Result<i64, Fault>) -> Outcome {
    bench.operation().call(key).run(async |_| result).await
}

async fn a_failure_rolls_its_writes_back_unless_it_asks_to_commit<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    let faults = [
        ("k", 1, Fault::Released),
        ("k", 2, Fault::Unknown),
        ("k", 3, Fault::Kept),
        ("c", 4, Fault::Committed),
    ];
    for (key, n, fault) in faults {
        let failing = operation.call::<i64>(key).run_on(&bench.database, async |db, _| {
            effect::<S>(db, n).await?;
            Err(fault)
        });
        assert!(matches!(failing.await, Err(Error::Failed(_))));
    }
    assert!(matches!(bench.run_on(&operation, "k", 9).await, Err(Error::Failed(Fault::Kept))));
    assert!(matches!(bench.run_on(&operation, "c", 9).await, Err(Error::Failed(Fault::Committed))));
    assert_eq!(bench.effects().await, [4]);
}

async fn an_undeclared_error_rolls_back_and_holds_nothing<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    let failing = operation.call::<i64>("k").run_on(&bench.database, async |db, _| {
        effect::<S>(db, 1).await.unwrap();
        Err("it broke")
    });
    assert!(matches!(failing.await, Err(Error::Failed(_))));
    assert_eq!((bench.run_on(&operation, "k", 2).await.unwrap(), bench.effects().await), (2, vec![2]));
}

async fn an_engine_on_another_store_is_refused<S: Backend>(bench: Bench<S>) {
    let engine = Engine::new(MemoryStore::new());
    let (operation, inbox) =
        (engine.operation("test", Policy::new()).unwrap(), engine.inbox("g", Policy::new()).unwrap());
    let owned = bench.run_on(&operation, "k", 1).await.map(drop);
    let mut transaction = bench.begin().await;
    let unit = bench.store.unit(&mut transaction);
    let joined = operation.call("k").run_in(unit, async |db, _| effect::<S>(db, 1).await).await.map(drop);
    let marked = inbox.mark_if_first_seen(bench.store.unit(&mut transaction), "e").await.map(drop);
    transaction.commit().await.unwrap();
    for outcome in [owned, joined, marked.map_err(Error::widen)] {
        let Err(Error::NotRun(Refusal::Store(error))) = outcome else { panic!("{outcome:?}") };
        assert!(error.to_string().contains("memory://"), "{error}");
    }
    assert!(bench.effects().await.is_empty());
}

async fn cancelling_at_any_point_leaves_all_or_nothing<S: Backend>(bench: Bench<S>) {
    let (operation, mut expected) = (bench.waiting_operation(), Vec::new());
    for pauses in 1.. {
        let (key, n) = (pauses.to_string(), pauses * 10);
        let ended = cancel_after(pauses, bench.run_on(&operation, &key, n)).await;
        expected.push(bench.run_on(&operation, &key, n + 1).await.unwrap());
        assert_eq!(bench.effects().await, expected, "cancelled at pause {pauses}");
        if let Some(outcome) = ended {
            return assert_eq!(outcome.unwrap(), n);
        }
    }
}

async fn a_failed_statement_that_is_swallowed_never_parts_result_and_writes<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    let swallowing = operation.call("k").run_on(&bench.database, async |db, _| {
        let done = effect::<S>(db, 1).await;
        S::query(db, "SELECT n FROM nowhere".into()).await.unwrap_err();
        done
    });
    // Only PostgreSQL aborts the transaction.
    let (outcome, aborts) = (swallowing.await, S::Db::NAME == "PostgreSQL");
    assert!(matches!((aborts, &outcome), (true, Err(Error::NotRun(_))) | (false, Ok(1))), "{outcome:?}");
    let retry = bench.run_on(&operation, "k", 2).await.unwrap();
    assert_eq!((retry, bench.effects().await), (if aborts { 2 } else { 1 }, vec![retry]));
}

async fn racers_in_two_processes_all_get_the_one_result<S: Backend>(bench: Bench<S>) {
    let (benches, mut winners) = ([&bench, &bench.neighbour().await], Vec::new());
    for round in 0..5 {
        let racers = (0..20).map(async |racer| {
            let bench = benches[racer % 2];
            bench
                .run_on(&bench.waiting_operation(), &round.to_string(), round * 100 + racer as i64)
                .await
                .unwrap()
        });
        let results = join_all(racers).await;
        assert_eq!(results, [results[0]; 20]);
        winners.push(results[0]);
    }
    assert_eq!(bench.effects().await, winners);
}

async fn duplicates_in_flight_are_rejected_or_wait<S: Backend>(bench: Bench<S>) {
    let (neighbour, waiting) = (bench.neighbour().await, bench.waiting_operation());
    for (key, n, commits, winner) in [("a", 1, true, 1), ("b", 3, false, 4)] {
        let holder = bench.hold(key, n).await;
        assert!(is_in_progress(&bench.run_on(&bench.operation(), key, 9).await));
        if !bench.has_one_writer() {
            assert!(is_in_progress(&neighbour.run_on(&neighbour.operation(), key, 9).await));
        }
        assert_eq!(waits_for(bench.run_on(&waiting, key, n + 1), holder.end(commits)).await.unwrap(), winner);
    }
    assert_eq!(bench.effects().await, [1, 4]);
}

async fn waiting_duplicates_hold_no_connection<S: Backend>(bench: Bench<S>) {
    let waiting = bench.waiting_operation();
    bench.run_on(&waiting, "old", 1).await.unwrap();
    let holder = bench.hold("k", 2).await;
    let other_keys = async {
        until(async || bench.engine.in_flight() == 201).await;
        assert_eq!(bench.run_on(&waiting, "old", 9).await.unwrap(), 1);
        if !bench.has_one_writer() {
            assert_eq!(bench.run_on(&waiting, "new", 3).await.unwrap(), 3);
        }
        drop(join_all((0..4).map(async |_| bench.database.pool().acquire().await.unwrap())).await);
        holder.end(true).await;
    };
    let duplicates = join_all((0..200).map(async |_| bench.run_on(&waiting, "k", 9).await.unwrap()));
    assert_eq!(tokio::join!(duplicates, other_keys).0, [2; 200]);
}

async fn duplicates_of_a_call_in_this_process_need_no_connection<S: Backend>(bench: Bench<S>) {
    let holder = bench.hold("k", 1).await;
    let rest_of_the_pool =
        join_all((0..4).map(async |_| bench.database.pool().acquire().await.unwrap())).await;
    assert!(is_in_progress(&bench.run_on(&bench.operation(), "k", 9).await));
    drop(rest_of_the_pool);
    holder.end(true).await;
}

async fn duplicates_in_another_process_wait_with_no_connection<S: Backend>(bench: Bench<S>) {
    let (neighbour, holder) = (bench.neighbour().await, bench.hold("k", 1).await);
    let waiting = neighbour.waiting_operation();
    let other_key = async {
        until(async || neighbour.engine.in_flight() == 10).await;
        assert_eq!(neighbour.run_on(&waiting, "new", 2).await.unwrap(), 2);
        holder.end(true).await;
    };
    let duplicates = join_all((0..10).map(async |_| neighbour.run_on(&waiting, "k", 9).await.unwrap()));
    assert_eq!(tokio::join!(duplicates, other_key).0, [1; 10]);
}

async fn both_modes_honour_each_others_records<S: Backend>(bench: Bench<S>) {
    let operation = bench.operation();
    leased(&bench, "leased", Ok(1)).await.unwrap();
    assert_eq!(bench.run_on(&operation, "leased", 9).await.unwrap(), 1);

    let holder = bench.hold("transactional", 2).await;
    assert!(is_in_progress(&leased(&bench, "transactional", Ok(9)).await));
    holder.end(true).await;
    assert_eq!(leased(&bench, "transactional", Ok(9)).await.unwrap(), 2);

    let timing_out = operation.call::<i64>("unknown").run(async |_| {
        assert!(is_in_progress(&bench.run_on(&operation, "unknown", 9).await));
        Err(Fault::Unknown)
    });
    timing_out.await.unwrap_err();
    assert!(matches!(bench.run_on(&operation, "unknown", 9).await, Err(Error::MayHaveRun(Doubt::Unsettled))));
    let rerunning = bench.operation_with(Policy::new().on_unknown(OnUnknown::Rerun));
    for n in [3, 9] {
        assert_eq!(bench.run_on(&rerunning, "unknown", n).await.unwrap(), 3);
    }
    assert_eq!(bench.effects().await, [2, 3]);
}

async fn work_may_outlast_the_lease_and_an_expired_key_runs_again<S: Backend>(bench: Bench<S>) {
    let moment = Duration::from_millis(50);
    let brief = bench.operation_with(Policy::new().lease(moment).ttl(moment).on_unknown(OnUnknown::Rerun));
    let slow = brief.call("k").run_on(&bench.database, async |db, _| {
        tokio::time::sleep(moment * 3).await;
        assert!(is_in_progress(&bench.run_on(&brief, "k", 9).await));
        effect::<S>(db, 1).await
    });
    assert_eq!(slow.await.unwrap(), 1);
    until(async || bench.run_on(&brief, "k", 2).await.unwrap() == 2).await;
    assert_eq!(bench.effects().await, [1, 2]);
}

async fn the_cache_is_filled_only_after_the_commit<S: Backend>(mut bench: Bench<S>) {
    let cache = Arc::new(MemoryCache::new(100, 1 << 20));
    bench.engine = Engine::builder(bench.store.clone()).cache(cache.clone()).build().unwrap();
    let is_cached = async |key| {
        let id = bench.engine.admin().find(key).await.unwrap()[0].id;
        cache.get(id).await.unwrap().is_some()
    };
    bench.hold("owned", 8).await.end(false).await;
    assert_eq!(bench.run_on(&bench.operation(), "owned", 1).await.unwrap(), 1);
    assert!(is_cached("owned").await);

    // The second call replays what only this transaction can see.
    let mut transaction = bench.begin().await;
    for _ in 0..2 {
        assert_eq!(bench.run_in(&mut transaction, "joined", 9).await.unwrap(), 9);
    }
    transaction.rollback().await.unwrap();
    for n in [2, 9] {
        assert_eq!(
            bench.restarting(async |transaction| bench.run_in(transaction, "joined", n).await).await,
            2
        );
    }
    until(async || is_cached("joined").await).await;

    bench.database.pool().close().await;
    for (key, n) in [("owned", 1), ("joined", 2)] {
        assert_eq!(bench.run_on(&bench.operation(), key, 9).await.unwrap(), n);
    }
    assert!(matches!(
        bench.run_on(&bench.operation(), "new", 9).await,
        Err(Error::NotRun(Refusal::Store(_)))
    ));
}

async fn an_open_transaction_stalls_no_leased_batch<S: Backend>(bench: Bench<S>) {
    let (neighbour, holder) = (bench.neighbour().await, bench.hold("7", 1).await);
    let outcomes = join_all((0..50).map(async |n| leased(&neighbour, &n.to_string(), Ok(n)).await)).await;
    for (n, outcome) in (0..).zip(outcomes) {
        assert!(
            if n == 7 { is_in_progress(&outcome) } else { matches!(outcome, Ok(got) if got == n) },
            "{outcome:?}"
        );
    }
    holder.end(true).await;
}

async fn replays_are_answered_while_the_pool_is_exhausted<S: Backend>(bench: Bench<S>) {
    let operation = bench.waiting_operation();
    assert_eq!(bench.run_on(&operation, "k", 1).await.unwrap(), 1);
    let whole_pool = join_all((0..5).map(|_| bench.database.pool().acquire())).await;
    let replays = join_all((0..20).map(|_| bench.run_on(&operation, "k", 9))).await;
    assert!(replays.iter().all(|replay| matches!(replay, Ok(1))), "{replays:?}");
    drop(whole_pool);
    assert_eq!(bench.run_on(&operation, "new", 2).await.unwrap(), 2);
}

async fn a_lost_reply_to_the_commit_is_no_success_and_a_retry_finds_out<S: Backend>(bench: Bench<S>) {
    let relay = Relay::to(&bench.url);
    let far = bench.neighbour_at(&relay.url_in_the_clear()).await;
    let operation = far.waiting_operation();
    let call = operation.call("k").run_on(&far.database, async |db, _| {
        relay.drop_reply_to(b"COMMIT");
        effect::<S>(db, 1).await
    });
    let outcome = call.await;
    assert!(matches!(outcome, Err(Error::MayHaveRun(Doubt::CommitUnconfirmed(_)))), "{outcome:?}");
    assert_eq!(far.run_on(&operation, "k", 9).await.unwrap(), 1);
    assert_eq!(bench.effects().await, [1]);
}
