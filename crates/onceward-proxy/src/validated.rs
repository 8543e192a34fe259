//! Validates the config before the store is opened or a port is bound, and builds the idempotency layer from it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use onceward::Engine;
use onceward::store::MemoryStore;
use onceward_http::IdempotencyLayer;

use crate::config::Config;
use crate::cors::Cors;
use crate::side_calls::{SideClients, recover};
use crate::upstream::Upstream;

/// A [`Config`] whose settings have all been checked, and whose addresses are resolved.
pub struct ValidatedConfig {
    /// Where the proxy listens.
    pub listen: SocketAddr,
    /// Where the admin endpoints are served, if anywhere.
    pub admin: Option<SocketAddr>,
    pub(crate) config: Config,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) max_connections: usize,
    pub(crate) cors: Arc<Cors>,
    pub(crate) side_clients: Arc<SideClients>,
}

impl ValidatedConfig {
    /// Checks the settings. An error names the first one that is wrong.
    pub async fn new(config: &Config) -> anyhow::Result<Self> {
        // With a memory store, a mistake in the settings is reported before a file is made or a server is contacted.
        let trial_engine = config.engine_on(MemoryStore::new()).await?.sweeps(false).build()?;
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
        let validated = Self {
            listen,
            admin,
            upstream,
            config: config.clone(),
            max_connections,
            cors: Cors::new(config.cors_origins.as_ref().map_or(&[], |origins| &origins.0))?.into(),
            side_clients: Arc::new(SideClients::new(config)?),
        };
        validated.layer(&trial_engine)?;
        Ok(validated)
    }

    /// Builds the layer that guards the proxy's routes.
    pub fn layer(&self, engine: &Engine) -> anyhow::Result<IdempotencyLayer> {
        let config = &self.config;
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

    /// Fetches every `jwks_url`, and returns the number of usable keys. It is 0 only if there is no such URL.
    pub async fn probe_issuers(&self) -> anyhow::Result<usize> {
        self.side_clients.probe_issuers().await
    }
}

/// Opens a connection to the upstream at `url`, and returns the upstream's name for display.
pub async fn probe_upstream(url: &str) -> anyhow::Result<String> {
    let upstream = Upstream::new(url)?;
    upstream.probe().await.with_context(|| format!("{upstream} can't be reached"))?;
    Ok(upstream.to_string())
}

async fn address(setting: &str, text: &str) -> anyhow::Result<SocketAddr> {
    let remedy =
        || format!("{setting}: {text:?} is not an address; write it as 127.0.0.1:8080 or 0.0.0.0:8080");
    // `localhost` often resolves to both IPv4 and IPv6, and more clients try IPv4.
    tokio::net::lookup_host(text.trim())
        .await
        .with_context(remedy)?
        .min_by_key(SocketAddr::is_ipv6)
        .with_context(remedy)
}
