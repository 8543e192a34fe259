//! What commits together, with no rival about.

use std::time::Duration;

use onceward::store::{Action, Database, Op, Reply, Rivals, Transaction, Write};
use sqlx::Connection as _;

use crate::fixture::*;

pub(crate) async fn a_record_commits_with_the_work<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let mut unit = fixture.holding(&op).await;
    work::<S>(unit.connection(), 1).await;
    unit.commit(Some(&completion(&op))).await.unwrap();
    assert!(is_done(&fixture.read(&op).await));

    let mut unit = fixture.database.begin().await.unwrap();
    assert_eq!(unit.apply(&[], Rivals::Report).await.unwrap(), []);
    work::<S>(unit.connection(), 1).await;
    unit.commit(None).await.unwrap();
    assert_eq!(fixture.done(1).await, 2);
}

pub(crate) async fn a_rollback_leaves_neither<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let mut unit = fixture.holding(&op).await;
    work::<S>(unit.connection(), 1).await;
    unit.rollback().await.unwrap();
    assert_eq!(fixture.done(1).await, 0);
    fixture.holding(&duplicate(&op)).await;
}

pub(crate) async fn a_savepoint_follows_the_callers_transaction<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    for commits in [false, true] {
        let mut transaction = fixture.database.pool().begin().await.unwrap();
        let mut unit = fixture.store.join(&mut transaction);
        assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 1).await;
        unit.commit(Some(&completion(&op))).await.unwrap();
        assert_eq!(fixture.read(&op).await, Reply::Absent);
        if commits { transaction.commit().await } else { transaction.rollback().await }.unwrap();
        assert_eq!((is_done(&fixture.read(&op).await), fixture.done(1).await), (commits, commits.into()));
    }
}

pub(crate) async fn a_failed_savepoint_spares_the_callers_writes<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    for dropped in [false, true] {
        work::<S>(&mut transaction, 1).await;
        let mut unit = fixture.store.join(&mut transaction);
        assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 2).await;
        S::sql(unit.connection(), "SELECT * FROM missing".into()).await.unwrap_err();
        if !dropped {
            unit.rollback().await.unwrap();
        }
    }
    transaction.commit().await.unwrap();
    assert_eq!(
        (fixture.done(1).await, fixture.done(2).await, fixture.read(&op).await),
        (2, 0, Reply::Absent)
    );
}

pub(crate) async fn a_transaction_finds_its_own_records<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    for rivals in [Rivals::Report, PATIENT] {
        let first = mark(new_id());
        for (op, is_new) in [(first.clone(), true), (mark(first.id), false), (first, false)] {
            let mut unit = fixture.store.join(&mut transaction);
            let reply = try_one(&mut unit, &op, rivals).await.unwrap();
            assert!(if is_new { reply == Reply::Applied } else { is_done(&reply) }, "{reply:?}");
            unit.commit(None).await.unwrap();
        }
    }
    transaction.commit().await.unwrap();
    assert_eq!(fixture.sql("SELECT count(*) FROM onceward_records").await, 2);
}

pub(crate) async fn the_operations_own_commit_does_not_end_the_unit<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let mut unit = fixture.holding(&op).await;
    let mut nested = unit.connection().begin().await.unwrap();
    work::<S>(&mut nested, 1).await;
    nested.commit().await.unwrap();
    unit.rollback().await.unwrap();
    assert_eq!((fixture.done(1).await, fixture.read(&op).await), (0, Reply::Absent));
}

pub(crate) async fn a_transaction_that_the_operation_ended_does_not_commit<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for completes in [true, false] {
        let op = claim();
        let mut unit = fixture.holding(&op).await;
        S::sql(unit.connection(), "ROLLBACK".into()).await.unwrap();
        unit.commit(completes.then(|| completion(&op)).as_ref()).await.unwrap_err();
        assert_eq!(fixture.read(&op).await, Reply::Absent);
    }
}

pub(crate) async fn the_modes_honour_each_other<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let (live, lapsed) = (claim(), Write { lease: Duration::ZERO, ..running() });
    let lapsed = Op { id: new_id(), action: Action::Claim(lapsed) };
    assert_eq!(
        fixture.store.apply(&[live.clone(), lapsed.clone()]).await.unwrap(),
        [Reply::Applied, Reply::Applied]
    );

    let mut unit = fixture.database.begin().await.unwrap();
    let replies = unit.apply(&[duplicate(&live), duplicate(&lapsed)], Rivals::Report).await.unwrap();
    let [Reply::Found(running_record), Reply::Found(lapsed_record)] = &replies[..] else {
        panic!("{replies:?}")
    };
    assert!(!running_record.lapsed() && lapsed_record.lapsed());

    let take = |id| Op { id, action: Action::TakeOver(lapsed_record.version(), running()) };
    let takeover = take(lapsed.id);
    let replies =
        unit.apply(&[take(live.id), takeover.clone(), take(new_id())], Rivals::Report).await.unwrap();
    assert_eq!(replies, [Reply::Refused, Reply::Applied, Reply::Refused]);
    assert_eq!(fixture.leased(&completion(&lapsed)).await, Reply::Locked);
    unit.commit(Some(&completion(&takeover))).await.unwrap();

    assert_eq!(fixture.leased(&completion(&lapsed)).await, Reply::Refused);
    assert!(is_done(&fixture.leased(&duplicate(&lapsed)).await));
}

pub(crate) async fn an_expired_record_is_claimed_and_a_slow_claim_holds<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let write = Write { lease: Duration::ZERO, keep: Duration::from_millis(1), ..running() };
    let op = Op { id: new_id(), action: Action::Claim(write) };
    expired(&fixture, op.id).await;
    let unit = fixture.holding(&op).await;
    tokio::time::sleep(Duration::from_millis(10)).await;
    assert_eq!(fixture.store.sweep(10).await.unwrap(), 0);
    assert_eq!(fixture.leased(&duplicate(&op)).await, Reply::Locked);
    unit.commit(Some(&completion(&op))).await.unwrap();
    assert!(is_done(&fixture.read(&op).await));
}

pub(crate) async fn a_poll_of_ten_thousand_is_claimed_at_once<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let poll: Vec<_> = (0..10_000).map(|_| mark(new_id())).collect();
    let seen: Vec<_> = poll.iter().step_by(100).map(|op| mark(op.id)).collect();
    fixture.store.apply(&seen).await.unwrap();

    let mut unit = fixture.database.begin().await.unwrap();
    let replies = unit.apply(&poll, PATIENT).await.unwrap();
    unit.commit(None).await.unwrap();
    assert_eq!(replies.len(), poll.len());
    for (at, reply) in replies.iter().enumerate() {
        assert!(if at % 100 == 0 { is_done(reply) } else { *reply == Reply::Applied }, "{at}: {reply:?}");
    }
    assert_eq!(fixture.sql("SELECT count(*) FROM onceward_records").await, 10_000);
}
