//! A failure that is kept: its result is recorded, and its writes are not.

use onceward::store::{Database, Op, Reply, Rivals, StoreErrorKind, Transaction};
use sqlx::Connection as _;

use crate::cancellation::cut_off;
use crate::fixture::*;
use crate::nesting::lose_a_begin;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Idle,
    Writes,
    ViolatesACheck,
    BeginsAfterAViolation,
    HasABeginRefused,
    CancelsTwoBegins,
    LosesABeginInANestedTransaction,
    LeavesANestedTransactionOpen,
}

impl Operation {
    const ALL: [Self; 8] = [
        Self::Idle,
        Self::Writes,
        Self::ViolatesACheck,
        Self::BeginsAfterAViolation,
        Self::HasABeginRefused,
        Self::CancelsTwoBegins,
        Self::LosesABeginInANestedTransaction,
        Self::LeavesANestedTransactionOpen,
    ];

    async fn run<S: Subject>(self, unit: &mut impl Transaction<Connection = Connection<S>>) {
        if let Self::Idle = self {
            return;
        }
        let connection = unit.connection();
        work::<S>(connection, 2).await;
        match self {
            Self::Idle | Self::Writes => {}
            Self::ViolatesACheck | Self::BeginsAfterAViolation => {
                S::sql(connection, "INSERT INTO stock VALUES (-1)".into()).await.unwrap_err();
                if let Self::BeginsAfterAViolation = self {
                    drop(connection.begin().await);
                }
            }
            Self::HasABeginRefused => {
                lose_a_begin::<S>(connection, false).await;
                work::<S>(connection, 2).await;
            }
            Self::CancelsTwoBegins => {
                for _ in 0..2 {
                    lose_a_begin::<S>(connection, true).await;
                    work::<S>(connection, 2).await;
                }
                drop(connection.begin().await.unwrap());
            }
            Self::LosesABeginInANestedTransaction => {
                let mut nested = connection.begin().await.unwrap();
                lose_a_begin::<S>(&mut nested, true).await;
                nested.commit().await.unwrap();
            }
            Self::LeavesANestedTransactionOpen => {
                let mut nested = connection.begin().await.unwrap();
                work::<S>(&mut nested, 2).await;
                std::mem::forget(nested);
            }
        }
    }
}

async fn decline<S: Subject>(
    mut unit: impl Transaction<Connection = Connection<S>>,
    op: &Op,
    operation: Operation,
) {
    assert_eq!(try_one(&mut unit, op, Rivals::Report).await.unwrap(), Reply::Applied);
    operation.run::<S>(&mut unit).await;
    unit.discard_writes().await.unwrap_or_else(|error| panic!("{operation:?}: {error}"));
    unit.commit(Some(&completion(op))).await.unwrap_or_else(|error| panic!("{operation:?}: {error}"));
}

pub(crate) async fn a_discard_records_the_result_without_the_writes<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    fixture.sql("CREATE TABLE stock (n BIGINT CHECK (n >= 0))").await;
    for operation in Operation::ALL {
        let (owned, joined) = (claim(), claim());
        decline::<S>(fixture.database.begin().await.unwrap(), &owned, operation).await;
        let mut transaction = fixture.database.pool().begin().await.unwrap();
        work::<S>(&mut transaction, 1).await;
        decline::<S>(fixture.store.join(&mut transaction), &joined, operation).await;
        work::<S>(&mut transaction, 1).await;
        transaction.commit().await.unwrap();
        assert!(
            is_done(&fixture.read(&owned).await) && is_done(&fixture.read(&joined).await),
            "{operation:?}"
        );
        assert_eq!(fixture.done(2).await, 0, "{operation:?}");
    }
    assert_eq!(fixture.done(1).await, 2 * Operation::ALL.len() as i64);
}

pub(crate) async fn a_discard_keeps_every_claim_locked<S: Subject>() {
    let (fixture, first, second) = (Fixture::<S>::new().await, mark(new_id()), claim());
    let mut unit = fixture.holding(&first).await;
    assert_eq!(try_one(&mut unit, &second, Rivals::Report).await.unwrap(), Reply::Applied);
    work::<S>(unit.connection(), 2).await;
    unit.discard_writes().await.unwrap();
    for op in [&first, &second] {
        assert_eq!(fixture.leased(&duplicate(op)).await, Reply::Locked);
    }
    unit.commit(Some(&completion(&second))).await.unwrap();
    assert!(is_done(&fixture.read(&first).await) && is_done(&fixture.read(&second).await));
    assert_eq!(fixture.done(2).await, 0);
}

pub(crate) async fn a_discard_in_a_lost_transaction_is_a_restart<S: Subject>() {
    async fn restarts<S: Subject>(mut unit: impl Transaction<Connection = Connection<S>>) {
        let op = claim();
        assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 2).await;
        S::sql(unit.connection(), "ROLLBACK".into()).await.unwrap();
        assert_eq!(unit.discard_writes().await.unwrap_err().kind(), StoreErrorKind::Restart);
        unit.commit(Some(&completion(&op))).await.unwrap_err();
    }
    let fixture = Fixture::<S>::new().await;
    restarts::<S>(fixture.database.begin().await.unwrap()).await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    restarts::<S>(fixture.store.join(&mut transaction)).await;
    transaction.rollback().await.unwrap();
    assert_eq!((fixture.sql("SELECT count(*) FROM onceward_records").await, fixture.done(2).await), (0, 0));
}

pub(crate) async fn a_unit_inside_a_unit_discards_only_its_own_writes<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for outer_discards in [true, false] {
        let (outer, inner) = (claim(), claim());
        let mut unit = fixture.holding(&outer).await;
        work::<S>(unit.connection(), 1).await;
        let mut nested = unit.connection().begin().await.unwrap();
        decline::<S>(fixture.store.join(&mut nested), &inner, Operation::Writes).await;
        nested.commit().await.unwrap();
        if outer_discards {
            unit.discard_writes().await.unwrap();
        }
        unit.commit(Some(&completion(&outer))).await.unwrap();
        assert_eq!(is_done(&fixture.read(&inner).await), !outer_discards);
        assert_eq!((fixture.done(1).await, fixture.done(2).await), ((!outer_discards).into(), 0));
    }
}

pub(crate) async fn a_dropped_discard_never_leaves_the_writes<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for waits in 0.. {
        let (mut transaction, op) = (fixture.database.pool().begin().await.unwrap(), claim());
        work::<S>(&mut transaction, 1000 + waits).await;
        let finished =
            cut_off(waits, decline::<S>(fixture.store.join(&mut transaction), &op, Operation::Writes)).await;
        work::<S>(&mut transaction, 1000 + waits).await;
        transaction.commit().await.unwrap();
        assert_eq!((fixture.done(1000 + waits).await, fixture.done(2).await), (2, 0), "after {waits} waits");
        let reply = fixture.read(&op).await;
        assert!(is_done(&reply) || (!finished && reply == Reply::Absent), "after {waits} waits: {reply:?}");
        if finished {
            break;
        }
    }
}

/// A discard could not undo those writes and keep that claim.
pub(crate) async fn no_claim_follows_the_operations_writes<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let mut unit = fixture.holding(&claim()).await;
    work::<S>(unit.connection(), 2).await;
    try_one(&mut unit, &claim(), Rivals::Report).await.unwrap_err();
    unit.reset().await.unwrap();
    assert_eq!(try_one(&mut unit, &claim(), Rivals::Report).await.unwrap(), Reply::Applied);
}
