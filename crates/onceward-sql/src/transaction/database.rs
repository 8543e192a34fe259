//! The transactional mode: what is the same in all dialects.

use std::fmt;
use std::sync::Arc;

use onceward::store::{Database, Store, StoreError};
use sqlx::Pool;

use super::dialect::{Dialect, Isolation};
use super::locks::LockTable;
use super::unit::SqlTransaction;
use super::verify::Verifier;

/// A pool on which the engine begins transactions of its own. It comes from a store's `database` method.
///
/// The inbox does not mark events in such a transaction, which would commit before they are handled:
///
/// ```compile_fail,E0277
/// # use onceward::store::Database;
/// async fn mark<S: onceward_sql::Dialect>(inbox: onceward::Inbox, database: onceward_sql::SqlDatabase<S>) {
///     inbox.mark_if_first_seen(database.begin().await.unwrap(), "event").await.unwrap();
/// }
/// ```
pub struct SqlDatabase<S: Dialect> {
    store: S,
    pool: Pool<S::Db>,
    isolation: Option<Isolation>,
    verifier: Arc<Verifier>,
    lock_table: LockTable,
}

impl<S: Dialect> Clone for SqlDatabase<S> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            pool: self.pool.clone(),
            isolation: self.isolation,
            verifier: self.verifier.clone(),
            lock_table: self.lock_table.clone(),
        }
    }
}

impl<S: Dialect> fmt::Debug for SqlDatabase<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlDatabase").field(&self.store.location()).field(&self.isolation).finish()
    }
}

impl<S: Dialect> SqlDatabase<S> {
    pub(crate) fn new(store: S, pool: Pool<S::Db>) -> Self {
        let (verifier, lock_table) = (Arc::new(Verifier::new(&store, &pool)), store.lock_table());
        Self { store, pool, isolation: None, verifier, lock_table }
    }

    /// Begins transactions at this level, and not at the database's default.
    pub fn isolation(self, isolation: Isolation) -> Self {
        Self { isolation: Some(isolation), ..self }
    }

    /// The pool.
    pub fn pool(&self) -> &Pool<S::Db> {
        &self.pool
    }
}

impl<S: Dialect> Database for SqlDatabase<S> {
    type Transaction = SqlTransaction<'static, S, false>;

    const READS_FIRST: bool = S::READS_FIRST;

    async fn verify(&self, store: &dyn Store) -> Result<(), StoreError> {
        self.verifier.verify(store, &self.store, &self.pool).await
    }

    async fn begin(&self) -> Result<Self::Transaction, StoreError> {
        Ok(SqlTransaction::owned(
            self.store.clone(),
            self.lock_table.clone(),
            self.pool.clone(),
            self.isolation,
        ))
    }
}

/// Gives a store its two ways into the transactional mode.
macro_rules! entry_points {
    ($db:ty) => {
        /// Lets the engine begin transactions on this pool, which must lead to the store's database.
        pub fn database(&self, pool: sqlx::Pool<$db>) -> $crate::SqlDatabase<Self> {
            $crate::SqlDatabase::new(self.clone(), pool)
        }

        /// A unit of work inside your transaction, which must be on the store's database. It is a savepoint: what it
        /// wrote commits with your transaction, and if it fails or is dropped, your transaction goes on without it.
        pub fn join<'t>(
            &self,
            transaction: &'t mut sqlx::Transaction<'_, $db>,
        ) -> $crate::SqlTransaction<'t, Self> {
            $crate::SqlTransaction::joined(self.clone(), transaction)
        }
    };
}
pub(crate) use entry_points;
