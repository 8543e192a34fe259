//! Operations that begin transactions of their own.

use onceward::store::{Database, Reply, StoreErrorKind, Transaction};
use onceward::{Engine, Error, Handled, Policy, Refusal};
use sqlx::Connection as _;
use sqlx_core::transaction::TransactionManager;

use crate::cancellation::cut_off;
use crate::fixture::*;

/// What sqlx does when a nested `begin` is cancelled or fails.
fn lose_a_level<S: Subject>(connection: &mut Connection<S>) {
    <S::Db as sqlx::Database>::TransactionManager::start_rollback(connection);
}

/// Has a nested `begin` cancelled, or refused for its statement.
pub(crate) async fn lose_a_begin<S: Subject>(connection: &mut Connection<S>, cancelled: bool) {
    if cancelled {
        // A reply can be there at the first poll.
        while cut_off(0, connection.begin()).await {}
    } else {
        assert!(connection.begin_with("BEGIN").await.is_err());
    }
}

pub(crate) async fn a_dropped_nested_begin_spares_the_callers_writes<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for round in 0..20 {
        let (mut transaction, op) = (fixture.database.pool().begin().await.unwrap(), claim());
        work::<S>(&mut transaction, round).await;
        let mut unit = fixture.store.join(&mut transaction);
        assert_eq!(try_one(&mut unit, &op, PATIENT).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 100).await;
        cut_off(0, unit.connection().begin()).await;
        if round % 2 == 0 {
            work::<S>(unit.connection(), 100).await;
            unit.rollback().await.unwrap();
        } else {
            drop(unit);
        }
        work::<S>(&mut transaction, round).await;
        transaction.commit().await.unwrap();
        assert_eq!((fixture.done(round).await, fixture.done(100).await), (2, 0), "round {round}");
        assert_eq!(fixture.read(&op).await, Reply::Absent);
    }
}

pub(crate) async fn a_unit_whose_nesting_is_off_does_not_commit<S: Subject>() {
    async fn refuses<S: Subject>(mut unit: impl Transaction<Connection = Connection<S>>, left_open: bool) {
        assert_eq!(try_one(&mut unit, &mark(new_id()), PATIENT).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 2).await;
        if left_open {
            std::mem::forget(unit.connection().begin().await.unwrap());
        } else {
            lose_a_level::<S>(unit.connection());
        }
        let error = unit.commit(None).await.unwrap_err();
        assert!(error.to_string().contains("nested transaction"), "{error}");
    }
    let fixture = Fixture::<S>::new().await;
    for left_open in [false, true] {
        refuses::<S>(fixture.database.begin().await.unwrap(), left_open).await;
        let mut transaction = fixture.database.pool().begin().await.unwrap();
        work::<S>(&mut transaction, 1).await;
        refuses::<S>(fixture.store.join(&mut transaction), left_open).await;
        transaction.commit().await.unwrap();
    }
    assert_eq!((fixture.done(1).await, fixture.done(2).await), (2, 0));
    assert_eq!(fixture.sql("SELECT count(*) FROM onceward_records").await, 0);
}

pub(crate) async fn a_handler_that_loses_the_callers_transaction_is_a_restart<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let inbox = Engine::new(fixture.store.clone()).inbox("billing", Policy::new()).unwrap();
    for outcome in [Ok(()), Err("failed")] {
        let mut transaction = fixture.database.pool().begin().await.unwrap();
        let handler = async |connection: &mut Connection<S>| {
            S::sql(connection, "ROLLBACK".into()).await.unwrap();
            outcome
        };
        let handled = inbox.process(fixture.store.join(&mut transaction), "event", handler).await;
        assert!(matches!(handled, Handled::Failed(Error::NotRun(Refusal::Restart(_)))), "{handled:?}");
    }
}

pub(crate) async fn writes_after_lost_begins_never_commit_by_themselves<S: Subject>() {
    async fn goes_on<S: Subject>(
        mut unit: impl Transaction<Connection = Connection<S>>,
        cancelled: bool,
        ending: &str,
    ) {
        let op = claim();
        // A request with no key claims nothing.
        let ops = if ending == "keyless" { &[] } else { std::slice::from_ref(&op) };
        unit.apply(ops, PATIENT).await.unwrap();
        let losses = if <S::Db as sqlx::Database>::NAME == "SQLite" { 20 } else { 2 };
        for _ in 0..losses {
            lose_a_begin::<S>(unit.connection(), cancelled).await;
            work::<S>(unit.connection(), 2).await;
            let mut nested = unit.connection().begin().await.unwrap();
            work::<S>(&mut nested, 2).await;
            nested.commit().await.unwrap();
        }
        match ending {
            "commit" => drop(unit.commit(Some(&completion(&op))).await.unwrap_err()),
            "drop" => drop(unit),
            _ => unit.rollback().await.unwrap(),
        }
    }
    let fixture = Fixture::<S>::new().await;
    for cancelled in [false, true] {
        for ending in ["commit", "rollback", "drop", "keyless"] {
            goes_on::<S>(fixture.database.begin().await.unwrap(), cancelled, ending).await;
            let mut transaction = fixture.database.pool().begin().await.unwrap();
            work::<S>(&mut transaction, 1).await;
            goes_on::<S>(fixture.store.join(&mut transaction), cancelled, ending).await;
            transaction.commit().await.unwrap();
            assert_eq!(fixture.done(2).await, 0, "{ending}");
        }
    }
    assert_eq!(fixture.done(1).await, 8);
    assert_eq!(fixture.sql("SELECT count(*) FROM onceward_records").await, 0);
}

pub(crate) async fn a_begin_that_is_retried_after_a_failed_statement_stays_nested<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let mut unit = fixture.holding(&claim()).await;
    S::sql(unit.connection(), "SELECT * FROM missing".into()).await.unwrap_err();
    for _ in 0..10 {
        if let Ok(mut nested) = unit.connection().begin().await {
            work::<S>(&mut nested, 1).await;
            nested.commit().await.unwrap();
        }
    }
    unit.rollback().await.unwrap();
    assert_eq!(fixture.done(1).await, 0);
}

pub(crate) async fn a_third_lost_begin_is_a_restart<S: Subject>() {
    async fn restarts<S: Subject>(mut unit: impl Transaction<Connection = Connection<S>>, discards: bool) {
        let op = claim();
        assert_eq!(try_one(&mut unit, &op, PATIENT).await.unwrap(), Reply::Applied);
        for _ in 0..3 {
            work::<S>(unit.connection(), 2).await;
            lose_a_begin::<S>(unit.connection(), true).await;
        }
        let outcome =
            if discards { unit.discard_writes().await } else { unit.commit(Some(&completion(&op))).await };
        assert_eq!(outcome.unwrap_err().kind(), StoreErrorKind::Restart);
    }
    let fixture = Fixture::<S>::new().await;
    for discards in [false, true] {
        restarts::<S>(fixture.database.begin().await.unwrap(), discards).await;
        let mut transaction = fixture.database.pool().begin().await.unwrap();
        restarts::<S>(fixture.store.join(&mut transaction), discards).await;
        transaction.commit().await.unwrap();
    }
    assert_eq!((fixture.sql("SELECT count(*) FROM onceward_records").await, fixture.done(2).await), (0, 0));
}
