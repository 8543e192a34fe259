//! An axum server behind the layer. Send the request twice: the second answer is a replay.
//!
//! ```sh
//! cargo run -p onceward-http --example axum_server -- 127.0.0.1:3000
//! curl -i -H 'Idempotency-Key: order-7' -d 'cents=500' http://127.0.0.1:3000/charges
//! ```

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use axum::{Router, http::StatusCode, routing::post};
use onceward::store::MemoryStore;
use onceward::{BoxError, Engine};
use onceward_http::{Attempt, IdempotencyLayer};

static CHARGES: AtomicU64 = AtomicU64::new(0);

async fn charge(attempt: Attempt) -> (StatusCode, String) {
    let number = CHARGES.fetch_add(1, SeqCst) + 1;
    (StatusCode::CREATED, format!("charge {number}, sent to the bank as {}\n", attempt.downstream_key()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let engine = Engine::new(MemoryStore::new());
    let app = Router::new().route("/charges", post(charge)).layer(IdempotencyLayer::new(&engine)?);

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    let stop = async { tokio::signal::ctrl_c().await.unwrap_or_default() };
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;
    // Work whose client has left is still running.
    engine.drain(Duration::from_secs(25)).await;
    Ok(())
}
