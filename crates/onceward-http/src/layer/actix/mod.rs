//! The layer as actix-web middleware.

mod convert;

use std::cell::Cell;
use std::future::{Ready, ready};
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::body::{BodySize, EitherBody, MessageBody};
use actix_web::dev::{Extensions, Payload, Service, ServiceRequest, ServiceResponse, Transform};
use actix_web::error::{ErrorBadRequest, ErrorInternalServerError, InternalError};
use actix_web::{Error, FromRequest, HttpMessage, HttpRequest, HttpResponse};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt};
use http::request::Parts;
use http_body::Body;
use http_body_util::BodyExt;
use tokio::sync::oneshot;

use self::convert::{FromActix, Incoming, ToActix};
use crate::flow::{Attempt, Flow, serve_leased};
use crate::layer::service::IdempotencyLayer;
use crate::response::ResponseBody;
use crate::wire::{IDEMPOTENCY_OUTCOME, RequestBody};

/// Copies one of an actix-web request's extensions to where the layer's closures see it.
type Expose = fn(&Extensions, &mut http::Extensions);

fn expose<T: Clone + Send + Sync + 'static>(from: &Extensions, to: &mut http::Extensions) {
    if let Some(value) = from.get::<T>() {
        to.insert(value.clone());
    }
}

/// Middleware for `wrap`, from [`IdempotencyLayer::expose`]. The layer itself can be given to `wrap` too.
#[derive(Clone, Debug)]
pub struct ActixLayer {
    layer: IdempotencyLayer,
    exposed: Vec<Expose>,
}

impl IdempotencyLayer {
    /// Lets the layer's closures find the actix-web request's extension of type `T` among their `Parts::extensions`,
    /// such as the user that authentication stored.
    pub fn expose<T: Clone + Send + Sync + 'static>(self) -> ActixLayer {
        ActixLayer { layer: self, exposed: vec![expose::<T>] }
    }
}

impl ActixLayer {
    /// Exposes one more type.
    #[must_use]
    pub fn expose<T: Clone + Send + Sync + 'static>(mut self) -> Self {
        self.exposed.push(expose::<T>);
        self
    }
}

macro_rules! transform {
    ($name:ident, |$this:ident| $layer:expr) => {
        impl<S, B> Transform<S, ServiceRequest> for $name
        where
            S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
            B: MessageBody + 'static,
        {
            type Response = ServiceResponse<EitherBody<B>>;
            type Error = Error;
            type Transform = ActixIdempotency<S>;
            type InitError = ();
            type Future = Ready<Result<Self::Transform, ()>>;

            fn new_transform(&$this, inner: S) -> Self::Future {
                // The flow detects a second layer by the attempt that the first has left.
                ready(Ok(ActixIdempotency { layer: $layer.expose::<Attempt>(), inner: Rc::new(inner) }))
            }
        }
    };
}

transform!(IdempotencyLayer, |self| self.clone());
transform!(ActixLayer, |self| self.clone());

/// The service that the middleware makes.
pub struct ActixIdempotency<S> {
    layer: ActixLayer,
    inner: Rc<S>,
}

impl<S, B> Service<ServiceRequest> for ActixIdempotency<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let flow = &self.layer.layer.0;
        let head = Flow::guards_method(request.method().as_str()).then(|| convert::request_head(&request));
        let mut head = match head {
            Some(Ok(head)) if flow.may_guard(&head) => head,
            Some(Err(error)) => return ready(Err(ErrorBadRequest(error))).boxed_local(),
            _ => return self.inner.call(request).map(|result| result.map(passed_on)).boxed_local(),
        };
        self.layer.exposed.iter().for_each(|expose| expose(&request.extensions(), &mut head.extensions));
        let (flow, inner) = (flow.clone(), self.inner.clone());
        // On a task of its own, the work goes on when the client hangs up.
        let (reply, answer) = oneshot::channel();
        actix_web::rt::spawn(async move { serve(&flow, head, request, &*inner, reply).await });
        async { Ok(answer.await.map_err(ErrorInternalServerError)??.map_into_right_body()) }.boxed_local()
    }
}

fn passed_on<B>(mut response: ServiceResponse<B>) -> ServiceResponse<EitherBody<B>> {
    response.headers_mut().remove(IDEMPOTENCY_OUTCOME.as_str());
    response.map_into_left_body()
}

/// The inner response without its body. It is passed on as it is, so that it keeps its extensions and its error.
struct Handled {
    origin: Result<HttpRequest, Error>,
    head: HttpResponse<()>,
    size: BodySize,
}

async fn serve<S, B>(
    flow: &Flow,
    head: Parts,
    mut request: ServiceRequest,
    inner: &S,
    reply: oneshot::Sender<Result<ServiceResponse, Error>>,
) where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    let body = Incoming(request.take_payload());
    // actix-web's router panics if the request has a clone, so the one request goes in and comes back out.
    let (unhandled, handled) = (Cell::new(Some(request)), Cell::new(None));
    let handler = async |checked: http::Request<RequestBody<Incoming>>| {
        let mut request = unhandled.take().expect("the handler is called once");
        let (mut head, body) = checked.into_parts();
        request.set_payload(Payload::Stream { payload: body.into_data_stream().boxed_local() });
        if let Some(attempt) = head.extensions.remove::<Attempt>() {
            request.headers_mut().remove(http::header::UPGRADE.as_str());
            request.extensions_mut().insert(attempt);
        }
        let (origin, response) = match inner.call(request).await {
            Ok(response) => {
                let (request, response) = response.map_into_boxed_body().into_parts();
                (Ok(request), response)
            }
            // A handler's errors are responses by now. This one is a middleware's, which may have cut it short.
            Err(error) if error.as_response_error().status_code().is_server_error() => return Err(error),
            Err(error) => {
                let response = error.error_response();
                (Err(error), response)
            }
        };
        let (head, body) = response.into_parts();
        let size = body.size();
        let response = convert::response(&head, FromActix(body)).map_err(ErrorInternalServerError)?;
        handled.set(Some(Handled { origin, head, size }));
        Ok(response)
    };
    let reply = |answer: Result<_, Error>| {
        let _ = reply.send(answer.and_then(|response| respond(response, handled.take(), unhandled.take())));
    };
    serve_leased(flow, head, body, handler, reply).await;
}

/// With neither `handled` nor `unhandled`, the handler has panicked or still has the request.
fn respond(
    response: http::Response<ResponseBody<FromActix>>,
    handled: Option<Handled>,
    unhandled: Option<ServiceRequest>,
) -> Result<ServiceResponse, Error> {
    let Handled { origin, mut head, size } = match handled {
        Some(handled) => handled,
        None => {
            let unanswered = || ErrorInternalServerError("the handler panicked or timed out");
            let origin = unhandled.map(|request| request.into_parts().0).ok_or_else(unanswered);
            let head = convert::response_head(&response).map_err(ErrorInternalServerError)?;
            let size = response.body().size_hint().exact().map_or(BodySize::Stream, BodySize::Sized);
            Handled { origin, head, size }
        }
    };
    head.headers_mut().remove(IDEMPOTENCY_OUTCOME.as_str());
    let response = head.set_body(ToActix { body: response.into_body(), size }).map_into_boxed_body();
    match origin {
        Ok(request) => Ok(ServiceResponse::new(request, response)),
        Err(cause) => Err(InternalError::from_response(cause, response).into()),
    }
}

impl FromRequest for Attempt {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(request.extensions().get().cloned().ok_or_else(|| ErrorInternalServerError(Self::MISSING)))
    }
}
