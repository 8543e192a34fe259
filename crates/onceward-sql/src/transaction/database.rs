//! The entry points of the transactional mode: `SqlDatabase`, and each store's `database` and `join` methods.

use std::sync::Arc;

use onceward::store::{Database, Store, StoreError};
use sqlx::Pool;

use super::connection::ConnectionSource;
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
#[derive(Clone, derive_more::Debug)]
#[debug("SqlDatabase({})", store.location())]
pub struct SqlDatabase<S: Dialect> {
    store: S,
    pool: PoolOf<S>,
    isolation: Option<Isolation>,
    verifier: Arc<Verifier>,
    lock_table: LockTable,
}

/// Behind this alias, `derive(Clone)` does not demand that sqlx's marker type be `Clone`.
type PoolOf<S> = Pool<<S as Dialect>::Db>;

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
        let source =
            ConnectionSource::Owned { pool: self.pool.clone(), isolation: self.isolation, taken: None };
        Ok(SqlTransaction::new(self.store.clone(), self.lock_table.clone(), source))
    }
}

/// Implements what is the same for all three stores: `Dialect`, `Debug`, and the two ways into the transactional mode.
macro_rules! impl_dialect {
    ($store:ident, $db:ty) => {
        impl $crate::transaction::Dialect for $store {
            type Db = $db;
        }

        impl std::fmt::Debug for $store {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($store)).field(&onceward::store::Store::location(self)).finish()
            }
        }

        impl $store {
            /// Lets the engine begin transactions on this pool, which must lead to the store's database.
            pub fn database(&self, pool: sqlx::Pool<$db>) -> $crate::transaction::SqlDatabase<Self> {
                $crate::transaction::SqlDatabase::new(self.clone(), pool)
            }

            /// A unit of work inside your transaction, which must be on the store's database. It is a savepoint: what
            /// it wrote commits with your transaction, and if it fails or is dropped, your transaction goes on without it.
            pub fn join<'t>(
                &self,
                transaction: &'t mut sqlx::Transaction<'_, $db>,
            ) -> $crate::transaction::SqlTransaction<'t, Self> {
                $crate::transaction::SqlTransaction::joined(self.clone(), transaction)
            }
        }
    };
}
pub(crate) use impl_dialect;
