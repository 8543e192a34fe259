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

    fn failure(error: sqlx::Error) -> StoreError;

    /// Begins a transaction, which is to write or only holds a replay.
    fn begin_statement(isolation: Option<Isolation>, writes: bool) -> String;

    fn execute(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>>;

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
