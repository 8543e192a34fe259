//! The transactional mode: a request's record commits with its handler's writes.

mod tx;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::raw::{self, Detached, Ending, Start, TransactionClaim};
use onceward::store::Database;
use onceward::{BoxError, Doubt, Error};
use tower::{Layer, Service};

use self::tx::Slot;
pub use self::tx::Tx;
use crate::guard::{Guard, Route};
use crate::layer::take_ready;
use crate::request::{Intake, take_in};
use crate::response::{Piece, Recording, passed_on};
use crate::{Code, Problem, RequestBody, ResponseBody};

/// Runs each request in a transaction that also holds its record, from
/// [`IdempotencyLayer::transactional`](crate::IdempotencyLayer::transactional).
///
/// The handler takes a [`Tx`]. A response that would be kept is buffered, committed with the handler's writes, and
/// only then sent. Anything else rolls back. A rollback does not undo a call to an outside service: guard those with
/// the leased layer.
#[derive(Clone)]
pub struct TransactionalLayer<D> {
    pub(crate) guard: Arc<Guard>,
    pub(crate) database: D,
}

impl<S, D: Clone> Layer<S> for TransactionalLayer<D> {
    type Service = Transactional<S, D>;

    fn layer(&self, inner: S) -> Self::Service {
        Transactional { layer: self.clone(), inner }
    }
}

/// The service that [`TransactionalLayer`] makes.
#[derive(Clone)]
pub struct Transactional<S, D> {
    layer: TransactionalLayer<D>,
    inner: S,
}

type Answer<Out, E> = Result<Response<ResponseBody<Out>>, E>;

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
        let (layer, mut inner, (head, body)) =
            (self.layer.clone(), take_ready(&mut self.inner), request.into_parts());
        let may_guard = layer.guard.may_guard(&head);
        let answer =
            async move { layer.serve(head, body, may_guard, move |request| inner.call(request)).await };
        if may_guard { Either::Right(Detached::new(answer)) } else { Either::Left(answer.boxed()) }
    }
}

impl<D: Database> TransactionalLayer<D> {
    async fn serve<In, Out, E, Fut>(
        &self,
        head: Parts,
        body: In,
        may_guard: bool,
        handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    ) -> Answer<Out, E>
    where
        In: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
        Fut: Future<Output = Result<Response<Out>, E>>,
    {
        let route = self.guard.route_of(&head);
        let intake = if may_guard {
            take_in(&self.guard, route, head, body).await
        } else {
            Intake::Keyless(Request::from_parts(head, RequestBody::streamed(body)))
        };
        let (mut request, _charge, claim, transaction) = match intake {
            Intake::Refused(response) => return Ok(response.map(ResponseBody::whole)),
            Intake::Keyless(request) => (request, None, None, None),
            Intake::Keyed(keyed) => {
                let start =
                    route.operation.begin_on(&self.database, &keyed.request(&keyed.comparison())).await;
                match start {
                    Ok(Start::Run((claim, transaction))) => {
                        let (request, charge) = keyed.into_request(claim.attempt());
                        (request, Some(charge), Some(claim), Some(transaction))
                    }
                    Ok(Start::Replay(stored)) => return Ok(keyed.replay(&stored)),
                    Err(error) => return Ok(keyed.refusal(error).map(ResponseBody::whole)),
                }
            }
        };
        let slot = Slot::new(self, transaction);
        request.extensions_mut().insert(slot.clone());
        let work = AssertUnwindSafe(async { handler(request).await }).catch_unwind();
        let work = match &claim {
            Some(claim) => Either::Left(claim.attempt().perform(work)),
            None => Either::Right(work),
        };
        let unit = Unit { slot, claim };
        let problem = match work.await {
            Ok(Ok(response)) if unit.slot.is_unused() => return Ok(passed_on(response)),
            Ok(Ok(response)) => match self.conclude(route, unit, response).await {
                Ok(response) => return Ok(response),
                Err(problem) => problem,
            },
            Ok(Err(error)) => {
                unit.roll_back().await;
                return Err(error);
            }
            Err(_panic) => {
                unit.roll_back().await;
                rolled_back("the handler panicked")
            }
        };
        Ok(problem.render(route).map(ResponseBody::whole))
    }

    async fn conclude<Out>(
        &self,
        route: &Route,
        unit: Unit<D>,
        response: Response<Out>,
    ) -> Answer<Out, Problem>
    where
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        let (mut head, mut body) = response.into_parts();
        let mut recording = Recording::start(&self.guard, route, &mut head, &body);
        if !recording.may_be_kept() {
            unit.roll_back().await;
            return Ok(passed_on(Response::from_parts(head, body)));
        }
        let buffering = async {
            loop {
                match recording.next(&mut body).await {
                    Piece::Data(data) => {
                        recording.push(data).then_some(()).ok_or_else(Problem::over_budget)?
                    }
                    Piece::End => return Ok(()),
                    Piece::Broken(_) => return Err(rolled_back("the response's body broke")),
                }
                tokio::task::coop::consume_budget().await;
            }
        };
        let buffered = tokio::time::timeout(route.settings().timeout, buffering).await;
        drop(body);
        if let Err(problem) = buffered.unwrap_or_else(|_| Err(rolled_back("the response's body did not end")))
        {
            unit.roll_back().await;
            return Err(problem);
        }
        let (ending, whole, charge) = recording.finish(&route.operation);
        unit.end(ending).await?;
        Ok(Response::from_parts(head, whole.charged(charge).into()))
    }
}

/// A request's transaction, and its claim if it has a key.
struct Unit<D: Database> {
    slot: Slot<D>,
    claim: Option<TransactionClaim>,
}

impl<D: Database> Unit<D> {
    async fn roll_back(self) {
        let _ = self.end(Ending::Release).await;
    }

    async fn end(self, ending: Ending) -> Result<(), Problem> {
        let Some(transaction) = self.slot.take()? else { return Ok(()) };
        match (self.claim, ending) {
            (Some(claim), ending) => Ok(claim.end(transaction, ending).await?),
            (None, Ending::Keep(_)) => raw::commit(transaction, None).await.map_err(|error| match error {
                Error::MayHaveRun(Doubt::CommitUnconfirmed(_)) => {
                    let detail = "the commit was not confirmed, so the request may have had its effect";
                    Problem::new(Code::OutcomeUnknown, detail).with_retryable(false)
                }
                other => other.into(),
            }),
            (None, _) => {
                raw::rollback(transaction).await;
                Ok(())
            }
        }
    }
}

fn rolled_back(cause: &str) -> Problem {
    tracing::error!("{cause}, so its transaction was rolled back");
    Problem::new(
        Code::RolledBack,
        format!("{cause}, so its transaction was rolled back; a retry runs it again"),
    )
    .with_retryable(true)
}
