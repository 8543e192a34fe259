//! A unit of work: a transaction of the engine's, or a savepoint in the caller's.
//!
//! It drives sqlx's transaction manager itself. A nested `sqlx::Transaction` that is dropped while it begins rolls
//! back the one around it, whose later statements then commit one by one. The manager still has to know of the unit,
//! or an operation's own `begin` and `commit` would end it. An operation's `begin` that is dropped rolls a level
//! back in the same way, so the operation runs under a [guard](super::savepoints), and sqlx's count is checked
//! whenever it has had the connection.

use onceward::store::{Action, Op, Reply, Rivals, Savepoint, Store, StoreError, StoreErrorKind, Transaction};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};
use sqlx_core::transaction::{
    TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql,
    rollback_ansi_transaction_sql,
};

use super::connection::ConnectionSource;
use super::dialect::{Connection, Dialect};
use super::location::may_be_same;
use super::locks::{LockTable, TxLocks};
use super::savepoints::{self, Manager, SPARE_LEVELS, Writes, lost};
use super::verify::other_store;
use crate::common::batch::Batch;
use crate::common::error::not_applied;

/// The unit of work in which an operation and its record are written together. It is a savepoint in your transaction
/// if it is `JOINED`, and otherwise a transaction of the engine's.
///
/// Dropping it undoes what was written through it. Only a `commit` that is cancelled in its last round trip may
/// leave the writes standing, and then all of them. In a savepoint whose connection nobody took, not even that does.
#[derive(derive_more::Debug)]
#[debug("SqlTransaction({})", store.location())]
pub struct SqlTransaction<'t, S: Dialect, const JOINED: bool = true> {
    store: S,
    source: ConnectionSource<'t, S>,
    /// sqlx's count of open transactions and savepoints, this one included, while this one is open.
    depth: Option<usize>,
    /// Whether the operation has had the connection since that count was last found right.
    lent: bool,
    /// Whether an operation may get the connection, and therefore needs a guard.
    may_lend: bool,
    /// Whether it has a guard above that count, or a part of one.
    guarded: bool,
    /// Whether its savepoint is there twice.
    doubled: bool,
    state: CallState,
    locks: TxLocks<S::State>,
}

#[derive(Clone, Copy, PartialEq)]
enum CallState {
    Ready,
    /// A call is under way, or was cancelled.
    InFlight,
    Failed,
}

impl<'t, S: Dialect> SqlTransaction<'t, S> {
    pub(crate) fn joined(store: S, connection: &'t mut Connection<S>) -> Self {
        let lock_table = store.lock_table();
        Self::new(store, lock_table, ConnectionSource::Joined(connection))
    }
}

impl<'t, S: Dialect, const JOINED: bool> SqlTransaction<'t, S, JOINED> {
    pub(super) fn new(store: S, lock_table: LockTable, source: ConnectionSource<'t, S>) -> Self {
        Self {
            store,
            source,
            depth: None,
            lent: false,
            may_lend: true,
            guarded: false,
            doubled: false,
            state: CallState::Ready,
            locks: TxLocks::new(lock_table),
        }
    }

    fn enter(&mut self) -> Result<(), StoreError> {
        if self.state != CallState::Ready {
            return Err(StoreError::not_applied(
                "an earlier call in this transaction failed or was cancelled",
            ));
        }
        self.state = CallState::InFlight;
        Ok(())
    }

    /// Ends a call that has not sent a `COMMIT`, so that nothing of it can stand after an error.
    fn leave<T>(&mut self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        self.state = if outcome.is_ok() { CallState::Ready } else { CallState::Failed };
        outcome.map_err(|error| match error.kind() {
            StoreErrorKind::Uncertain => not_applied(error),
            _ => error,
        })
    }

    async fn begin(&mut self, eager: bool) -> Result<(), StoreError> {
        self.source.acquire().await?;
        let ConnectionSource::Owned { isolation, .. } = self.source else {
            return self.begin_savepoint().await;
        };
        let statement = S::begin_statement(isolation, eager);
        self.open(Some(AssertSqlSafe(statement).into_sql_str())).await.map(drop)
    }

    async fn begin_savepoint(&mut self) -> Result<(), StoreError> {
        self.doubled = false;
        let depth = self.open(None).await?;
        // Where the caller's transaction has ended unnoticed, sqlx begins a new one on SQLite.
        if depth == 1 {
            return Err(lost());
        }
        if S::DOUBLES_SAVEPOINT {
            self.execute(begin_ansi_transaction_sql(depth - 1).as_str().into()).await?;
            self.doubled = true;
        }
        Ok(())
    }

    async fn open(&mut self, statement: Option<SqlStr>) -> Result<usize, StoreError> {
        let depth = savepoints::begin::<S>(self.source.connection(), statement).await?;
        Ok(*self.depth.insert(depth))
    }

    async fn claim(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        if !ops.iter().all(|op| matches!(op.action, Action::Claim(_) | Action::TakeOver(..))) {
            return Err(StoreError::not_applied("a transaction applies only claims and takeovers"));
        }
        if self.lent {
            return Err(StoreError::not_applied(
                "a transaction applies claims only before its operation runs",
            ));
        }
        // The guard has to come after every claim.
        let was_guarded = self.guarded;
        self.remove_guard(Writes::Keep).await?;
        let mut batch = Batch::new(ops);
        let begins = self.depth.is_none() && !JOINED;
        // The dialect's futures are boxed, since every future around this one would otherwise have room for them.
        Box::pin(self.store.precheck(&mut batch, rivals, &mut self.locks, begins)).await?;
        let reports = rivals == Rivals::Report;
        // Duplicates would otherwise queue for the pool, ahead of other keys, only to get this same answer.
        for (at, _) in batch.pending().into_iter().filter(|(_, op)| reports && self.locks.has_rival(&op.id)) {
            batch.answer(at, Reply::Locked);
        }
        if self.depth.is_none() && (ops.is_empty() || !batch.is_answered()) {
            self.begin(reports || ops.is_empty()).await?;
        }
        if !batch.is_answered() {
            Box::pin(self.store.claim(self.source.connection(), &mut batch, rivals, &mut self.locks)).await?;
        }
        let has_written = batch.has_written();
        let replies = batch.finish();
        for (op, _) in ops.iter().zip(&replies).filter(|(_, reply)| **reply == Reply::Applied) {
            self.locks.try_lock(op.id);
        }
        let has_savepoint = std::mem::take(&mut self.locks.has_guard_savepoint);
        if let Some(depth) = self.depth.filter(|_| self.may_lend)
            && (was_guarded || ops.is_empty() || has_written)
        {
            self.guarded = true;
            let connection = self.source.connection();
            if !has_savepoint {
                S::send(connection, savepoints::guard_savepoint(depth)).await.map_err(S::failure)?;
            }
            savepoints::add_spare_levels::<S>(connection).await?;
        }
        Ok(replies)
    }

    /// Brings sqlx's count back to the unit's own, if it has a guard.
    async fn remove_guard(&mut self, writes: Writes) -> Result<(), StoreError> {
        let Some(depth) = self.depth.filter(|_| self.guarded) else { return Ok(()) };
        let count = self.count().await?;
        savepoints::remove_guard::<S>(self.source.connection(), depth, count, writes).await?;
        (self.guarded, self.lent) = (false, false);
        savepoints::flush::<S>(self.source.connection()).await.map(drop)
    }

    /// sqlx's count of open transactions and savepoints. It is an error if the unit is no longer among them.
    async fn count(&mut self) -> Result<usize, StoreError> {
        let connection = self.source.connection();
        let count = if self.lent {
            savepoints::flush::<S>(connection).await?
        } else {
            Manager::<S>::get_transaction_depth(connection)
        };
        if self.depth.is_some_and(|depth| count < depth) {
            tracing::error!(
                "a transaction was rolled back under its operation, whose later writes may stand with no record: \
                 return the error of a statement or of a nested `begin` that fails"
            );
            return Err(lost());
        }
        Ok(count)
    }

    /// What that count is while no nested transaction is open or lost.
    fn expected_count(&self) -> Option<usize> {
        self.depth.map(|depth| depth + if self.guarded { SPARE_LEVELS } else { 0 })
    }

    /// Fails unless the operation has left sqlx's count as it found it.
    async fn check_count(&mut self) -> Result<(), StoreError> {
        if let Some(expected) = self.expected_count()
            && self.count().await? != expected
        {
            return Err(StoreError::not_applied(
                "a nested transaction of the operation failed to begin or was left open, so all is rolled back",
            ));
        }
        self.lent = false;
        Ok(())
    }

    async fn discard(&mut self) -> Result<(), StoreError> {
        match (self.lent, self.guarded) {
            (false, _) => Ok(()),
            (true, true) => self.remove_guard(Writes::Discard).await,
            (true, false) => {
                Err(StoreError::not_applied("only the writes that follow a claim can be discarded"))
            }
        }
    }

    /// Writes the completion. Either way it proves that the transaction has not been aborted.
    async fn complete(&mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        match completion {
            Some(Op { id, action: Action::Update(write) }) if self.depth.is_some() => {
                let found = Box::pin(self.store.complete(self.source.connection(), *id, write)).await?;
                if found { Ok(()) } else { Err(lost()) }
            }
            Some(_) => {
                Err(StoreError::not_applied("a completion is the update of a claim of this transaction"))
            }
            None if !JOINED && self.depth.is_some() => self.execute(S::ALIVE_CHECK.into()).await,
            None => Ok(()),
        }
    }

    async fn commit_transaction(&mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        self.enter()?;
        let completed = match self.check_count().await {
            Ok(()) => self.complete(completion).await,
            Err(error) => Err(error),
        };
        self.leave(completed)?;
        if self.depth.is_none() {
            return Ok(());
        }
        self.enter()?;
        let committed = self.end(true).await;
        if committed.as_ref().is_err_and(|error| error.kind() != StoreErrorKind::Uncertain) {
            // The guard may have gone with the transaction, and a lost conflict should not cost a connection.
            self.undo_transaction(false).await;
        }
        self.state = CallState::Ready;
        committed
    }

    async fn commit_savepoint(&mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        let lent = self.lent;
        self.check_count().await?;
        self.remove_guard(Writes::Keep).await?;
        self.complete(completion).await?;
        let Some(depth) = self.depth else { return Ok(()) };
        let kept = S::release_savepoint(self.source.connection(), depth, lent).await;
        let count = Manager::<S>::get_transaction_depth(self.source.connection());
        self.depth = self.depth.filter(|_| count >= depth);
        kept.map_err(S::failure)
    }

    /// Ends a call after which a savepoint can only commit. A failure undoes it here, because a `Drop` would leave the
    /// errors of its rollbacks to the caller's next statement.
    async fn leave_or_undo(&mut self, mut outcome: Result<(), StoreError>) -> Result<(), StoreError> {
        if let Some(depth) = self.depth.filter(|_| JOINED && outcome.is_err())
            && let Err(error) = self.undo_savepoint(depth).await
            && error.kind() == StoreErrorKind::Restart
        {
            outcome = Err(error);
        }
        self.leave(outcome)
    }

    /// Rolls back to the unit's savepoint, and no further.
    async fn undo_savepoint(&mut self, depth: usize) -> Result<(), StoreError> {
        let count = savepoints::flush::<S>(self.source.connection()).await?;
        self.mark_ended();
        // sqlx would leave it in place, and PostgreSQL keeps a lock for each savepoint that is open.
        let release = format!("{};", commit_ansi_transaction_sql(depth).as_str());
        let release = release.repeat(1 + usize::from(self.doubled));
        let connection = self.source.connection();
        if count >= depth {
            savepoints::unwind::<S>(connection, depth);
            if depth == 1 {
                return Ok(());
            }
            savepoints::flush::<S>(connection).await?;
            return savepoints::roll_back::<S>(connection, release).await;
        }
        if count + 1 == depth && count > 0 {
            // sqlx has rolled back to it already, but the operation may have written since. It may also have made
            // another savepoint of this name, so the caller's transaction can't be trusted even then.
            let script = format!("{}; {release}", rollback_ansi_transaction_sql(depth).as_str());
            savepoints::roll_back::<S>(connection, script).await?;
        }
        Err(lost())
    }

    /// Ends a transaction of the engine's. If in doubt it closes the connection, which also rolls back.
    async fn undo_transaction(&mut self, cancelled: bool) {
        let ended =
            !cancelled && self.depth.is_some() && self.count().await.is_ok() && self.end(false).await.is_ok();
        self.mark_ended();
        self.source.release(ended);
    }

    async fn end(&mut self, commits: bool) -> Result<(), StoreError> {
        let connection = self.source.connection();
        if S::RESTORE.is_some() || Manager::<S>::get_transaction_depth(connection) > 1 {
            let verb = if commits { "COMMIT" } else { "ROLLBACK" };
            self.execute(S::RESTORE.map_or(verb.into(), |restore| format!("{verb}; {restore}"))).await?;
            // If sqlx can't be told that the transaction has ended, the connection is closed.
            if savepoints::clear_count::<S>(self.source.connection()).await.is_err() {
                self.source.release(false);
            }
        } else if commits {
            Manager::<S>::commit(connection).await.map_err(S::failure)?;
        } else {
            Manager::<S>::rollback(connection).await.map_err(S::failure)?;
        }
        self.mark_ended();
        Ok(())
    }

    fn mark_ended(&mut self) {
        (self.depth, self.guarded, self.lent) = (None, false, false);
    }

    async fn execute(&mut self, script: String) -> Result<(), StoreError> {
        S::execute(self.source.connection(), script).await.map_err(S::failure)
    }
}

impl<S: Dialect> Savepoint for SqlTransaction<'_, S> {
    fn forgo_connection(&mut self) {
        self.may_lend = false;
    }
}

impl<S: Dialect, const JOINED: bool> Transaction for SqlTransaction<'_, S, JOINED> {
    type Connection = Connection<S>;

    fn verify(&self, store: &dyn Store) -> Result<(), StoreError> {
        let (theirs, ours) = (store.location(), self.store.location());
        if may_be_same(&theirs, &ours) { Ok(()) } else { Err(other_store(&theirs, &ours)) }
    }

    fn connection(&mut self) -> &mut Self::Connection {
        self.lent = true;
        self.source.connection()
    }

    async fn apply(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        self.enter()?;
        let outcome = self.claim(ops, rivals).await;
        self.leave(outcome)
    }

    async fn discard_writes(&mut self) -> Result<(), StoreError> {
        self.enter()?;
        let discarded = self.discard().await;
        self.leave_or_undo(discarded).await
    }

    async fn commit(mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        if !JOINED {
            return self.commit_transaction(completion).await;
        }
        self.enter()?;
        let committed = self.commit_savepoint(completion).await;
        self.leave_or_undo(committed).await
    }

    async fn reset(&mut self) -> Result<(), StoreError> {
        let cancelled = std::mem::replace(&mut self.state, CallState::InFlight) == CallState::InFlight;
        let mut outcome = Ok(());
        if !JOINED {
            self.undo_transaction(cancelled).await;
        } else if let Some(depth) = self.depth {
            outcome = self.undo_savepoint(depth).await;
        }
        self.locks.release();
        self.leave(outcome)
    }
}

impl<S: Dialect, const JOINED: bool> Drop for SqlTransaction<'_, S, JOINED> {
    fn drop(&mut self) {
        let Some(depth) = self.depth else {
            // After a failure, the server may have begun a transaction that sqlx knows nothing of.
            return self.source.release(self.state == CallState::Ready);
        };
        let expected = self.expected_count();
        let connection = self.source.connection();
        if !JOINED {
            let count = Manager::<S>::get_transaction_depth(connection);
            savepoints::queue_rollbacks::<S>(connection, count);
            // Rollbacks can't lower the count past a released level, and do not restore the session's settings.
            let is_clean = !(self.guarded && S::KEEPS_DEPTH_ON_ERROR) && S::RESTORE.is_none();
            self.source.release(is_clean && Some(count) == expected && self.state != CallState::InFlight);
        } else if self.lent || self.guarded {
            savepoints::unwind::<S>(connection, depth);
        } else {
            // On SQLite, sqlx expects this rollback even after a cancelled release that has lowered its count.
            savepoints::queue_rollbacks::<S>(connection, 1);
        }
    }
}
