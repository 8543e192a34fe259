//! A real tonic server and client. A call's metadata tells the handler what to do.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use axum::routing::post;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::{Attempt, IdempotencyLayer, LayerBuilder, Verdict};
use prost::Message;
use tokio::sync::Semaphore;
use tonic::codec::CompressionEncoding::{Deflate, Gzip};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

pub(crate) static DESCRIPTORS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/http/grpc");
    protox::compile(["shop.proto"], [folder]).unwrap().encode_to_vec()
});

/// The map is a list and the inner message is bytes here, so that a test chooses their encoding.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Order {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(int64, tag = "2")]
    pub cents: i64,
    #[prost(message, repeated, tag = "3")]
    pub labels: Vec<Pair>,
    #[prost(bytes, optional, tag = "4")]
    pub inner: Option<Vec<u8>>,
    #[prost(string, tag = "5")]
    pub trace: String,
    #[prost(bytes, tag = "6")]
    pub token: Vec<u8>,
    #[prost(message, optional, tag = "7")]
    pub extra: Option<Pair>,
    #[prost(string, tag = "99")]
    pub undescribed: String,
}

/// A map's entry, or an `Any`.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Pair {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

pub(crate) fn order(cents: i64) -> Order {
    Order { cents, ..Order::default() }
}

pub(crate) fn labelled(names: &[&str]) -> Order {
    let labels = names.iter().map(|name| Pair { name: name.to_string(), value: b"x".into() });
    Order { labels: labels.collect(), ..order(1) }
}

pub(crate) struct State {
    runs: AtomicUsize,
    pub gate: Semaphore,
}

pub(crate) struct Shop {
    pub address: std::net::SocketAddr,
    pub client: tonic::client::Grpc<Channel>,
    pub engine: Engine,
    pub state: Arc<State>,
}

type Metadata<'a> = &'a [(&'static str, &'a str)];
type Replies = Response<BoxStream<'static, Result<String, Status>>>;

impl Shop {
    pub(crate) async fn plain() -> Self {
        Self::start(|layer| layer).await
    }

    pub(crate) async fn described(policy: Policy) -> Self {
        Self::start(|layer| layer.descriptors(&*DESCRIPTORS).policy(policy)).await
    }

    pub(crate) async fn start(set_up: impl FnOnce(LayerBuilder) -> LayerBuilder) -> Self {
        let wishes =
            Policy::new().ignore_headers(["answer", "hold", "outcome", "fail", "replies", "end", "release"]);
        let engine = Engine::builder(MemoryStore::new()).defaults(wishes).build().unwrap();
        let layer = set_up(IdempotencyLayer::builder(&engine)).build().unwrap();
        let state = Arc::new(State { runs: AtomicUsize::new(0), gate: Semaphore::new(0) });
        let (shared, answering) = (state.clone(), layer.clone());
        let routes = axum::Router::new()
            .route("/{service}/{method}", post(move |call| handle(shared.clone(), answering.clone(), call)));
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
        let address = incoming.local_addr().unwrap();
        tokio::spawn(Server::builder().layer(layer).add_routes(routes.into()).serve_with_incoming(incoming));
        let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
        Self { address, client: tonic::client::Grpc::new(channel), engine, state }
    }

    pub(crate) fn runs(&self) -> usize {
        self.state.runs.load(SeqCst)
    }

    pub(crate) async fn buy(&self, metadata: Metadata<'_>, order: Order) -> Result<Response<String>, Status> {
        self.unary("/shop.Shop/Buy", metadata, order).await
    }

    pub(crate) async fn unary(
        &self,
        path: &str,
        metadata: Metadata<'_>,
        order: Order,
    ) -> Result<Response<String>, Status> {
        let mut client = self.client.clone();
        client.ready().await.unwrap();
        client.unary(request(metadata, order), path.parse().unwrap(), ProstCodec::default()).await
    }

    pub(crate) async fn stream(
        &self,
        path: &str,
        metadata: Metadata<'_>,
        orders: impl Stream<Item = Order> + Send + 'static,
    ) -> Result<Streaming<String>, Status> {
        let mut client = self.client.clone();
        client.ready().await.unwrap();
        let call = client.streaming(request(metadata, orders), path.parse().unwrap(), ProstCodec::default());
        Ok(call.await?.into_inner())
    }
}

fn request<T>(metadata: Metadata<'_>, message: T) -> Request<T> {
    let mut request = Request::new(message);
    for (name, value) in metadata {
        request.metadata_mut().append(*name, value.parse().unwrap());
    }
    request
}

/// Every method is served as a bidirectional stream, which on the wire covers the other shapes.
async fn handle(
    state: Arc<State>,
    layer: IdempotencyLayer,
    call: axum::extract::Request,
) -> axum::response::Response {
    if let Some(code) = call.headers().get("answer") {
        state.runs.fetch_add(1, SeqCst);
        let problem =
            onceward_http::Problem::new(serde_json::from_slice(code.as_bytes()).unwrap(), "100% lost");
        return layer.answer(&call.into_parts().0, problem).map(Into::into);
    }
    let is_chat = call.uri().path().ends_with("Chat");
    let handler = service_fn(move |request| reply(state.clone(), is_chat, request));
    let grpc = tonic::server::Grpc::new(ProstCodec::default()).max_decoding_message_size(64 << 20);
    let mut grpc = grpc.accept_compressed(Gzip).accept_compressed(Deflate).send_compressed(Gzip);
    grpc.streaming(handler, call).await.map(axum::body::Body::new)
}

async fn reply(
    state: Arc<State>,
    is_chat: bool,
    request: Request<Streaming<Order>>,
) -> Result<Replies, Status> {
    let run = state.runs.fetch_add(1, SeqCst) + 1;
    let (asked, extensions, orders) = request.into_parts();
    if is_chat {
        return Ok(Response::new(orders.map(|order| Ok(order?.cents.to_string())).boxed()));
    }
    if asked.contains_key("hold") {
        state.gate.acquire().await.unwrap().forget();
    }
    let status = |name| {
        let code = Code::from_bytes(asked.get(name)?.as_bytes());
        let mut metadata = MetadataMap::new();
        metadata.insert("x-last", "word".parse().unwrap());
        asked.get("outcome").map(|outcome| metadata.insert("idempotency-outcome", outcome.clone()));
        Some(Status::with_metadata(code, format!("run {run}"), metadata))
    };
    if let Some(status) = status("fail") {
        return Err(status);
    }
    let count = asked.get("replies").map_or(1, |count| count.to_str().unwrap().parse().unwrap());
    let replies =
        stream::repeat(Ok(format!("run {run}"))).take(count).chain(stream::iter(status("end").map(Err)));
    let mut response = Response::new(replies.boxed());
    response.metadata_mut().append("x-shop", "a".parse().unwrap());
    response.metadata_mut().append("x-shop", "b".parse().unwrap());
    if let Some(attempt) = extensions.get::<Attempt>() {
        response.metadata_mut().insert("x-key", attempt.key().parse().unwrap());
    }
    if asked.contains_key("release") {
        response.extensions_mut().insert(Verdict::Release);
    }
    Ok(response)
}

/// The gRPC code, our code and `retryable` of a refusal.
pub(crate) fn refusal<T: std::fmt::Debug>(outcome: Result<T, Status>) -> (Code, String, bool) {
    let status = outcome.unwrap_err();
    let field = |name| status.metadata().get(name).unwrap_or_else(|| panic!("{status:?}")).to_str().unwrap();
    (status.code(), field("idempotency-code").into(), field("idempotency-retryable") == "true")
}
