//! The proxy's settings, checked before the store is opened or a port is bound.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use onceward::policy::ScopeSource;
use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::IdempotencyLayer;

use super::cors::Cors;
use super::upstream::Upstream;
use super::{auth, recover};
use crate::config::Config;
use crate::setup;

pub(crate) struct Plan {
    pub(crate) listen: SocketAddr,
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) upstream: Arc<Upstream>,
    pub(super) always_http2: bool,
    pub(super) max_connections: usize,
    pub(super) cors: Cors,
    /// A client for each `auth_url` and `recover_url`.
    side_clients: Arc<HashMap<String, Arc<Upstream>>>,
}

impl Plan {
    pub(crate) async fn check(config: &Config) -> anyhow::Result<Self> {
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
            side_clients: Arc::new(side_clients(config)?),
        };
        plan.layer(&stand_in, config)?;
        Ok(plan)
    }

    pub(super) fn layer(&self, engine: &Engine, config: &Config) -> anyhow::Result<IdempotencyLayer> {
        let (for_auth, for_recovery) = (self.side_clients.clone(), self.side_clients.clone());
        let mut layer = IdempotencyLayer::builder(engine)
            .keys_optional()
            .inner_timeout()
            .auth_client(move |url, request| auth::ask(for_auth.get(url).cloned(), request))
            .recover_client(move |url, question| recover::ask(for_recovery.get(url).cloned(), question));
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
        !self.side_clients.is_empty()
    }
}

fn side_clients(config: &Config) -> anyhow::Result<HashMap<String, Arc<Upstream>>> {
    let (policies, mut clients) = (config.policies(), HashMap::new());
    let routes = config.routes.iter().map(|route| (format!("route {:?}", route.path), route.policy.clone()));
    for (place, policy) in routes.chain([("defaults".into(), Policy::new())]) {
        let settings = policies.resolve(&place, &policy)?;
        let auth_url = if let Some(ScopeSource::AuthUrl(url)) = settings.scope { Some(url) } else { None };
        for (name, url) in [("scope.auth_url", auth_url), ("recover_url", settings.recover_url)] {
            if let Some(url) = url.filter(|url| !clients.contains_key(url)) {
                let client = Upstream::new(&url).with_context(|| format!("{place}: {name}"))?;
                clients.insert(url, client);
            }
        }
    }
    Ok(clients)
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
