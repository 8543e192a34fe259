//! The connection of a unit of work: either taken from the pool when it is needed, or borrowed from the caller.

use onceward::store::StoreError;
use sqlx::Pool;
use sqlx::pool::PoolConnection;

use super::dialect::{Connection, Dialect, Isolation};
use crate::common::error::not_applied;

pub(super) enum ConnectionSource<'t, S: Dialect> {
    /// It takes a connection only once it tries to write, so waiters hold none.
    Owned {
        pool: Pool<S::Db>,
        isolation: Option<Isolation>,
        taken: Option<PoolConnection<S::Db>>,
    },
    Joined(&'t mut Connection<S>),
}

impl<S: Dialect> ConnectionSource<'_, S> {
    pub(super) async fn acquire(&mut self) -> Result<(), StoreError> {
        if let Self::Owned { pool, taken: taken @ None, .. } = self {
            // Boxed, since every future around it would otherwise contain its 13 KB.
            let acquired = Box::pin(pool.acquire()).await;
            *taken = Some(acquired.map_err(|error| not_applied(S::failure(error)))?);
        }
        Ok(())
    }

    pub(super) fn connection(&mut self) -> &mut Connection<S> {
        match self {
            Self::Owned { taken, .. } => taken
                .as_mut()
                .expect("a unit has a connection once it has applied a claim, or an empty batch"),
            Self::Joined(connection) => connection,
        }
    }

    /// Gives a connection of the engine's back to its pool, or closes it, which rolls back whatever is open.
    pub(super) fn release(&mut self, reusable: bool) {
        if let Self::Owned { taken, .. } = self
            && let Some(mut connection) = taken.take()
            && !reusable
        {
            connection.close_on_drop();
        }
    }
}
