//! The extractor that gives a handler its transaction.

use std::sync::Arc;

use http::Extensions;
use onceward::raw;
use onceward::store::{Database, Transaction};
use tokio::sync::{Mutex, OwnedMappedMutexGuard, OwnedMutexGuard};

use super::serve::Flow;
use crate::wire::Problem;

/// The request's transaction, lent to its handler. It can't commit: the layer does, with the record.
///
/// It is an axum extractor. It must be dropped by the time that the response is complete, or the request fails and
/// rolls back.
pub struct Tx<D: Database>(OwnedMappedMutexGuard<Option<D::Transaction>, D::Transaction>);

impl<D: Database> Tx<D> {
    /// Takes the transaction from a request's extensions. For a request with no key it begins here, so that one that
    /// needs none costs none.
    pub async fn from_extensions(extensions: &Extensions) -> Result<Self, Problem> {
        let missing = "the handler takes a Tx, but no transactional layer for that database wraps it";
        let slot = extensions.get::<TxSlot<D>>().ok_or_else(|| Problem::misconfigured(missing))?;
        let taken = |_| Problem::misconfigured("the request's Tx was taken twice; take it once and lend it");
        let mut place = slot.place.clone().try_lock_owned().map_err(taken)?;
        let transaction = match place.take() {
            Some(transaction) => transaction,
            None => raw::begin_plain(&slot.mode.database).await?,
        };
        Ok(Self(OwnedMutexGuard::map(place, |place| place.insert(transaction))))
    }

    /// The connection to run queries on.
    pub fn connection(&mut self) -> &mut <D::Transaction as Transaction>::Connection {
        self.0.connection()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync, D: Database> axum::extract::FromRequestParts<S> for Tx<D> {
    type Rejection = axum::response::Response;

    async fn from_request_parts(request: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        use axum::response::IntoResponse;
        Self::from_extensions(&request.extensions).await.map_err(|problem| {
            match request.extensions.get::<TxSlot<D>>() {
                Some(slot) => slot.mode.flow.endpoint(request).render(problem),
                // With no layer there is no route to give the problem a dialect.
                None => (http::StatusCode::INTERNAL_SERVER_ERROR, problem.detail).into_response(),
            }
        })
    }
}

/// The flow, with the database whose transactions its handlers get.
#[derive(Clone)]
pub(crate) struct TxFlow<D> {
    pub(crate) flow: Arc<Flow>,
    pub(crate) database: D,
}

/// The request extension through which the layer lends its transaction to the handler.
pub(super) struct TxSlot<D: Database> {
    mode: TxFlow<D>,
    place: Arc<Mutex<Option<D::Transaction>>>,
}

impl<D: Database> Clone for TxSlot<D> {
    fn clone(&self) -> Self {
        Self { mode: self.mode.clone(), place: self.place.clone() }
    }
}

impl<D: Database> TxSlot<D> {
    pub(super) fn new(mode: &TxFlow<D>, transaction: Option<D::Transaction>) -> Self {
        Self { mode: mode.clone(), place: Arc::new(Mutex::new(transaction)) }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.place.try_lock().is_ok_and(|place| place.is_none())
    }

    /// A transaction that is still lent out is left to its borrower, and rolls back when that drops it.
    pub(super) fn take(&self) -> Result<Option<D::Transaction>, Problem> {
        let kept =
            "the handler kept its Tx past its response, so nothing is committed; drop it before returning";
        Ok(self.place.try_lock().map_err(|_| Problem::misconfigured(kept))?.take())
    }
}
