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
    /// Whether sqlx keeps its count of savepoints right when a release is cancelled.
    const CANCELS_RELEASE: bool = false;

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

    /// Runs `begin` through sqlx's manager together with the batch's claim, if it can, and says whether it did.
    fn begin_claiming<'a>(
        &'a self,
        _: &'a mut C,
        _begin: &'a str,
        _: &'a mut Batch<'_>,
        _: &'a Hold,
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
}
