//! The tower layer and its service.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{Either, MapOk};
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use onceward::policy::{PolicyError, Settings};
use onceward::raw::Detached;
use onceward::store::{Database, StoreError};
use onceward::{BoxError, Engine};
use parking_lot::Mutex;
use tower::{Layer, Service};

use crate::guard::Guard;
use crate::request::check_routes;
use crate::response::passed_on;
use crate::{LayerBuilder, Problem, RequestBody, ResponseBody, TransactionalLayer, leased};

/// Runs each keyed request once, under a lease, and replays its response to retries.
///
/// Guarded work goes on when the client hangs up, so call [`Engine::drain`] before the process exits. An error from
/// the service inside, a panic, or a handler that outlasts `timeout` makes the key unknown.
#[derive(Clone)]
pub struct IdempotencyLayer(pub(crate) Arc<Guard>);

impl IdempotencyLayer {
    /// A layer with the engine's defaults. It requires a key unless they say otherwise.
    pub fn new(engine: &Engine) -> Result<Self, PolicyError> {
        Self::builder(engine).build()
    }

    /// Starts setting up a layer.
    pub fn builder(engine: &Engine) -> LayerBuilder {
        LayerBuilder::new(engine)
    }

    /// The same layer in the transactional mode: each request's record commits with its handler's writes to
    /// `database`, which comes from the engine's own SQL store.
    pub fn transactional<D: Database>(self, database: D) -> TransactionalLayer<D> {
        TransactionalLayer { guard: self.0, database }
    }

    /// Compares the key spaces of a namespace's [only layer](LayerBuilder::only_layer) with those that the store knows
    /// of. With `dry_run` it writes nothing.
    ///
    /// It says how many other sets of routes may still have keys. The inner error refuses a change of scope that would
    /// lose some of them.
    pub async fn start(&self, dry_run: bool) -> Result<Result<usize, PolicyError>, StoreError> {
        let others = self.0.key_spaces.start(dry_run).await?;
        Ok(check_routes(&self.0, &others).map(|()| others.len()))
    }

    /// The settings of this request's route.
    pub fn settings(&self, request: &Parts) -> &Settings {
        self.0.route_of(request).settings()
    }

    /// The answer to this request for a problem of your own, in its route's dialect and statuses, or as a gRPC
    /// status. If the service inside the layer gives it, a code that says the request may have run makes the key
    /// unknown, and any other releases it.
    pub fn answer(&self, request: &Parts, problem: Problem) -> Response<Bytes> {
        problem.render(self.0.route_of(request))
    }
}

impl std::fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("IdempotencyLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency { guard: self.0.clone(), inner }
    }
}

/// The service that [`IdempotencyLayer`] makes.
#[derive(Clone)]
pub struct Idempotency<S> {
    guard: Arc<Guard>,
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
    type Future = Either<MapOk<S::Future, PassOn<Out>>, Guarded<Result<Self::Response, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        if !self.guard.may_guard(&head) {
            let response = self.inner.call(Request::from_parts(head, RequestBody::streamed(body)));
            return Either::Left(response.map_ok(passed_on as PassOn<Out>));
        }
        let (guard, mut inner) = (self.guard.clone(), take_ready(&mut self.inner));
        let answer = Arc::new(Mutex::new(None));
        let slot = answer.clone();
        let work = Detached::new(async move {
            let reply = move |answer| *slot.lock() = Some(answer);
            leased::serve(&guard, head, body, move |request| inner.call(request), reply).await;
        });
        Either::Right(Guarded { work: Some(work), answer })
    }
}

/// The future of a guarded request. Work that is left when it is ready or dropped goes on in a task of its own.
pub struct Guarded<T> {
    work: Option<Detached<()>>,
    /// Only the work fills it, so it needs no waker.
    answer: Arc<Mutex<Option<T>>>,
}

impl<T> Future for Guarded<T> {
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
