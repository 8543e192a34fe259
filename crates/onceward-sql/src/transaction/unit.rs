//! A unit of work: a transaction of the engine's, or a savepoint in the caller's.
//!
//! It drives sqlx's transaction manager itself. A nested `sqlx::Transaction` that is dropped while it begins rolls
//! back the one around it, whose later statements then commit one by one. The manager still has to know of the unit,
//! or an operation's own `begin` and `commit` would end it. An operation's `begin` that is dropped rolls the unit
//! back in the same way, so sqlx's count is checked whenever the operation has had the connection.

use std::fmt;

use onceward::store::{Action, Op, Reply, Rivals, Savepoint, StoreError, StoreErrorKind, Transaction};
use sqlx::{AssertSqlSafe, Pool, SqlSafeStr, SqlStr};
use sqlx_core::transaction::{
    TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql,
    rollback_ansi_transaction_sql,
};

use super::link::Link;
use super::{Connection, Dialect, Hold, Isolation};
use crate::batch::Batch;

type Manager<S> = <<S as Dialect>::Db as sqlx::Database>::TransactionManager;

/// The unit of work in which an operation and its record are written together. It is a savepoint in your transaction
/// if it is `JOINED`, and otherwise a transaction of the engine's.
///
/// Dropping it undoes what was written through it. Only a `commit` that is cancelled in its last round trip may
/// leave the writes standing, and then all of them. In a savepoint whose connection nobody took, not even that does.
pub struct SqlTransaction<'t, S: Dialect, const JOINED: bool = true> {
    store: S,
    link: Link<'t, S>,
    /// sqlx's count of open transactions and savepoints, this one included, while this one is open.
    depth: Option<usize>,
    /// Whether the operation has had the connection since that count was last found right.
    lent: bool,
    /// Whether its savepoint is there twice.
    doubled: bool,
    health: Health,
    hold: Hold,
}

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Sound,
    /// A call is under way, or was cancelled.
    Calling,
    Failed,
}

impl<S: Dialect> SqlTransaction<'_, S, false> {
    pub(crate) fn owned(store: S, pool: Pool<S::Db>, isolation: Option<Isolation>) -> Self {
        Self::new(store, Link::Owned { pool, isolation, taken: None })
    }
}

impl<'t, S: Dialect> SqlTransaction<'t, S> {
    pub(crate) fn joined(store: S, connection: &'t mut Connection<S>) -> Self {
        Self::new(store, Link::Joined(connection))
    }
}

impl<'t, S: Dialect, const JOINED: bool> SqlTransaction<'t, S, JOINED> {
    fn new(store: S, link: Link<'t, S>) -> Self {
        Self {
            store,
            link,
            depth: None,
            lent: false,
            doubled: false,
            health: Health::Sound,
            hold: Hold::default(),
        }
    }

    fn enter(&mut self) -> Result<(), StoreError> {
        if self.health != Health::Sound {
            return Err(StoreError::not_applied(
                "an earlier call in this transaction failed or was cancelled",
            ));
        }
        self.health = Health::Calling;
        Ok(())
    }

    /// Ends a call that has not sent a `COMMIT`, so that nothing of it can stand after an error.
    fn leave<T>(&mut self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        self.health = if outcome.is_ok() { Health::Sound } else { Health::Failed };
        outcome.map_err(|error| match error.kind() {
            StoreErrorKind::Uncertain => StoreError::not_applied(error),
            _ => error,
        })
    }

    async fn begin(&mut self, batch: &mut Batch<'_>, rivals: Rivals) -> Result<(), StoreError> {
        self.link.acquire().await?;
        let (reports, is_empty) = (rivals == Rivals::Report, batch.is_answered());
        let Link::Owned { isolation, .. } = self.link else { return self.begin_savepoint().await };
        let connection = self.link.connection();
        if reports && self.store.begin_claiming(connection, isolation, batch, &mut self.hold).await? {
            self.depth = Some(1);
        } else if is_empty || !batch.is_answered() {
            let statement = S::begin_statement(isolation, reports || is_empty);
            self.open(Some(AssertSqlSafe(statement).into_sql_str())).await?;
        } else {
            self.link.release(true);
        }
        Ok(())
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

    /// Has sqlx begin a transaction or make a savepoint, and gives its new count.
    async fn open(&mut self, statement: Option<SqlStr>) -> Result<usize, StoreError> {
        let connection = self.link.connection();
        Manager::<S>::begin(connection, statement).await.map_err(|error| match error {
            sqlx::Error::BeginFailed => lost(),
            error => S::failure(error),
        })?;
        Ok(*self.depth.insert(Manager::<S>::get_transaction_depth(connection)))
    }

    async fn claim(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        if !ops.iter().all(|op| matches!(op.action, Action::Claim(_) | Action::TakeOver(..))) {
            return Err(StoreError::not_applied("a transaction applies only claims and takeovers"));
        }
        let mut batch = Batch::new(ops);
        let begins = self.depth.is_none() && !JOINED;
        self.store.screen(&mut batch, rivals, &mut self.hold, begins).await?;
        if self.depth.is_none() && (ops.is_empty() || !batch.is_answered()) {
            self.begin(&mut batch, rivals).await?;
        }
        if !batch.is_answered() {
            self.store.claim(self.link.connection(), &mut batch, rivals, &mut self.hold).await?;
        }
        Ok(batch.finish())
    }

    /// sqlx's count of open transactions and savepoints.
    async fn count(&mut self) -> Result<usize, StoreError> {
        if self.lent {
            S::settle(self.link.connection()).await.map_err(S::failure)?;
        }
        Ok(Manager::<S>::get_transaction_depth(self.link.connection()))
    }

    /// Undoes the unit and fails, unless the operation has left sqlx's count as it found it.
    async fn check_count(&mut self) -> Result<(), StoreError> {
        if let Some(depth) = self.depth
            && self.count().await? != depth
        {
            if JOINED {
                self.undo_savepoint(depth).await?;
            }
            return Err(StoreError::not_applied(
                "a nested transaction of the operation failed to begin or was left open, so all is rolled back",
            ));
        }
        self.lent = false;
        Ok(())
    }

    /// Writes the completion. Either way it proves that the transaction has not been aborted.
    async fn complete(&mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        match completion {
            Some(Op { id, action: Action::Update(write) }) if self.depth.is_some() => {
                let held = self.store.complete(self.link.connection(), *id, write).await?;
                if held { Ok(()) } else { Err(lost()) }
            }
            Some(_) => {
                Err(StoreError::not_applied("a completion is the update of a claim of this transaction"))
            }
            None if !JOINED && self.depth.is_some() => self.execute(S::PROBE.into()).await,
            None => Ok(()),
        }
    }

    /// Completes and commits in one round trip, if the server can.
    async fn commit_at_once(&mut self, completion: Option<&Op>) -> Option<Result<(), StoreError>> {
        let Some(Op { id, action: Action::Update(write) }) = completion else { return None };
        self.depth.filter(|_| !JOINED)?;
        let committed = self.store.complete_and_commit(self.link.connection(), *id, write)?.await;
        Some(committed.map(|()| self.discount()))
    }

    /// Rolls back to the unit's savepoint, and no further.
    async fn undo_savepoint(&mut self, depth: usize) -> Result<(), StoreError> {
        let count = self.count().await?;
        self.depth = None;
        // sqlx would leave it in place, and PostgreSQL keeps a lock for each savepoint that is open.
        let release = format!("{};", commit_ansi_transaction_sql(depth).as_str());
        let release = release.repeat(1 + usize::from(self.doubled));
        if count >= depth {
            (depth..=count).for_each(|_| Manager::<S>::start_rollback(self.link.connection()));
            if depth == 1 { Ok(()) } else { self.execute(release).await }
        } else if count + 1 == depth && count > 0 {
            // sqlx has rolled back to it already, but the operation may have written since.
            self.execute(format!("{}; {release}", rollback_ansi_transaction_sql(depth).as_str())).await
        } else {
            Err(lost())
        }
    }

    /// Ends a transaction of the engine's. If in doubt it closes the connection, which also rolls back.
    async fn undo_transaction(&mut self, cancelled: bool) {
        let ended = !cancelled
            && self.depth.is_some()
            && self.check_count().await.is_ok()
            && self.end(false).await.is_ok();
        self.depth = None;
        self.link.release(ended);
    }

    async fn end(&mut self, commits: bool) -> Result<(), StoreError> {
        match S::RESTORE {
            Some(restore) => {
                self.execute(format!("{}; {restore}", if commits { "COMMIT" } else { "ROLLBACK" })).await?;
                self.discount();
            }
            None if commits => Manager::<S>::commit(self.link.connection()).await.map_err(S::failure)?,
            None => Manager::<S>::rollback(self.link.connection()).await.map_err(S::failure)?,
        }
        self.depth = None;
        Ok(())
    }

    /// Tells sqlx that the engine's transaction has ended. The pool sends the rollback, after the caller has its answer.
    fn discount(&mut self) {
        Manager::<S>::start_rollback(self.link.connection());
        self.depth = None;
    }

    async fn execute(&mut self, script: String) -> Result<(), StoreError> {
        S::execute(self.link.connection(), script).await.map_err(S::failure)
    }
}

fn lost() -> StoreError {
    StoreError::new(StoreErrorKind::Restart, "the database has rolled this transaction back: run it again")
}

impl<S: Dialect> Savepoint for SqlTransaction<'_, S> {}

impl<S: Dialect, const JOINED: bool> Transaction for SqlTransaction<'_, S, JOINED> {
    type Connection = Connection<S>;

    fn connection(&mut self) -> &mut Self::Connection {
        self.lent = true;
        self.link.connection()
    }

    async fn apply(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        self.enter()?;
        let outcome = self.claim(ops, rivals).await;
        self.leave(outcome)
    }

    async fn commit(mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        let lent = self.lent;
        self.enter()?;
        let counted = self.check_count().await;
        self.leave(counted)?;
        self.enter()?;
        if let Some(committed) = self.commit_at_once(completion).await {
            self.health = Health::Sound;
            return committed;
        }
        let completed = self.complete(completion).await;
        self.leave(completed)?;
        let Some(depth) = self.depth else { return Ok(()) };
        self.enter()?;
        if !JOINED {
            let committed = self.end(true).await;
            self.health = Health::Sound;
            return committed;
        }
        let kept = S::keep(self.link.connection(), depth, lent).await;
        let count = Manager::<S>::get_transaction_depth(self.link.connection());
        self.depth = self.depth.filter(|_| count >= depth);
        self.leave(kept.map_err(S::failure))
    }

    async fn reset(&mut self) -> Result<(), StoreError> {
        let cancelled = std::mem::replace(&mut self.health, Health::Calling) == Health::Calling;
        let mut outcome = Ok(());
        if !JOINED {
            self.undo_transaction(cancelled).await;
        } else if let Some(depth) = self.depth {
            outcome = self.undo_savepoint(depth).await;
        }
        self.hold = Hold::default();
        self.leave(outcome)
    }
}

impl<S: Dialect, const JOINED: bool> Drop for SqlTransaction<'_, S, JOINED> {
    fn drop(&mut self) {
        let Some(depth) = self.depth else {
            // After a failure, the server may have begun a transaction that sqlx knows nothing of.
            return self.link.release(self.health == Health::Sound);
        };
        let connection = self.link.connection();
        if JOINED && self.lent {
            S::settle_now(connection);
            let count = Manager::<S>::get_transaction_depth(connection);
            (depth..=count).for_each(|_| Manager::<S>::start_rollback(connection));
        } else {
            let in_step = Manager::<S>::get_transaction_depth(connection) == depth;
            Manager::<S>::start_rollback(connection);
            self.link.release(in_step && self.health != Health::Calling && S::RESTORE.is_none());
        }
    }
}

impl<S: Dialect, const JOINED: bool> fmt::Debug for SqlTransaction<'_, S, JOINED> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlTransaction").field(&self.store.location()).finish()
    }
}
