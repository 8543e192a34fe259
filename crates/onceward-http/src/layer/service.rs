//! The tower layer and service of the leased mode.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{Either, MapOk};
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::BoxError;
use onceward::policy::Settings;
use onceward::raw::Detached;
use parking_lot::Mutex;
use tower::{Layer, Service};

use crate::flow::{Flow, serve_leased};
use crate::response::{ResponseBody, passed_on};
use crate::wire::{Problem, RequestBody};

/// Runs each keyed request once, under a lease, and replays its response to retries.
///
/// Guarded work goes on when the client hangs up, so call [`Engine::drain`](onceward::Engine::drain)
/// before the process exits. An error from
/// the service inside, a panic, or a handler that outlasts `timeout` makes the key unknown.
#[derive(Clone, derive_more::Debug)]
#[debug("IdempotencyLayer")]
pub struct IdempotencyLayer(pub(crate) Arc<Flow>);

impl IdempotencyLayer {
    /// The settings of this request's route.
    pub fn settings(&self, request: &Parts) -> &Settings {
        self.0.endpoint(request).route.settings()
    }

    /// The answer to this request for a problem of your own, in its protocol and its route's
    /// dialect. If the service inside the layer gives it, a code that says the request may have run makes the key
    /// unknown, and any other releases it.
    pub fn answer(&self, request: &Parts, problem: Problem) -> Response<Bytes> {
        self.0.endpoint(request).render(problem)
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency { flow: self.0.clone(), inner }
    }
}

/// The service that [`IdempotencyLayer`] makes.
#[derive(Clone)]
pub struct Idempotency<S> {
    flow: Arc<Flow>,
    inner: S,
}

type PassOn<B> = fn(Response<B>) -> Response<ResponseBody<B>>;

impl<S, In, Out> Service<Request<In>> for Idempotency<S>
where
    S: Service<Request<RequestBody<In>>, Response = Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    In: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = Either<MapOk<S::Future, PassOn<Out>>, ResponseFuture<Result<Self::Response, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        if !self.flow.may_guard(&head) {
            let response = self.inner.call(Request::from_parts(head, RequestBody::streamed(body)));
            return Either::Left(response.map_ok(passed_on as PassOn<Out>));
        }
        let (flow, mut inner) = (self.flow.clone(), take_ready(&mut self.inner));
        let answer = Arc::new(Mutex::new(None));
        let slot = answer.clone();
        let work = Detached::new(async move {
            let reply = move |answer| *slot.lock() = Some(answer);
            serve_leased(&flow, head, body, move |request| inner.call(request), reply).await;
        });
        Either::Right(ResponseFuture { work: Some(work), answer })
    }
}

/// The future of a guarded request. Work that is left when it is ready or dropped goes on in a task of its own.
pub struct ResponseFuture<T> {
    work: Option<Detached<()>>,
    /// Only the work fills it, so it needs no waker.
    answer: Arc<Mutex<Option<T>>>,
}

impl<T> Future for ResponseFuture<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        if let Some(work) = &mut self.work {
            let _ = Pin::new(work).poll(context);
        }
        let Some(answer) = self.answer.lock().take() else { return Poll::Pending };
        self.work = None;
        Poll::Ready(answer)
    }
}

/// Takes the service that was polled ready, and leaves a clone.
pub(crate) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}
