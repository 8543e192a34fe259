//! Operations that begin transactions of their own.

use onceward::store::{Reply, Transaction};
use onceward::{Engine, Error, Handled, Policy, Refusal};
use sqlx::Connection as _;
use sqlx_core::transaction::TransactionManager;

use crate::cancellation::cut_off;
use crate::fixture::*;

/// What sqlx does when a nested `begin` is cancelled or fails.
fn lose_a_level<S: Subject>(connection: &mut Connection<S>) {
    <S::Db as sqlx::Database>::TransactionManager::start_rollback(connection);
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
        refuses::<S>(onceward::store::Database::begin(&fixture.database).await.unwrap(), left_open).await;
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
            (0..2).for_each(|_| lose_a_level::<S>(connection));
            outcome
        };
        let handled = inbox.process(fixture.store.join(&mut transaction), "event", handler).await;
        assert!(matches!(handled, Handled::Failed(Error::NotRun(Refusal::Restart(_)))), "{handled:?}");
    }
}
