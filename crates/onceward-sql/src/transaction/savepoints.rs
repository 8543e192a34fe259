//! The savepoints between a unit's claim and its operation's writes.
//!
//! sqlx counts a connection's open transaction and savepoints, and names each savepoint after its place in that count.
//! A nested `begin` that fails or is cancelled rolls back one level too many. If that level is the transaction, later
//! statements commit one by one. So a unit makes a guard after its claim: a savepoint under a name that sqlx never
//! touches, to which the operation's writes can be rolled back, and above it spare levels for sqlx to lose.
//!
//! sqlx lowers its count with no await only by queueing a rollback. To lower it and keep the writes, the savepoints
//! are first made anew, so that those rollbacks undo nothing.

use std::ops::Range;

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::SqlStr;
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql};

use super::dialect::{Connection, Dialect};

pub(super) type Manager<S> = <<S as Dialect>::Db as sqlx::Database>::TransactionManager;

/// Each costs a round trip. One is too few: on PostgreSQL a `begin` that fails leaves an error behind, which fails
/// the next `begin` too.
pub(super) const SPARE_LEVELS: usize = 2;

/// What becomes of the writes that were made under a guard.
#[derive(Clone, Copy)]
pub(super) enum Writes {
    Keep,
    Discard,
}

/// The statement that makes the savepoint of a guard for the unit that sqlx counts as `depth`. An operation can join a
/// unit of its own, and MySQL keeps only one savepoint of a name.
pub(crate) fn guard_savepoint(depth: usize) -> String {
    format!("SAVEPOINT onceward_guard_{depth}")
}

/// Puts the spare levels above a guard's savepoint.
pub(super) async fn add_spare_levels<S: Dialect>(connection: &mut Connection<S>) -> Result<(), StoreError> {
    for level in 0..SPARE_LEVELS {
        let count = begin::<S>(connection, None).await?;
        if S::KEEPS_DEPTH_ON_ERROR && level == 0 {
            let release = commit_ansi_transaction_sql(count).as_str().into();
            S::execute(connection, release).await.map_err(S::failure)?;
        }
    }
    Ok(())
}

/// Ends the guard and all that is open above it, and queues the rollbacks that bring sqlx's `count` back to `depth`.
pub(super) async fn remove_guard<S: Dialect>(
    connection: &mut Connection<S>,
    depth: usize,
    count: usize,
    writes: Writes,
) -> Result<(), StoreError> {
    let guard_and_levels = format!("{}; {}", guard_savepoint(depth), begin_script(depth..count));
    match writes {
        Writes::Keep => {
            S::execute(connection, format!("RELEASE {guard_and_levels}")).await.map_err(S::failure)?
        }
        Writes::Discard => roll_back::<S>(connection, format!("ROLLBACK TO {guard_and_levels}")).await?,
    }
    queue_rollbacks::<S>(connection, count.saturating_sub(depth));
    Ok(())
}

/// Runs a script that undoes a savepoint. The server refuses that only if the savepoint has gone with its transaction.
pub(super) async fn roll_back<S: Dialect>(
    connection: &mut Connection<S>,
    script: String,
) -> Result<(), StoreError> {
    S::execute(connection, script).await.map_err(|error| match error {
        sqlx::Error::Database(_) => lost(),
        error => S::failure(error),
    })
}

/// Has sqlx begin a transaction or make a savepoint, and gives its new count.
pub(super) async fn begin<S: Dialect>(
    connection: &mut Connection<S>,
    statement: Option<SqlStr>,
) -> Result<usize, StoreError> {
    Manager::<S>::begin(connection, statement).await.map_err(|error| match error {
        sqlx::Error::BeginFailed => lost(),
        error => S::failure(error),
    })?;
    Ok(Manager::<S>::get_transaction_depth(connection))
}

/// The statements with which sqlx raises its count from the start of `counts` to the end.
pub(crate) fn begin_script(counts: Range<usize>) -> String {
    counts.map(|count| format!("{};", begin_ansi_transaction_sql(count).as_str())).collect()
}

/// Waits for all that was queued or abandoned on the connection, and gives sqlx's count.
pub(super) async fn flush<S: Dialect>(connection: &mut Connection<S>) -> Result<usize, StoreError> {
    loop {
        match S::flush(connection).await {
            Ok(()) => return Ok(Manager::<S>::get_transaction_depth(connection)),
            // Nobody waits for this reply. If the transaction has suffered, its next statement finds out.
            Err(sqlx::Error::Database(_)) => {}
            Err(error) => return Err(S::failure(error)),
        }
    }
}

/// Queues the rollback of the savepoint that sqlx counts as `depth`, and of all above it.
pub(super) fn unwind<S: Dialect>(connection: &mut Connection<S>, depth: usize) {
    S::prepare_unwind(connection, depth);
    let count = Manager::<S>::get_transaction_depth(connection);
    queue_rollbacks::<S>(connection, (count + 1).saturating_sub(depth));
}

/// Tells sqlx that a transaction has ended behind its back. The pool sends the rollbacks and reads the replies, after
/// the caller has its answer.
pub(super) async fn clear_count<S: Dialect>(connection: &mut Connection<S>) -> sqlx::Result<()> {
    let count = Manager::<S>::get_transaction_depth(connection);
    if count > 1 {
        // A rollback to a savepoint that is gone would fail, and cost the pool its connection.
        S::send(connection, begin_script(0..count)).await?;
    }
    queue_rollbacks::<S>(connection, count);
    Ok(())
}

pub(super) fn queue_rollbacks<S: Dialect>(connection: &mut Connection<S>, levels: usize) {
    (0..levels).for_each(|_| Manager::<S>::start_rollback(connection));
}

pub(super) fn lost() -> StoreError {
    StoreError::new(StoreErrorKind::Restart, "the database has rolled this transaction back: run it again")
}
