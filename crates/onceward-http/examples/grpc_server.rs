//! A tonic server for `payments.proto`, behind the layer. With `--bare` it has no layer, to run behind the proxy.
//!
//! ```sh
//! cargo run -p onceward-http --example grpc_server -- 127.0.0.1:50051
//! grpcurl -plaintext -proto crates/onceward-http/examples/payments.proto -H 'idempotency-key: order-7' \
//!     -d '{"cents": 500}' 127.0.0.1:50051 payments.Payments/Charge
//! ```

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use axum::routing::post;
use onceward::store::MemoryStore;
use onceward::{BoxError, Engine};
use onceward_http::IdempotencyLayer;
use prost::Message;
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status, codec::CompressionEncoding::Gzip};
use tonic_prost::ProstCodec;
use tower::service_fn;

static CHARGES: AtomicU64 = AtomicU64::new(0);

async fn charge(request: Request<ChargeRequest>) -> Result<Response<Receipt>, Status> {
    let ChargeRequest { cents, delay_ms } = request.into_inner();
    if cents <= 0 {
        return Err(Status::invalid_argument("cents must be positive"));
    }
    let charge_id = CHARGES.fetch_add(1, SeqCst) + 1;
    tokio::time::sleep(Duration::from_millis(delay_ms.into())).await;
    Ok(Response::new(Receipt { charge_id, cents }))
}

async fn count_charges(_: Request<()>) -> Result<Response<Count>, Status> {
    Ok(Response::new(Count { charges: CHARGES.load(SeqCst) }))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (flags, addresses): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--bare");
    let incoming = TcpIncoming::bind(addresses.first().map_or("127.0.0.1:50051", String::as_str).parse()?)?;
    println!("listening on {}", incoming.local_addr()?);
    if !flags.is_empty() {
        return Ok(Server::builder().add_routes(routes()).serve_with_incoming(incoming).await?);
    }

    let descriptors =
        protox::compile(["payments.proto"], [concat!(env!("CARGO_MANIFEST_DIR"), "/examples")])?;
    let engine = Engine::new(MemoryStore::new());
    let layer = IdempotencyLayer::builder(&engine).descriptors(descriptors.encode_to_vec()).build()?;
    let stop = async { tokio::signal::ctrl_c().await.unwrap_or_default() };
    Server::builder().layer(layer).add_routes(routes()).serve_with_incoming_shutdown(incoming, stop).await?;
    engine.drain(Duration::from_secs(25)).await;
    Ok(())
}

// In an application, tonic-prost-build generates what follows.

fn routes() -> Routes {
    let charge = async |call: axum::extract::Request| {
        Grpc::new(ProstCodec::default()).accept_compressed(Gzip).unary(service_fn(charge), call).await
    };
    let count = async |call: axum::extract::Request| {
        Grpc::new(ProstCodec::default()).unary(service_fn(count_charges), call).await
    };
    let router = axum::Router::new().route("/payments.Payments/Charge", post(charge));
    router.route("/payments.Payments/CountCharges", post(count)).into()
}

#[derive(Message)]
struct ChargeRequest {
    #[prost(int64, tag = "1")]
    cents: i64,
    #[prost(uint32, tag = "3")]
    delay_ms: u32,
}

#[derive(Message)]
struct Receipt {
    #[prost(uint64, tag = "1")]
    charge_id: u64,
    #[prost(int64, tag = "2")]
    cents: i64,
}

#[derive(Message)]
struct Count {
    #[prost(uint64, tag = "1")]
    charges: u64,
}
