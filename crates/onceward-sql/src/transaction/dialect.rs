//! The trait through which the transactional mode reaches each dialect's statements.
#![allow(unreachable_pub, reason = "`DialectOps` is public only so that it can seal `Dialect`")]

use futures_util::FutureExt;
use onceward::store::{BoxFuture, RecordId, Rivals, Store, StoreError, Write};
use sqlx::Database;

use super::locks::{LockTable, TxLocks};
use crate::common::batch::Batch;

/// The isolation level of the transactions that the engine begins. SQLite's are always serializable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Isolation {
    /// `READ COMMITTED`.
    #[display("READ COMMITTED")]
    ReadCommitted,
    /// `REPEATABLE READ`.
    #[display("REPEATABLE READ")]
    RepeatableRead,
    /// `SERIALIZABLE`.
    #[display("SERIALIZABLE")]
    Serializable,
}

/// One of this crate's three stores, for code that is generic over them. It is sealed.
pub trait Dialect: Store + Clone + DialectOps<<<Self as Dialect>::Db as Database>::Connection> {
    /// sqlx's name for its database.
    type Db: Database;
}

pub(crate) type Connection<S> = <<S as Dialect>::Db as Database>::Connection;

/// The statements and the quirks of one dialect.
pub trait DialectOps<C: sqlx::Connection>: 'static {
    /// What a unit of work remembers for its dialect until it ends.
    type State: Default + Send + Sync + Unpin;

    /// Whether a unit's savepoint is made twice under one name, for the sake of [`Self::release_savepoint`].
    const DOUBLES_SAVEPOINT: bool = false;

    /// Whether sqlx keeps its count when a rollback fails. A guard's lowest level is then released at once, so that no
    /// number of lost `begin`s takes the count past it.
    const KEEPS_DEPTH_ON_ERROR: bool = false;

    /// Whether [`precheck`](Self::precheck) answers replays, so that the engine need not read first.
    const READS_FIRST: bool = false;

    /// A statement that fails unless the transaction that the engine began is still open and usable.
    const ALIVE_CHECK: &'static str;

    /// Puts back what [`begin_statement`](Self::begin_statement) changed in the session, once the transaction has ended.
    const RESTORE: Option<&'static str> = None;

    fn failure(error: sqlx::Error) -> StoreError;

    /// The lock table for its units. Where the database reports rivals at once, only the units of one
    /// pool need to share a table, and each call may give a new one.
    fn lock_table(&self) -> LockTable {
        LockTable::default()
    }

    /// The location that the store would have if it were opened with these options.
    fn location_through(&self, options: &C::Options) -> String;

    /// Whether this connection sees the record. A missing table is an error of the kind `Setup`.
    fn contains(
        &self,
        connection: &mut C,
        id: RecordId,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Begins a transaction. With `eager`, it takes any lock that all writers need.
    fn begin_statement(isolation: Option<Isolation>, eager: bool) -> String;

    fn execute(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Sends a script, and leaves its reply to the connection's next use if the driver can.
    fn send(connection: &mut C, script: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async {
            Self::flush(connection).await?;
            // On an idle connection, one poll sends it.
            Self::execute(connection, script).now_or_never().unwrap_or(Ok(()))
        })
    }

    /// Waits for the statements that were queued or abandoned, up to the first that fails.
    fn flush(connection: &mut C) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.flush())
    }

    /// Makes sqlx's count exact, and lets rollbacks take it below `depth`. A `Drop` calls it, so it can't await.
    fn prepare_unwind(_: &mut C, _depth: usize) {}

    /// Makes the writes of the savepoint that sqlx counts as `depth` part of the transaction around it.
    ///
    /// Unless the connection was `lent`, they are undone if this is dropped at any await. Otherwise an inbox could
    /// mark events as seen without its caller learning of it, and they would be lost.
    fn release_savepoint(connection: &mut C, depth: usize, lent: bool) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Answers what it can before the transaction is touched. With `begins`, the engine's transaction begins next.
    fn precheck(
        &self,
        _: &mut Batch<'_>,
        _: Rivals,
        _: &mut TxLocks<Self::State>,
        _begins: bool,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }

    /// Applies the pending claims and takeovers.
    fn claim(
        &self,
        connection: &mut C,
        batch: &mut Batch<'_>,
        rivals: Rivals,
        locks: &mut TxLocks<Self::State>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Completes a claim of this transaction, expired or not, and says whether it was still there.
    fn complete(
        &self,
        connection: &mut C,
        id: RecordId,
        write: &Write,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;
}
