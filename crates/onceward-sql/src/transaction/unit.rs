//! A unit of work: a transaction of the engine's, or a savepoint in the caller's.
//!
//! It drives sqlx's transaction manager itself. A nested `sqlx::Transaction` that is dropped while it begins rolls
//! back the one around it, whose later statements then commit one by one. The manager still has to know of the unit,
//! or an operation's own `begin` and `commit` would end it.

use std::fmt;

use onceward::store::{Action, Op, Reply, Rivals, StoreError, StoreErrorKind, Transaction};
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql};

use super::{Connection, Dialect, Hold, Isolation};
use crate::batch::Batch;

type Manager<S> = <<S as Dialect>::Db as sqlx::Database>::TransactionManager;

/// The unit of work in which an operation and its record are written together.
///
/// Dropping it undoes what was written through it. Only a `commit` that is cancelled in its last round trip may
/// leave the writes standing, and then all of them.
pub struct SqlTransaction<'t, S: Dialect> {
    store: S,
    link: Link<'t, S>,
    /// sqlx's count of open transactions and savepoints, this one included, while this one is open.
    depth: Option<usize>,
    health: Health,
    hold: Hold,
}

enum Link<'t, S: Dialect> {
    Owned(PoolConnection<S::Db>, Option<Isolation>),
    Joined(&'t mut Connection<S>),
}

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Sound,
    /// A call is under way, or was cancelled.
    Calling,
    Failed,
}

impl<S: Dialect> Link<'_, S> {
    fn connection(&mut self) -> &mut Connection<S> {
        match self {
            Self::Owned(connection, _) => connection,
            Self::Joined(connection) => connection,
        }
    }
}

impl<'t, S: Dialect> SqlTransaction<'t, S> {
    pub(crate) fn owned(store: S, connection: PoolConnection<S::Db>, isolation: Option<Isolation>) -> Self {
        Self::new(store, Link::Owned(connection, isolation))
    }

    pub(crate) fn joined(store: S, connection: &'t mut Connection<S>) -> Self {
        Self::new(store, Link::Joined(connection))
    }

    fn new(store: S, link: Link<'t, S>) -> Self {
        Self { store, link, depth: None, health: Health::Sound, hold: Hold::default() }
    }

    fn is_owned(&self) -> bool {
        matches!(self.link, Link::Owned(..))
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

    async fn begin(&mut self, writes: bool) -> Result<(), StoreError> {
        let statement = match self.link {
            Link::Owned(_, isolation) => {
                Some(AssertSqlSafe(S::begin_statement(isolation, writes)).into_sql_str())
            }
            Link::Joined(_) => None,
        };
        let connection = self.link.connection();
        Manager::<S>::begin(connection, statement).await.map_err(|error| match error {
            sqlx::Error::BeginFailed => lost(),
            error => S::failure(error),
        })?;
        let depth = Manager::<S>::get_transaction_depth(connection);
        self.depth = Some(depth);
        // Where the caller's transaction has ended unnoticed, sqlx begins a new one on SQLite.
        if depth == 1 && !self.is_owned() { Err(lost()) } else { Ok(()) }
    }

    async fn claim(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        if !ops.iter().all(|op| matches!(op.action, Action::Claim(_) | Action::TakeOver(..))) {
            return Err(StoreError::not_applied("a transaction applies only claims and takeovers"));
        }
        let mut batch = Batch::new(ops);
        let begins = self.depth.is_none() && self.is_owned();
        self.store.screen(&mut batch, rivals, &mut self.hold, begins).await?;
        if self.depth.is_none() {
            self.begin(ops.is_empty() || !batch.is_answered()).await?;
        }
        if !batch.is_answered() {
            self.store.claim(self.link.connection(), &mut batch, rivals, &mut self.hold).await?;
        }
        Ok(batch.finish())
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
            None if self.is_owned() && self.depth.is_some() => self.execute(S::PROBE.into()).await,
            None => Ok(()),
        }
    }

    /// Makes a savepoint's writes part of the caller's transaction.
    async fn keep_savepoint(&mut self, depth: usize) -> Result<(), StoreError> {
        if S::CANCELS_RELEASE {
            return self.end().await;
        }
        // A cancelled release would leave sqlx counting a savepoint that is gone. So an empty one takes its place in
        // the same round trip, and sqlx's count goes down with no await, as that one is rolled back.
        let (release, again) = (commit_ansi_transaction_sql(depth), begin_ansi_transaction_sql(depth - 1));
        self.execute(format!("{}; {}", release.as_str(), again.as_str())).await?;
        self.undo_savepoint(depth).await
    }

    async fn undo_savepoint(&mut self, depth: usize) -> Result<(), StoreError> {
        self.depth = None;
        Manager::<S>::start_rollback(self.link.connection());
        // sqlx would leave it in place, and PostgreSQL keeps a lock for each savepoint that is open.
        self.execute(commit_ansi_transaction_sql(depth).as_str().into()).await
    }

    async fn end(&mut self) -> Result<(), StoreError> {
        Manager::<S>::commit(self.link.connection()).await.map_err(S::failure)?;
        self.depth = None;
        Ok(())
    }

    async fn execute(&mut self, script: String) -> Result<(), StoreError> {
        S::execute(self.link.connection(), script).await.map_err(S::failure)
    }
}

fn lost() -> StoreError {
    StoreError::new(StoreErrorKind::Restart, "the database has rolled this transaction back: run it again")
}

impl<S: Dialect> Transaction for SqlTransaction<'_, S> {
    type Connection = Connection<S>;

    fn connection(&mut self) -> &mut Self::Connection {
        self.link.connection()
    }

    async fn apply(&mut self, ops: &[Op], rivals: Rivals) -> Result<Vec<Reply>, StoreError> {
        self.enter()?;
        let outcome = self.claim(ops, rivals).await;
        self.leave(outcome)
    }

    async fn commit(mut self, completion: Option<&Op>) -> Result<(), StoreError> {
        self.enter()?;
        let completed = self.complete(completion).await;
        self.leave(completed)?;
        let Some(depth) = self.depth else { return Ok(()) };
        self.enter()?;
        if self.is_owned() {
            let committed = self.end().await;
            self.health = Health::Sound;
            return committed;
        }
        let kept = self.keep_savepoint(depth).await;
        self.leave(kept)
    }

    async fn rollback(mut self) -> Result<(), StoreError> {
        let Some(depth) = self.depth else { return Ok(()) };
        let cancelled = std::mem::replace(&mut self.health, Health::Calling) == Health::Calling;
        let outcome = if self.is_owned() {
            let outcome = Manager::<S>::rollback(self.link.connection()).await.map_err(S::failure);
            if outcome.is_err() || cancelled {
                // Dropping the unit now closes the connection, which also rolls back.
                return Ok(());
            }
            self.depth = None;
            outcome
        } else {
            self.undo_savepoint(depth).await
        };
        self.leave(outcome)
    }
}

impl<S: Dialect> Drop for SqlTransaction<'_, S> {
    fn drop(&mut self) {
        match &mut self.link {
            // The server may have begun a transaction that sqlx knows nothing of.
            Link::Owned(connection, _)
                if self.health == Health::Calling
                    || (self.health == Health::Failed && self.depth.is_none()) =>
            {
                connection.close_on_drop();
            }
            link if self.depth.is_some() => Manager::<S>::start_rollback(link.connection()),
            _ => {}
        }
    }
}

impl<S: Dialect> fmt::Debug for SqlTransaction<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlTransaction").field(&self.store.location()).finish()
    }
}
