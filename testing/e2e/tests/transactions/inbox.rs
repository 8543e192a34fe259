//! The inbox: `process`, `mark_if_first_seen`, `mark_batch` and the leased forms.

use std::time::Duration;

use onceward::policy::{OnUnknown, Span};
use onceward::{Error, Handled, Inbox, Policy, Refusal, Timestamp};
use onceward_e2e::Backend;
use sqlx::Transaction;
use tokio::sync::{Barrier, Notify};

use crate::bench::{Bench, Fault, cancel_after, effect, until, waits_for};

rules! {
    each_group_processes_each_event_once,
    a_handlers_error_undoes_the_claim_and_the_event_is_retried,
    a_batch_gives_the_new_events_in_their_order_and_each_id_once,
    a_batch_has_up_to_ten_thousand_events,
    a_cancelled_batch_marks_none,
    each_form_waits_for_a_rival_and_handles_the_event_if_that_rolls_back,
    an_event_under_a_lease_is_busy_and_runs_again_after_a_crash,
    an_event_that_stays_held_is_busy_and_never_seen_or_left_out,
    retention_is_seven_days_or_as_set_and_no_payload_is_stored;
    on servers:
    the_loser_of_a_deadlock_is_told_to_restart,
}

fn inbox(bench: &Bench<impl Backend>) -> Inbox {
    bench.engine.inbox("billing", Policy::new()).unwrap()
}

async fn process<S: Backend>(
    bench: &Bench<S>,
    inbox: &Inbox,
    transaction: &mut Transaction<'_, S::Db>,
    id: &str,
    n: i64,
) -> Handled<i64, Fault> {
    inbox.process(bench.store.unit(transaction), id, async |db| effect::<S>(db, n).await).await
}

/// Marks a poll in a transaction of its own.
async fn mark<'a, S: Backend>(bench: &Bench<S>, ids: &[&'a str]) -> Vec<&'a str> {
    let inbox = inbox(bench);
    bench.restarting(async |open| inbox.mark_batch(bench.store.unit(open), ids.to_vec(), |id| id).await).await
}

async fn each_group_processes_each_event_once<S: Backend>(bench: Bench<S>) {
    for (group, n, is_new) in [("billing", 1, true), ("billing", 9, false), ("audit", 2, true)] {
        let (inbox, mut transaction) =
            (bench.engine.inbox(group, Policy::new()).unwrap(), bench.begin().await);
        let handled = process(&bench, &inbox, &mut transaction, "e", n).await;
        assert!(handled.should_ack());
        assert_eq!(matches!(handled, Handled::Processed(got) if got == n), is_new);
        assert!(!inbox.mark_if_first_seen(bench.store.unit(&mut transaction), "e").await.unwrap());
        transaction.commit().await.unwrap();
    }
    assert_eq!(bench.effects().await, [1, 2]);
}

async fn a_handlers_error_undoes_the_claim_and_the_event_is_retried<S: Backend>(bench: Bench<S>) {
    let (inbox, mut transaction) = (inbox(&bench), bench.begin().await);
    let failing = async |db: &mut _| effect::<S>(db, 9).await.and(Err::<(), _>(Fault::Kept));
    let handled = inbox.process(bench.store.unit(&mut transaction), "e", failing).await;
    assert!(!handled.should_ack() && matches!(handled, Handled::Failed(Error::Failed(Fault::Kept))));
    transaction.commit().await.unwrap();

    let mut transaction = bench.begin().await;
    assert!(matches!(process(&bench, &inbox, &mut transaction, "e", 1).await, Handled::Processed(1)));
    transaction.commit().await.unwrap();
    assert_eq!(bench.effects().await, [1]);
}

async fn a_batch_gives_the_new_events_in_their_order_and_each_id_once<S: Backend>(bench: Bench<S>) {
    assert!(mark(&bench, &[]).await.is_empty());
    assert_eq!(mark(&bench, &["m", "b"]).await, ["m", "b"]);
    assert_eq!(
        mark(&bench, &["z", "b", "B", "z", "b ", "'; --", "m", "a"]).await,
        ["z", "B", "b ", "'; --", "a"]
    );
    assert!(mark(&bench, &["a", "z"]).await.is_empty());

    let (inbox, mut transaction) = (inbox(&bench), bench.begin().await);
    let with_no_id = inbox.mark_batch(bench.store.unit(&mut transaction), ["new", ""], |id| id).await;
    assert!(matches!(with_no_id, Err(Error::NotRun(Refusal::InvalidKey(_)))));
    transaction.commit().await.unwrap();
    assert_eq!(mark(&bench, &["new"]).await, ["new"]);
}

async fn a_batch_has_up_to_ten_thousand_events<S: Backend>(bench: Bench<S>) {
    let ids = Vec::from_iter((0..=10_000).map(|n| n.to_string()));
    let ids = Vec::from_iter(ids.iter().map(String::as_str));
    let (inbox, mut transaction) = (inbox(&bench), bench.begin().await);
    let too_many = inbox.mark_batch(bench.store.unit(&mut transaction), &ids, |id| id).await;
    assert!(matches!(too_many, Err(Error::NotRun(Refusal::Invalid(_)))));
    transaction.commit().await.unwrap();
    assert!(mark(&bench, &ids[1..]).await == ids[1..]);
    assert_eq!(mark(&bench, &ids[..100]).await, ["0"]);
}

async fn a_cancelled_batch_marks_none<S: Backend>(bench: Bench<S>) {
    for pauses in 1.. {
        let (inbox, mut transaction) = (inbox(&bench), bench.begin().await);
        let ids = [&*format!("a{pauses}"), &*format!("b{pauses}")];
        let ended =
            cancel_after(pauses, inbox.mark_batch(bench.store.unit(&mut transaction), ids, |id| id)).await;
        transaction.commit().await.unwrap();
        let unmarked = mark(&bench, &ids).await;
        match ended {
            None => assert_eq!(unmarked, ids, "cancelled at pause {pauses}"),
            Some(new) => return assert_eq!((new.unwrap(), unmarked), (ids.to_vec(), vec![])),
        }
    }
}

async fn each_form_waits_for_a_rival_and_handles_the_event_if_that_rolls_back<S: Backend>(bench: Bench<S>) {
    let neighbour = bench.neighbour().await;
    let (ours, theirs) = (inbox(&bench), inbox(&neighbour));
    for (form, commits) in
        ["process", "mark", "batch"].into_iter().flat_map(|form| [(form, true), (form, false)])
    {
        let (id, mut rival) = (format!("{form} {commits}"), neighbour.begin().await);
        assert!(theirs.mark_if_first_seen(neighbour.store.unit(&mut rival), &id).await.unwrap());
        let is_new = bench.restarting(async |transaction| {
            let unit = bench.store.unit(transaction);
            match form {
                "mark" => ours.mark_if_first_seen(unit, &id).await,
                "batch" => Ok(ours.mark_batch(unit, [&id, &format!("{id}+")], |id| id).await?.len() == 2),
                _ => match ours.process(unit, &id, async |_| Ok(())).await {
                    Handled::Processed(()) => Ok(true),
                    Handled::Duplicate => Ok(false),
                    Handled::Busy => panic!("it did not wait"),
                    Handled::Failed(error) => Err(error),
                },
            }
        });
        let end = async { if commits { rival.commit().await } else { rival.rollback().await }.unwrap() };
        assert_eq!(waits_for(is_new, end).await, !commits, "{id}");
    }
}

async fn an_event_under_a_lease_is_busy_and_runs_again_after_a_crash<S: Backend>(bench: Bench<S>) {
    let (inbox, entered) = (inbox(&bench), Notify::new());
    let handle = async |id, result: Result<(), ()>| inbox.handle_at_least_once(id, async |_| result).await;
    for id in ["leased", "marked"] {
        let crashing = inbox.handle_at_least_once(id, async |_| {
            let (duplicate, mut transaction) = (handle(id, Ok(())).await, bench.begin().await);
            assert!(!duplicate.should_ack() && matches!(duplicate, Handled::Busy));
            assert!(matches!(process(&bench, &inbox, &mut transaction, id, 9).await, Handled::Busy));
            transaction.commit().await.unwrap();
            entered.notify_one();
            std::future::pending::<Result<(), ()>>().await
        });
        tokio::select! {
            handled = crashing => panic!("{handled:?}"),
            () = entered.notified() => until(async || bench.engine.is_idle()).await,
        }
    }
    assert!(matches!(handle("leased", Err(())).await, Handled::Failed(Error::MayHaveRun(_))));
    assert!(matches!(handle("leased", Ok(())).await, Handled::Processed(())));

    // A transactional form can't tell which kind of handler left the event unknown.
    let mut transaction = bench.begin().await;
    let held = process(&bench, &inbox, &mut transaction, "marked", 9).await;
    assert!(matches!(held, Handled::Failed(Error::MayHaveRun(_))), "{held:?}");
    let rerunning = bench.engine.inbox("billing", Policy::new().on_unknown(OnUnknown::Rerun)).unwrap();
    let marking = rerunning.mark_batch(bench.store.unit(&mut transaction), ["leased", "marked"], |id| id);
    assert_eq!(marking.await.unwrap(), ["marked"]);
    transaction.commit().await.unwrap();
    assert!(matches!(handle("marked", Ok(())).await, Handled::Duplicate));
}

async fn retention_is_seven_days_or_as_set_and_no_payload_is_stored<S: Backend>(bench: Bench<S>) {
    let handle = async |policy, id| {
        let (inbox, mut transaction) = (bench.engine.inbox("billing", policy).unwrap(), bench.begin().await);
        let large = async |_: &mut _| Ok::<_, ()>("payload".repeat(1000));
        let handled = inbox.process(bench.store.unit(&mut transaction), id, large).await;
        transaction.commit().await.unwrap();
        matches!(handled, Handled::Processed(_))
    };
    let days_kept = async |id| {
        let info = bench.engine.admin().find(id).await.unwrap().remove(0);
        (info.expires_at.since(Timestamp(info.lease_until.0)).as_secs() + 1) / (24 * 3600)
    };
    assert!(
        handle(Policy::new(), "usual").await && handle(Policy::new().ttl(Span::FOREVER), "for ever").await
    );
    assert_eq!(days_kept("usual").await, 7);
    assert!(days_kept("for ever").await > 99 * 365);

    let brief = Policy::new().ttl(Duration::from_millis(20));
    assert!(handle(brief.clone(), "brief").await);
    until(async || handle(brief.clone(), "brief").await).await;

    let large = "SELECT COUNT(*) FROM onceward_records WHERE LENGTH(head) + LENGTH(result) > 100";
    assert_eq!(bench.query(large).await, [0]);
}

async fn an_event_that_stays_held_is_busy_and_never_seen_or_left_out<S: Backend>(bench: Bench<S>) {
    let (neighbour, impatient) =
        (bench.neighbour().await, Policy::new().wait_max_duration(Duration::from_millis(50)));
    let mut rival = neighbour.begin().await;
    assert!(inbox(&neighbour).mark_if_first_seen(neighbour.store.unit(&mut rival), "held").await.unwrap());

    let (inbox, mut transaction) = (bench.engine.inbox("billing", impatient).unwrap(), bench.begin().await);
    let handled = process(&bench, &inbox, &mut transaction, "held", 9).await;
    assert!(matches!(handled, Handled::Busy), "{handled:?}");
    let batch = inbox.mark_batch(bench.store.unit(&mut transaction), ["a", "held", "z"], |id| id).await;
    assert!(matches!(batch, Err(Error::NotRun(Refusal::InProgress))), "{batch:?}");
    rival.rollback().await.unwrap();
    effect::<S>(&mut transaction, 1).await.unwrap();
    transaction.commit().await.unwrap();

    assert_eq!(mark(&bench, &["a", "held", "z"]).await, ["a", "held", "z"]);
    assert_eq!(bench.effects().await, [1]);
}

async fn the_loser_of_a_deadlock_is_told_to_restart<S: Backend>(bench: Bench<S>) {
    let (neighbour, both_hold_one) = (bench.neighbour().await, Barrier::new(2));
    let consume = async |bench: &Bench<S>, ids: [i64; 2]| {
        let (inbox, mut tries) = (inbox(bench), 0);
        let work = async |transaction: &mut Transaction<'static, S::Db>| {
            tries += 1;
            for id in ids {
                if inbox.mark_if_first_seen(bench.store.unit(transaction), &id.to_string()).await? {
                    effect::<S>(transaction, id).await.unwrap();
                }
                if (tries, id) == (1, ids[0]) {
                    both_hold_one.wait().await;
                }
            }
            Ok::<_, Error>(())
        };
        bench.restarting(work).await;
        tries
    };
    let (ours, theirs) = tokio::join!(consume(&bench, [1, 2]), consume(&neighbour, [2, 1]));
    assert!(ours + theirs > 2);
    assert_eq!(bench.effects().await, [1, 2]);
}
