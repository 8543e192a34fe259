//! `bench-server VARIANT PORT [MODE]`: the service under test, bare or behind the layer.

mod actix;
mod app;
mod sql;

use std::time::Duration;

use clap::{Parser, ValueEnum};
use onceward::store::MemoryCache;
use onceward::{Engine, Policy};
use onceward_http::IdempotencyLayer;

#[derive(Parser)]
struct Arguments {
    /// `bare`, or a store's URL
    variant: String,
    /// The port on 127.0.0.1
    port: u16,
    #[arg(default_value = "layer")]
    mode: Mode,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// The layer with default settings
    Layer,
    /// The same with the in-process cache
    Cached,
    /// The same with encryption
    Encrypted,
    /// The same with a ttl of 10 seconds
    ShortTtl,
    /// The same as actix-web middleware
    Actix,
    /// No layer, but one SQL statement for each claim and each completion
    Baseline,
    /// A handler that inserts a row, behind the transactional layer
    Insert,
    /// That handler in a transaction of its own, with no idempotency
    InsertAlone,
    /// A handler that updates two balances and inserts a row, behind the transactional layer
    Transfer,
    /// That handler in a transaction of its own, with no idempotency
    TransferAlone,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { variant, port, mode } = Arguments::parse();
    let routes = match mode {
        Mode::Baseline | Mode::Insert | Mode::InsertAlone | Mode::Transfer | Mode::TransferAlone => {
            sql::routes(&variant, mode).await?
        }
        Mode::Actix if variant == "bare" => return actix::serve(None, port).await,
        Mode::Actix => return actix::serve(Some(layer(&variant, mode).await?), port).await,
        _ if variant == "bare" => app::routes(),
        _ => app::routes().layer(layer(&variant, mode).await?),
    };
    Ok(app::serve(routes, port).await?)
}

async fn layer(url: &str, mode: Mode) -> anyhow::Result<IdempotencyLayer> {
    let engine = Engine::builder(onceward_stores::open(url).await?);
    let engine = match mode {
        Mode::Cached => engine.cache(MemoryCache::default()),
        Mode::Encrypted => engine.encryption(
            format!("bench:{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()).parse()?,
        ),
        Mode::ShortTtl => engine.defaults(Policy::new().ttl(Duration::from_secs(10))),
        _ => engine,
    };
    Ok(IdempotencyLayer::new(&engine.build()?)?)
}
