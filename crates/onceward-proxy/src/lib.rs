//! An idempotency proxy for APIs in any language. The `onceward proxy` command is a thin wrapper around it.
//!
//! A [`Config`] is checked into a [`ValidatedConfig`], from which a [`Proxy`] is opened. Each request then passes the
//! layer of `onceward-http`, and is forwarded to the upstream unless the layer answers it. Signals, resource limits
//! and logging are left to the program.
//!
//! ```no_run
//! use onceward_proxy::{Config, Proxy, ValidatedConfig};
//!
//! # async fn example(shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
//! let mut config = Config::default();
//! config.upstream = Some("http://127.0.0.1:3000".into());
//! Proxy::open(ValidatedConfig::new(&config).await?).await?.serve(shutdown).await
//! # }
//! ```

mod config;
mod cors;
mod engine;
mod headers;
mod server;
mod service;
mod side_calls;
mod upstream;
mod validated;

use std::time::Duration;

use anyhow::ensure;
use metrics_exporter_prometheus::PrometheusHandle;
use onceward::Engine;
use onceward::store::Durability;
use onceward_http::IdempotencyLayer;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

pub use self::config::{Config, LogFormat, LogLevel, Origins};
#[cfg(feature = "clap")]
pub use self::config::{ProxyFlags, StoreFlags};
use self::server::Server;
use self::service::admin::{self, Admin};
pub use self::validated::{ValidatedConfig, probe_upstream};

const DEFAULT_DRAIN: Duration = Duration::from_secs(25);
const DURABILITY_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ADMIN_CONNECTIONS: usize = 64;

/// A proxy whose store is open, and which has not bound its ports yet.
pub struct Proxy {
    validated: ValidatedConfig,
    engine: Engine,
    layer: IdempotencyLayer,
    metrics: Option<PrometheusHandle>,
}

impl Proxy {
    /// Opens and checks the store. If `admin` is set, this also installs the process's global metrics recorder.
    pub async fn open(validated: ValidatedConfig) -> anyhow::Result<Self> {
        let mut builder = validated.config.open_engine().await?;
        let metrics = validated.admin.map(|_| admin::install_metrics()).transpose()?;
        if metrics.is_some() {
            builder = builder.listener(onceward::metrics::Metrics::register());
        }
        let engine = builder.build()?;
        let layer = validated.layer(&engine)?;
        match onceward_http::proxy::check_key_spaces(&layer, false).await {
            Ok(accepted) => _ = accepted?,
            Err(error) => tracing::warn!(%error, "the routes' key spaces could not be checked yet"),
        }
        warn_about_store(&engine).await;
        Ok(Self { validated, engine, layer, metrics })
    }

    /// Serves until `shutdown` completes, and then lets running requests finish for up to the `drain` time.
    ///
    /// Cancelling this future closes the listeners, but skips the drain.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { validated, engine, layer, metrics } = self;
        let ValidatedConfig { config, upstream, .. } = &validated;
        let server = Server::bind("listen", validated.listen, validated.max_connections)?;
        let (listen, store, namespace) = (server.address, engine.store().location(), config.namespace());
        // The admin listener answers during the drain too. Its task is aborted when this function returns.
        let (stopping, mut tasks) = (CancellationToken::new(), JoinSet::new());
        if let Some((address, metrics)) = validated.admin.zip(metrics) {
            let admin_server = Server::bind("admin", address, MAX_ADMIN_CONNECTIONS)?;
            tracing::info!(admin = %admin_server.address, "serving /live, /health, /info and /metrics");
            let info = serde_json::json!({
                "name": "onceward",
                "version": env!("CARGO_PKG_VERSION"),
                "listen": listen,
                "upstream": upstream.to_string(),
                "store": store,
                "namespace": namespace,
            });
            let admin = Admin { engine: engine.clone(), metrics, stopping: stopping.clone(), info };
            tasks.spawn(admin.serve(admin_server));
        }
        tracing::info!(%listen, %upstream, %store, ?namespace, "the proxy is ready");
        let connections = service::serve(server, &validated, &layer, shutdown).await;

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
}

/// Neither finding stops the proxy: requests that have no key pass, and the store may be repaired meanwhile.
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
