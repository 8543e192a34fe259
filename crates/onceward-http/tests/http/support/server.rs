//! The application behind the layer, in each framework.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use actix_web::dev::{ServerHandle, Service};
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use onceward::raw::Stored;
use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::{Attempt, IdempotencyLayer, LayerBuilder, RequestBody};
use onceward_testkit::{Faults, FaultyStore};
use tokio::sync::mpsc;
use tower::Layer;

use super::app::{App, Chunk, Content, fields};
use super::{Call, Reply, TIMEOUT, exchange, post, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Framework {
    Axum,
    Actix,
    Hyper,
}

/// What authentication, outside the layer, makes of the header `x-name`.
#[derive(Clone)]
pub(crate) struct User(pub String);

pub(crate) struct Server {
    pub address: SocketAddr,
    pub engine: Engine,
    pub faults: Faults,
    pub store: Arc<MemoryStore>,
    framework: Framework,
    pub app: Arc<App>,
    actix: Option<ServerHandle>,
}

impl Server {
    pub(crate) async fn plain(framework: Framework) -> Self {
        Self::with(framework, Policy::new()).await
    }

    pub(crate) async fn with(framework: Framework, policy: Policy) -> Self {
        Self::start(framework, |layer| layer.policy(policy)).await
    }

    /// Paths under `/twice` have a second layer. In axum, `/a` and `/b` are nested routers with a layer each.
    pub(crate) async fn start(
        framework: Framework,
        set_up: impl FnOnce(LayerBuilder) -> LayerBuilder,
    ) -> Self {
        Self::on(Arc::new(MemoryStore::new()), Arc::new(App::new()), framework, set_up)
    }

    /// Another instance of the application, on the same store.
    pub(crate) fn beside(&self, set_up: impl FnOnce(LayerBuilder) -> LayerBuilder) -> Self {
        Self::on(self.store.clone(), self.app.clone(), self.framework, set_up)
    }

    pub(crate) fn beside_with(&self, policy: Policy) -> Self {
        self.beside(|layer| layer.policy(policy))
    }

    fn on(
        store: Arc<MemoryStore>,
        app: Arc<App>,
        framework: Framework,
        set_up: impl FnOnce(LayerBuilder) -> LayerBuilder,
    ) -> Self {
        let faulty = FaultyStore::new(store.clone());
        let faults = faulty.faults();
        let engine =
            Engine::builder(faulty).defaults(Policy::new().ignore_headers(["do-*"])).build().unwrap();
        let layer = set_up(IdempotencyLayer::builder(&engine)).build().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut server = Self {
            address: listener.local_addr().unwrap(),
            engine,
            faults,
            store,
            framework,
            app: app.clone(),
            actix: None,
        };
        match framework {
            Framework::Axum => drop(tokio::spawn(serve_axum(listener, app, layer))),
            Framework::Hyper => drop(tokio::spawn(serve_hyper(listener, app, layer))),
            Framework::Actix => server.actix = Some(serve_actix(listener, app, layer)),
        }
        server
    }

    pub(crate) async fn send(&self, call: Call) -> Reply {
        exchange(self.address, call).await
    }

    /// Sends each in turn.
    pub(crate) async fn fates(&self, calls: impl IntoIterator<Item = Call>) -> Vec<String> {
        let mut fates = Vec::new();
        for call in calls {
            fates.push(self.send(call).await.fate());
        }
        fates
    }

    pub(crate) fn runs(&self) -> usize {
        self.app.runs.load(SeqCst)
    }

    /// Sends a request, and returns once its handler is waiting at the gate.
    pub(crate) async fn hold(&self, call: Call) -> tokio::task::JoinHandle<Reply> {
        let before = self.runs();
        let reply = tokio::spawn(exchange(self.address, call.with("do-hold", "")));
        until(|| self.runs() > before).await;
        reply
    }

    /// Sends a request, and hangs up once its handler is waiting at the gate.
    pub(crate) async fn abandon(&self, call: Call) {
        let client = self.hold(call).await;
        client.abort();
        client.await.unwrap_err();
    }

    /// Makes the key unknown, and settles it with this result.
    pub(crate) async fn plant(&self, key: &str, result: Stored) {
        self.send(post(key).with("do-status", "504")).await;
        let info = self.engine.admin().find(key).await.unwrap().remove(0);
        self.engine.admin().resolve(&info, &result, TIMEOUT * 10).await.unwrap();
    }

    pub(crate) fn let_go(&self) {
        self.app.gate.add_permits(1);
    }

    /// The source of the next streamed body.
    pub(crate) fn feed(&self) -> mpsc::UnboundedSender<Chunk> {
        let (feed, chunks) = mpsc::unbounded_channel();
        *self.app.feed.lock().unwrap() = Some(chunks);
        feed
    }

    pub(crate) async fn idle(&self) {
        until(|| self.engine.is_idle()).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.actix.as_ref().map(|server| server.stop(false)));
    }
}

async fn handle_tower(app: &App, attempt: Option<Attempt>, request: Request) -> http::Response<Body> {
    let (head, body) = request.into_parts();
    let response = app.handle(&head.headers, body.collect().await.unwrap().to_bytes(), attempt).await;
    let trailers = HeaderMap::from_iter(fields(&head.headers, "do-trailer"));
    response.map(|content| match content {
        Content::Whole(bytes) if trailers.is_empty() => Body::from(bytes),
        Content::Whole(bytes) => {
            let data = Body::from_stream(futures_util::stream::iter([Chunk::Ok(bytes)]));
            Body::new(data.with_trailers(std::future::ready(Some(Ok(trailers)))))
        }
        Content::Stream(chunks) => Body::from_stream(chunks),
    })
}

async fn serve_axum(listener: TcpListener, app: Arc<App>, layer: IdempotencyLayer) {
    let handler = move |attempt, request| async move { handle_tower(&app, attempt, request).await };
    let guarded = axum::Router::new()
        .route("/needs-attempt", axum::routing::any(async |_: Attempt| ""))
        .fallback(handler)
        .layer(layer.clone());
    let authenticate = async |mut request: Request| {
        let user = request.headers().get("x-name").map(|name| User(name.to_str().unwrap().into()));
        user.map(|user| request.extensions_mut().insert(user));
        request
    };
    let router = (guarded.clone().nest("/a", guarded.clone()).nest("/b", guarded.clone()))
        .nest("/twice", guarded.layer(layer))
        .layer(axum::middleware::map_request(authenticate));
    accept(listener, router).await;
}

async fn serve_hyper(listener: TcpListener, app: Arc<App>, layer: IdempotencyLayer) {
    let service = tower::service_fn(move |request: http::Request<RequestBody<hyper::body::Incoming>>| {
        let app = app.clone();
        async move {
            if request.headers().contains_key("do-error") {
                return Err("the service failed");
            }
            Ok(handle_tower(&app, request.extensions().get().cloned(), request.map(Body::new)).await)
        }
    });
    accept(listener, layer.layer(service)).await;
}

async fn accept<S, B>(listener: TcpListener, service: S) -> Infallible
where
    S: tower::Service<http::Request<hyper::body::Incoming>, Response = http::Response<B>>
        + Clone
        + Send
        + 'static,
    S: tower::Service<http::Request<hyper::body::Incoming>, Future: Send, Error: Into<onceward::BoxError>>,
    B: http_body::Body<Data = Bytes, Error: Into<onceward::BoxError>> + Send + 'static,
{
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    loop {
        let (socket, service) =
            (listener.accept().await.unwrap().0, TowerToHyperService::new(service.clone()));
        socket.set_nodelay(true).unwrap();
        let connection = auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(socket), service)
            .into_owned();
        tokio::spawn(connection);
    }
}

async fn handle_actix(
    app: web::Data<App>,
    attempt: Option<Attempt>,
    request: HttpRequest,
    body: web::Payload,
) -> actix_web::Result<HttpResponse> {
    let asked = request.headers().iter().map(|(name, value)| {
        (name.as_str().parse().unwrap(), http::HeaderValue::from_bytes(value.as_bytes()).unwrap())
    });
    let (head, content) = app.handle(&asked.collect(), body.to_bytes().await?, attempt).await.into_parts();
    let status = head.status.as_u16().try_into().unwrap();
    if request.headers().contains_key("do-error") {
        return Err(actix_web::error::InternalError::new("the handler failed", status).into());
    }
    let mut response = HttpResponse::build(status);
    for (name, value) in &head.headers {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    head.extensions.get::<onceward::Verdict>().map(|verdict| response.extensions_mut().insert(*verdict));
    Ok(match (content, head.headers.get("content-length")) {
        (Content::Whole(bytes), _) => response.body(bytes),
        (Content::Stream(chunks), Some(length)) => response
            .body(actix_web::body::SizedStream::new(length.to_str().unwrap().parse().unwrap(), chunks)),
        (Content::Stream(chunks), None) => response.streaming(chunks),
    })
}

fn serve_actix(listener: TcpListener, app: Arc<App>, layer: IdempotencyLayer) -> ServerHandle {
    let make_app = move || {
        actix_web::App::new()
            .app_data(web::Data::from(app.clone()))
            .route("/needs-attempt", web::to(async |_: Attempt| ""))
            .service(web::scope("/twice").wrap(layer.clone()).default_service(web::to(handle_actix)))
            .default_service(web::to(handle_actix))
            .wrap_fn(|request, inner| {
                let failure = request
                    .headers()
                    .get("do-middleware-error")
                    .map(|status| status.as_bytes().try_into().unwrap());
                let response = inner.call(request);
                async move {
                    let response = response.await;
                    failure.map_or(response, |status| {
                        Err(actix_web::error::InternalError::new("no", status).into())
                    })
                }
            })
            .wrap(layer.clone().expose::<User>())
            .wrap_fn(|request, inner| {
                let user = request.headers().get("x-name").map(|name| User(name.to_str().unwrap().into()));
                user.map(|user| request.extensions_mut().insert(user));
                inner.call(request)
            })
    };
    // Without half-closed connections, actix-web drops a request's future when its client hangs up.
    let server =
        actix_web::HttpServer::new(make_app).workers(1).disable_signals().h1_allow_half_closed(false);
    let server = server.listen(listener).unwrap().run();
    let handle = server.handle();
    std::thread::spawn(|| actix_web::rt::System::new().block_on(server));
    handle
}
