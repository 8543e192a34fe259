//! The proxy's settings, checked before the store is opened or a port is bound.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use onceward::Engine;
use onceward::store::MemoryStore;
use onceward_http::IdempotencyLayer;

use super::cors::Cors;
use super::recover;
use super::side_clients::SideClients;
use super::upstream::Upstream;
use crate::config::Config;
use crate::setup;

pub struct Plan {
    pub listen: SocketAddr,
    pub admin: Option<SocketAddr>,
    pub upstream: Arc<Upstream>,
    pub(super) always_http2: bool,
    pub(super) max_connections: usize,
    pub(super) cors: Cors,
    side_clients: Arc<SideClients>,
}

impl Plan {
    pub async fn check(config: &Config) -> anyhow::Result<Self> {
        // A stand-in store, so that a mistake in the settings is reported before a file is made or a server asked.
        let stand_in = setup::engine_on(MemoryStore::new(), config).await?.sweeps(false).build()?;
        let Some(upstream) = &config.upstream else {
            bail!("no upstream is set; name the API to front, as in --upstream http://127.0.0.1:3000");
        };
        let upstream = Upstream::new(upstream).context("upstream")?;
        ensure!(!upstream.has_query(), "upstream: the URL may have no query");
        let listen = address("listen", config.listen.as_deref().unwrap_or("127.0.0.1:8080")).await?;
        ensure!(
            listen.ip().to_canonical().is_loopback() || config.store.is_some(),
            "listening on {listen} needs `store` to be set, since replicas that each fell back to a file of their own \
             would protect nothing. Name a shared store, or for one instance --store sqlite://onceward.db"
        );
        ensure!(
            !upstream.is_at(listen),
            "the upstream is the proxy's own address, {listen}; change one of them"
        );
        let admin = match &config.admin {
            Some(admin) => Some(address("admin", admin).await?),
            None => None,
        };
        let max_connections = config.max_connections.unwrap_or(10_000);
        ensure!((1..=10_000_000).contains(&max_connections), "max_connections must be from 1 to 10,000,000");
        let plan = Self {
            listen,
            admin,
            upstream,
            always_http2: config.upstream_http2.unwrap_or(false),
            max_connections,
            cors: Cors::new(config.cors_origins.as_ref().map_or(&[], |origins| &origins.0))?,
            side_clients: Arc::new(SideClients::new(config)?),
        };
        plan.layer(&stand_in, config)?;
        Ok(plan)
    }

    pub fn layer(&self, engine: &Engine, config: &Config) -> anyhow::Result<IdempotencyLayer> {
        let (for_auth, for_recovery) = (self.side_clients.clone(), self.side_clients.clone());
        let mut layer = onceward_http::proxy::configure(
            IdempotencyLayer::builder(engine).keys_optional(),
            move |source, request| for_auth.name_caller(source, request),
            move |url, question| recover::ask(for_recovery.for_url(url), question),
        );
        for route in &config.routes {
            layer = layer.route(&route.path, route.policy.clone());
        }
        if let Some(size) = config.max_buffered {
            layer = layer.max_buffered(size.0);
        }
        if let Some(path) = &config.descriptors {
            layer = layer.descriptors(std::fs::read(path).with_context(|| format!("descriptors: {path:?}"))?);
        }
        Ok(layer.build()?)
    }

    pub(super) fn makes_side_calls(&self) -> bool {
        self.side_clients.ask_application()
    }

    /// How many keys each `jwks_url` gives now.
    pub async fn probe_issuers(&self) -> anyhow::Result<Vec<usize>> {
        self.side_clients.probe_issuers().await
    }
}

async fn address(setting: &str, text: &str) -> anyhow::Result<SocketAddr> {
    let remedy =
        || format!("{setting}: {text:?} is not an address; write it as 127.0.0.1:8080 or 0.0.0.0:8080");
    // `localhost` is often both, and more clients try IPv4.
    tokio::net::lookup_host(text.trim())
        .await
        .with_context(remedy)?
        .min_by_key(SocketAddr::is_ipv6)
        .with_context(remedy)
}
