//! What a dialect adds to the transactional mode.
#![allow(unreachable_pub, reason = "`Steps` is public only so that it can seal `Dialect`")]

use std::task::{Context, Poll, Waker};

use onceward::store::{BoxFuture, RecordId, Rivals, Store, StoreError, Write};
use sqlx::Database;

use super::{Hold, Holders, Isolation};
use crate::batch::Batch;

/// One of this crate's three stores, for code that is generic over them. It is sealed.
pub trait Dialect: Store + Clone + Steps<<<Self as Dialect>::Db as Database>::Connection> {
    /// sqlx's name for its database.
    type Db: Database;
}

pub(crate) type Connection<S> = <<S as Dialect>::Db as Database>::Connection;

type Step<'a, T = ()> = BoxFuture<'a, Result<T, StoreError>>;

pub trait Steps<C: sqlx::Connection>: 'static {
    /// Whether a unit's savepoint is made twice under one name, for the sake of [`keep`](Self::keep).
    const DOUBLES_SAVEPOINT: bool = false;

    /// Whether sqlx keeps its count when a rollback fails. A guard's lowest level is then released at once, so that no
    /// number of lost `begin`s takes the count past it.
    const PINS_COUNT: bool = false;

    /// Whether [`screen`](Self::screen) answers replays, so that the engine need not read first.
    const READS_FIRST: bool = false;

    /// A statement that fails unless the transaction that the engine began is still sound.
    const PROBE: &'static str;

    /// Puts back what [`begin_statement`](Self::begin_statement) changed in the session, once the transaction has ended.
    const RESTORE: Option<&'static str> = None;

    fn failure(error: sqlx::Error) -> StoreError;

    /// The table of the records that its units hold. Where the database tells of rivals at once, only the units of one
    /// pool need to share a table, and each call may give a new one.
    fn holders(&self) -> Holders {
        Holders::default()
    }

    /// The location that the store would have if it were opened with these options.
    fn location_through(&self, options: &C::Options) -> String;

    /// Whether this connection sees the record. A missing table is an error of the kind `Setup`.
    fn contains<'a>(&'a self, connection: &'a mut C, id: RecordId) -> Step<'a, bool>;

    /// Begins a transaction. With `eager`, it takes any lock that all writers need.
    fn begin_statement(isolation: Option<Isolation>, eager: bool) -> String;

    fn execute(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Sends a script, and leaves its reply to the connection's next use if the driver can.
    fn send(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async {
            Self::settle(connection).await?;
            // On an idle connection, one poll sends it.
            match Self::execute(connection, script).as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => outcome,
                Poll::Pending => Ok(()),
            }
        })
    }

    /// Waits for the statements that were queued or abandoned, up to the first that fails.
    fn settle(connection: &mut C) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.flush())
    }

    /// Makes sqlx's count exact, and lets rollbacks take it below `depth`. A `Drop` calls it, so it can't await.
    fn prepare_unwind(_: &mut C, _depth: usize) {}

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
}
