//! `peer-server URL PORT`: the service under test behind the crate `idempotent`, with its default settings.

#[path = "../../src/bin/bench-server/app.rs"]
mod app;

use idempotent::memory::MemoryStore;
use idempotent::middleware::IdempotencyLayer;
use idempotent::valkey::ValkeyStore;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, url, port] = &arguments[..] else {
        return Err("usage: peer-server memory://|redis://… PORT".into());
    };
    let routes = if url.starts_with("memory:") {
        app::routes().layer(IdempotencyLayer::new(MemoryStore::builder().try_build()?))
    } else {
        app::routes().layer(IdempotencyLayer::new(ValkeyStore::with_url(url).try_build().await?))
    };
    Ok(app::serve(routes, port.parse()?).await?)
}
