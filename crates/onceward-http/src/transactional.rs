//! The transactional mode: a request's record commits with its handler's writes.

mod tx;

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::raw::{self, Detached, Ending, OnDatabase, Performed, Run};
use onceward::store::Database;
use onceward::{BoxError, Doubt, Error};
use tokio::time::timeout;
use tower::{Layer, Service};

use self::tx::Slot;
pub use self::tx::Tx;
use crate::budget::Charge;
use crate::guard::{Guard, Route};
use crate::layer::take_ready;
use crate::leased::Answer;
use crate::request::{Intake, take_in};
use crate::response::{Piece, Recording, passed_on};
use crate::{Code, Problem, RequestBody, ResponseBody};

/// Runs each request in a transaction that also holds its record, from
/// [`IdempotencyLayer::transactional`](crate::IdempotencyLayer::transactional).
///
/// The handler takes a [`Tx`]. A response that would be kept is buffered, committed, and only then sent. The
/// handler's writes commit with a success, and roll back with a failure unless its verdict is
/// [`Commit`](crate::Verdict::Commit). A rollback does not undo a call to an outside service: guard those with the
/// leased layer.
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
        let (answer, ended) = match intake {
            Intake::Refused(response) => return Ok(response.map(ResponseBody::whole)),
            Intake::Keyless(request) => {
                let Performed { ending, unit, answer } = self.perform(route, request, None, handler).await;
                (answer, end_keyless::<D>(unit, ending).await)
            }
            Intake::Keyed(keyed) => {
                let running = route.operation.run(
                    OnDatabase(&self.database),
                    keyed,
                    |keyed, transaction, attempt| async move {
                        let (request, _charge) = keyed.into_request(&attempt);
                        self.perform(route, request, Some(transaction), handler).await
                    },
                );
                match running.await {
                    Run::Replayed(keyed, stored) => return Ok(keyed.replay(&stored)),
                    Run::Refused(keyed, error) => return Ok(keyed.refusal(error).map(ResponseBody::whole)),
                    Run::Ran(answer, ended) => (answer, ended.map(drop).map_err(Problem::from)),
                }
            }
        };
        ended.map_or_else(|problem| Ok(problem.render(route).map(ResponseBody::whole)), |()| answer)
    }

    /// Lends the transaction to the handler, and buffers a response that will be kept.
    async fn perform<In, Out, E, Fut>(
        &self,
        route: &Route,
        mut request: Request<RequestBody<In>>,
        transaction: Option<D::Transaction>,
        handler: impl FnOnce(Request<RequestBody<In>>) -> Fut,
    ) -> Performed<D::Transaction, Answer<Out, E>>
    where
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
        Fut: Future<Output = Result<Response<Out>, E>>,
    {
        let slot = Slot::new(self, transaction);
        request.extensions_mut().insert(slot.clone());
        let handled = {
            let mut handling = pin!(AssertUnwindSafe(async { handler(request).await }).catch_unwind());
            loop {
                match timeout(route.settings().timeout, &mut handling).await {
                    Ok(handled) => break handled.map_err(|_panic| rolled_back("the handler panicked")),
                    // A request with no transaction holds nothing up.
                    Err(_) if slot.is_unused() => {}
                    Err(_) => break Err(rolled_back("the handler gave no answer in time")),
                }
            }
        };
        let concluded = match handled {
            Ok(Ok(response)) if slot.is_unused() => Ok((Ending::Release, Ok(passed_on(response)))),
            Ok(Ok(response)) => {
                self.buffer(route, response).await.map(|(ending, response)| (ending, Ok(response)))
            }
            Ok(Err(error)) => Ok((Ending::Release, Err(error))),
            Err(problem) => Err(problem),
        };
        let (unit, concluded) = match (slot.take(), concluded) {
            (Err(problem), Ok((Ending::Keep(_) | Ending::KeepFailure(_), _))) => (None, Err(problem)),
            (unit, concluded) => (unit.ok().flatten(), concluded),
        };
        let (ending, answer) = concluded
            .unwrap_or_else(|problem| (Ending::Release, Ok(problem.render(route).map(ResponseBody::whole))));
        Performed { ending, unit, answer }
    }

    async fn buffer<Out>(
        &self,
        route: &Route,
        response: Response<Out>,
    ) -> Result<(Ending, Response<ResponseBody<Out>>), Problem>
    where
        Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        let (mut head, mut body) = response.into_parts();
        let mut recording = Recording::start(Charge::new(&self.guard.budget), route, &mut head, &body);
        if !recording.may_be_kept() {
            return Ok((Ending::Release, passed_on(Response::from_parts(head, body))));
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
        let buffered = timeout(route.settings().timeout, buffering).await;
        buffered.unwrap_or_else(|_| Err(rolled_back("the response's body did not end")))?;
        let (ending, whole, charge) = recording.finish(&route.operation);
        Ok((ending, Response::from_parts(head, whole.charged(charge).into())))
    }
}

/// Ends the transaction of a request that has no key, if its handler took one.
async fn end_keyless<D: Database>(
    transaction: Option<D::Transaction>,
    ending: Ending,
) -> Result<(), Problem> {
    let Some(transaction) = transaction else { return Ok(()) };
    if !matches!(ending, Ending::Keep(_)) {
        raw::rollback(transaction).await;
        return Ok(());
    }
    raw::commit(transaction, None).await.map_err(|error| match error {
        Error::MayHaveRun(Doubt::CommitUnconfirmed(_)) => {
            let detail = "the commit was not confirmed, so the request may have had its effect";
            Problem::new(Code::OutcomeUnknown, detail).with_retryable(false)
        }
        other => other.into(),
    })
}

fn rolled_back(cause: &str) -> Problem {
    tracing::error!("{cause}, so its transaction was rolled back");
    Problem::new(
        Code::RolledBack,
        format!("{cause}, so its transaction was rolled back; a retry runs it again"),
    )
    .with_retryable(true)
}
