//! An actix-web server behind the layer. Send the request twice: the second answer is a replay.
//!
//! ```sh
//! cargo run -p onceward-http --example actix_server -- 127.0.0.1:3000
//! curl -i -H 'Idempotency-Key: order-7' -d 'cents=500' http://127.0.0.1:3000/charges
//! ```

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use actix_web::{App, HttpResponse, HttpServer, web};
use onceward::store::MemoryStore;
use onceward::{BoxError, Engine};
use onceward_http::{Attempt, IdempotencyLayer};

static CHARGES: AtomicU64 = AtomicU64::new(0);

async fn charge(attempt: Attempt) -> HttpResponse {
    let number = CHARGES.fetch_add(1, SeqCst) + 1;
    HttpResponse::Created()
        .body(format!("charge {number}, sent to the bank as {}\n", attempt.downstream_key()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let engine = Engine::new(MemoryStore::new());
    let layer = IdempotencyLayer::new(&engine)?;

    // Guarded work runs on actix-web's workers, so it is drained before they stop.
    let stop = async move {
        tokio::signal::ctrl_c().await.unwrap_or_default();
        engine.drain(Duration::from_secs(25)).await;
    };
    let server =
        HttpServer::new(move || App::new().wrap(layer.clone()).route("/charges", web::post().to(charge)))
            .shutdown_signal(stop)
            .bind(std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into()))?;
    println!("listening on {}", server.addrs()[0]);
    Ok(server.run().await?)
}
