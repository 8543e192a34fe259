//! The proxy: the config, the idempotency layer, and a service that forwards.

mod admin;
mod auth;
mod client_io;
pub mod config;
mod cors;
mod forward;
mod grpc;
mod headers;
mod jwt;
mod paced;
mod plan;
mod process;
mod recover;
mod server;
pub mod setup;
mod side_call;
mod side_clients;
mod upstream;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Version};
use hyper::body::Incoming;
use onceward::Engine;
use onceward::store::Durability;
use onceward_http::ResponseBody;
use onceward_http::headers::check_host;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tower::{Layer, Service};

use self::admin::Admin;
use self::forward::Forwarder;
pub use self::plan::Plan;
use self::server::Server;
pub use self::upstream::Upstream;
use crate::config::Config;

const DEFAULT_DRAIN: Duration = Duration::from_secs(25);
const DURABILITY_TIMEOUT: Duration = Duration::from_secs(4);
const ADMIN_CONNECTIONS: usize = 64;

/// Serves until SIGTERM or SIGINT, and then drains.
pub async fn run(config: Config) -> anyhow::Result<()> {
    process::adjust_limits()?;
    process::return_memory_promptly();
    let plan = Plan::check(&config).await?;
    let mut builder = setup::open_engine(&config).await?;
    let metrics = plan.admin.map(|_| admin::install_metrics()).transpose()?;
    if metrics.is_some() {
        builder = builder.listener(onceward::metrics::Metrics::register());
    }
    let engine = builder.build()?;
    let layer = plan.layer(&engine, &config)?;
    match onceward_http::proxy::check_key_spaces(&layer, false).await {
        Ok(accepted) => _ = accepted?,
        Err(error) => tracing::warn!(%error, "the routes' key spaces could not be checked yet"),
    }
    let forwarder = Forwarder::new(layer, plan.upstream.clone(), plan.always_http2);

    warn_about_store(&engine).await;

    let stop_signal = process::stop_signal()?;
    let stopping = CancellationToken::new();
    let server = Server::bind("listen", plan.listen, plan.max_connections)?;
    let (listen, upstream, store) = (server.address(), plan.upstream.to_string(), engine.store().location());
    if let Some((address, metrics)) = plan.admin.zip(metrics) {
        let admin_server = Server::bind("admin", address, ADMIN_CONNECTIONS)?;
        tracing::info!(admin = %admin_server.address(), "serving /live, /health, /info and /metrics");
        let admin = Admin::start(&engine, metrics, &stopping, listen, &upstream, config.namespace());
        let service = move |_| {
            let admin = admin.clone();
            hyper::service::service_fn(move |request| admin.clone().answer(request).map(Ok::<_, Infallible>))
        };
        // It answers through the drain, until the process ends.
        tokio::spawn(admin_server.serve(service, std::future::pending()));
    }
    tracing::info!(%listen, %upstream, %store, namespace = ?config.namespace(), "the proxy is ready");

    let (makes_side_calls, cors) = (plan.makes_side_calls(), Arc::new(plan.cors));
    let service = |peer: IpAddr| {
        let (layer, cors) = (forwarder.layer().clone(), cors.clone());
        let guarded = layer.layer(forwarder.for_peer(peer));
        hyper::service::service_fn(move |mut request: Request<Incoming>| {
            let origin = cors.allowed_origin(request.headers());
            let is_http2 = request.version() == Version::HTTP_2;
            if makes_side_calls {
                request.extensions_mut().insert(side_call::Peer(peer));
            }
            let (head, body) = request.into_parts();
            let answer = match check_host(&head, true) {
                // The forwarder is always ready.
                Ok(()) => guarded.clone().call(Request::from_parts(head, body)).left_future(),
                Err(problem) => std::future::ready(Ok(layer.answer(&head, problem).map(ResponseBody::whole)))
                    .right_future(),
            };
            answer.map_ok(move |response| {
                cors::expose(response, origin).map(|body| paced::pace(body, is_http2))
            })
        })
    };
    let connections = server.serve(service, stop_signal).await;

    stopping.cancel();
    let drain = config.drain.map_or(DEFAULT_DRAIN, |span| span.0);
    tracing::info!(in_flight = engine.in_flight(), ?drain, "stopping");
    let deadline = Instant::now() + drain;
    // Connections first: a request that is still being read has not reached the engine yet.
    let _ = timeout_at(deadline, connections.shutdown()).await;
    let is_drained = engine.drain(deadline.saturating_duration_since(Instant::now())).await;
    ensure!(
        is_drained,
        "the drain ran out before all keys were recorded; the log names them, and `onceward keys list --state unknown` \
         shows those to settle"
    );
    Ok(())
}

/// Neither finding stops the proxy: requests that have no key pass, and the store may be mended while it runs.
async fn warn_about_store(engine: &Engine) {
    if let Err(error) = engine.admin().health().await {
        tracing::warn!(%error, "the store can't serve new keys");
    }
    match timeout(DURABILITY_TIMEOUT, engine.store().durability()).await {
        Ok(Ok(Durability { durable: true, .. })) => {}
        Ok(Ok(Durability { detail, .. })) => {
            tracing::warn!(%detail, "the store can lose records, and a key that is lost can run again");
        }
        Ok(Err(error)) => tracing::warn!(%error, "the store did not say what it keeps"),
        Err(_) => tracing::warn!("the store did not say in time what it keeps"),
    }
}
