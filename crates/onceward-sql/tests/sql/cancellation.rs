//! Futures that are dropped at each of their awaits.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use onceward::store::{Database, Op, Reply, Transaction};
use sqlx::Connection as _;
use sqlx::pool::PoolOptions;

use crate::fixture::*;

/// Drops the future when it waits for the time after `waits`, and says whether it got to its end first.
pub(crate) async fn cut_off(mut waits: usize, future: impl Future) -> bool {
    let mut future = pin!(future);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(_) => Poll::Ready(true),
        Poll::Pending if waits == 0 => Poll::Ready(false),
        Poll::Pending => {
            waits -= 1;
            Poll::Pending
        }
    })
    .await
}

async fn run<S: Subject>(mut unit: impl Transaction<Connection = Connection<S>>, op: &Op, n: usize) {
    assert_eq!(try_one(&mut unit, op, PATIENT).await.unwrap(), Reply::Applied);
    work::<S>(unit.connection(), n).await;
    unit.commit(Some(&completion(op))).await.unwrap();
}

/// Waits until nobody holds the record, and checks that it is done if its work is, and else absent.
async fn assert_whole_or_nothing<S: Subject>(fixture: &Fixture<S>, op: &Op, n: usize) {
    let mut unit = fixture.database.begin().await.unwrap();
    let reply = try_one(&mut unit, &duplicate(op), PATIENT).await.unwrap();
    unit.rollback().await.unwrap();
    assert!(is_done(&reply) || reply == Reply::Applied, "after {n} waits: {reply:?}");
    assert_eq!(fixture.done(n).await, i64::from(is_done(&reply)), "after {n} waits");
}

pub(crate) async fn a_dropped_transaction_is_whole_or_nothing<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let options = (*fixture.database.pool().connect_options()).clone();
    let database = fixture.store.database(PoolOptions::new().max_connections(1).connect_lazy_with(options));
    for waits in 0.. {
        let (unit, op) = (database.begin().await.unwrap(), claim());
        let finished = cut_off(waits, run::<S>(unit, &op, waits)).await;
        // The pool's one connection must be outside any transaction, so that this commits.
        work::<S>(&mut database.pool().acquire().await.unwrap(), 1000 + waits).await;
        assert_eq!(fixture.done(1000 + waits).await, 1);
        assert_whole_or_nothing(&fixture, &op, waits).await;
        if finished {
            break;
        }
    }
}

pub(crate) async fn a_dropped_savepoint_is_whole_or_nothing<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for waits in 0.. {
        let mut finished = true;
        for commits in [false, true] {
            let (mut transaction, op) = (fixture.database.pool().begin().await.unwrap(), claim());
            work::<S>(&mut transaction, 1000 + waits).await;
            finished &= cut_off(waits, run::<S>(fixture.store.join(&mut transaction), &op, waits)).await;
            work::<S>(&mut transaction, 1000 + waits).await;
            if commits { transaction.commit().await } else { transaction.rollback().await }.unwrap();
            assert_eq!(fixture.done(1000 + waits).await, if commits { 2 } else { 0 }, "after {waits} waits");
            assert_whole_or_nothing(&fixture, &op, waits).await;
        }
        if finished {
            break;
        }
    }
}

pub(crate) async fn a_dropped_batch_does_not_confuse_the_next<S: Subject>() {
    let (fixture, known) = (Fixture::<S>::new().await, mark(new_id()));
    fixture.leased(&known).await;
    for waits in 0.. {
        let finished = cut_off(waits, fixture.store.apply(&[claim(), claim()])).await;
        let replies = fixture.store.apply(&[duplicate(&known), claim()]).await.unwrap();
        assert!(is_done(&replies[0]) && replies[1] == Reply::Applied, "{replies:?}");
        if finished {
            break;
        }
    }
}

/// As the inbox does it: the marks stand if and only if the call ends, whatever the caller does next.
pub(crate) async fn dropped_marks_never_stand<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for waits in 0.. {
        let mut finished = true;
        for pause in [0, 20] {
            let (mut transaction, ops) = (fixture.database.pool().begin().await.unwrap(), [mark(new_id())]);
            // A nested transaction that is rolled back leaves a savepoint of the unit's name behind.
            transaction.begin().await.unwrap().rollback().await.unwrap();
            work::<S>(&mut transaction, waits).await;
            let mut unit = fixture.store.join(&mut transaction);
            assert_eq!(unit.apply(&ops, PATIENT).await.unwrap(), [Reply::Applied]);
            let mut committing = Box::pin(async { unit.commit(None).await.unwrap() });
            let ended = cut_off(waits, &mut committing).await;
            // The server gets time to run what was sent.
            tokio::time::sleep(Duration::from_millis(pause)).await;
            drop(committing);
            transaction.commit().await.unwrap();
            assert_eq!(is_done(&fixture.read(&ops[0]).await), ended, "after {waits} waits");
            finished &= ended;
        }
        assert_eq!(fixture.done(waits).await, 2);
        if finished {
            break;
        }
    }
}
