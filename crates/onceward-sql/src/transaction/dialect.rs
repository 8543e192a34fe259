//! What a dialect adds to the transactional mode.
#![allow(unreachable_pub, reason = "`Steps` is public only so that it can seal `Dialect`")]

use onceward::store::{BoxFuture, RecordId, Rivals, Store, StoreError, Write};
use sqlx::Database;

use super::{Hold, Isolation};
use crate::batch::Batch;

/// One of this crate's three stores, for code that is generic over them. It is sealed.
pub trait Dialect: Store + Clone + Steps<<<Self as Dialect>::Db as Database>::Connection> {
    /// sqlx's name for its database.
    type Db: Database;
}

pub(crate) type Connection<S> = <<S as Dialect>::Db as Database>::Connection;

type Step<'a, T = ()> = BoxFuture<'a, Result<T, StoreError>>;

pub trait Steps<C> {
    /// Whether a unit's savepoint is made twice under one name, for the sake of [`keep`](Self::keep).
    const DOUBLES_SAVEPOINT: bool = false;

    /// Whether [`screen`](Self::screen) answers replays more cheaply than a leased batch would.
    const READS_FIRST: bool = false;

    /// A statement that fails unless the transaction that the engine began is still sound.
    const PROBE: &'static str;

    /// Puts back what [`begin_statement`](Self::begin_statement) changed in the session, once the transaction has ended.
    const RESTORE: Option<&'static str> = None;

    fn failure(error: sqlx::Error) -> StoreError;

    /// Begins a transaction. With `eager`, it takes any lock that all writers need.
    fn begin_statement(isolation: Option<Isolation>, eager: bool) -> String;

    fn execute(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Waits until sqlx's count of savepoints takes in the rollbacks that were queued.
    fn settle(_: &mut C) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// The same, for a `Drop`.
    fn settle_now(_: &mut C) {}

    /// Makes the writes of the savepoint that sqlx counts as `depth` part of the transaction around it.
    ///
    /// Unless the connection was `lent`, they are undone if this is dropped at any await: marks that stood although
    /// nobody was told of them would lose their events.
    fn keep(connection: &mut C, depth: usize, lent: bool) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Answers what it can before the transaction is touched. With `begins`, the engine's transaction begins next.
    fn screen<'a>(
        &'a self,
        _batch: &'a mut Batch<'_>,
        _: Rivals,
        _: &'a mut Hold,
        _begins: bool,
    ) -> Step<'a> {
        Box::pin(async { Ok(()) })
    }

    /// Begins a transaction through sqlx's manager together with the batch's claim, if it can, and says whether it did.
    fn begin_claiming<'a>(
        &'a self,
        _: &'a mut C,
        _: Option<Isolation>,
        _: &'a mut Batch<'_>,
        _: &'a mut Hold,
    ) -> Step<'a, bool> {
        Box::pin(async { Ok(false) })
    }

    /// Applies the pending claims and takeovers.
    fn claim<'a>(
        &'a self,
        connection: &'a mut C,
        batch: &'a mut Batch<'_>,
        rivals: Rivals,
        hold: &'a mut Hold,
    ) -> Step<'a>;

    /// Completes a claim of this transaction, expired or not, and says whether it was still there.
    fn complete<'a>(&'a self, connection: &'a mut C, id: RecordId, write: &'a Write) -> Step<'a, bool>;

    /// The same in one round trip with the commit of an engine's transaction and with [`RESTORE`](Self::RESTORE), if
    /// the server can. It leaves sqlx's count as it is.
    fn complete_and_commit<'a>(&'a self, _: &'a mut C, _: RecordId, _: &'a Write) -> Option<Step<'a>> {
        None
    }
}
