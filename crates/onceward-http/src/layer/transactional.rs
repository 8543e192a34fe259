//! The tower layer and service of the transactional mode.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::{Request, Response};
use http_body::Body;
use onceward::BoxError;
use onceward::raw::Detached;
use onceward::store::Database;
use tower::{Layer, Service};

use super::service::{IdempotencyLayer, take_ready};
use crate::flow::{Answer, TxFlow};
use crate::response::ResponseBody;
use crate::wire::RequestBody;

impl IdempotencyLayer {
    /// The same layer in the transactional mode: each request's record commits with its handler's writes to
    /// `database`, which comes from the engine's own SQL store.
    pub fn transactional<D: Database>(self, database: D) -> TransactionalLayer<D> {
        TransactionalLayer(TxFlow { flow: self.0, database })
    }
}

/// Runs each request in a transaction that also contains its record, from
/// [`IdempotencyLayer::transactional`].
///
/// The handler takes a [`Tx`](crate::Tx). A response that would be kept is buffered, committed, and only then sent. The
/// handler's writes commit with a success, and roll back with a failure unless its verdict is
/// [`Commit`](crate::Verdict::Commit). A rollback does not undo a call to an outside service: guard those with the
/// leased layer.
#[derive(Clone)]
pub struct TransactionalLayer<D>(TxFlow<D>);

impl<S, D: Clone> Layer<S> for TransactionalLayer<D> {
    type Service = Transactional<S, D>;

    fn layer(&self, inner: S) -> Self::Service {
        Transactional { mode: self.0.clone(), inner }
    }
}

/// The service that [`TransactionalLayer`] makes.
#[derive(Clone)]
pub struct Transactional<S, D> {
    mode: TxFlow<D>,
    inner: S,
}

impl<S, D, In, Out> Service<Request<In>> for Transactional<S, D>
where
    S: Service<Request<RequestBody<In>>, Response = Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    D: Database,
    In: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = Either<BoxFuture<'static, Answer<Out, S::Error>>, Detached<Answer<Out, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mode, mut inner, (head, body)) =
            (self.mode.clone(), take_ready(&mut self.inner), request.into_parts());
        let may_guard = mode.flow.may_guard(&head);
        let answer =
            async move { mode.serve(head, body, may_guard, move |request| inner.call(request)).await };
        if may_guard { Either::Right(Detached::new(answer)) } else { Either::Left(answer.boxed()) }
    }
}
