//! The servers behind one URL, and which of them holds which keys.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use onceward::store::StoreError;
use parking_lot::Mutex;
use redis::{ConnectionAddr, ConnectionInfo};

use super::discover::{self, Address};
use super::renewable::{Renewable, Staleness};
use super::{Link, Purpose};
use crate::options::{RedisOptions, Topology};

pub(super) const SLOTS: u16 = 16384;
/// How often the sentinels are asked. A deposed primary takes writes for seconds, and they are all lost.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// The primaries, and the slots of each.
pub(crate) struct Layout {
    /// At least one.
    pub(crate) primaries: Vec<Arc<Link>>,
    /// An index into `primaries` for each slot of a cluster. Empty for a single primary.
    owners: Vec<usize>,
}

impl Layout {
    /// A slot that nobody serves goes to the first primary, which says so.
    pub(super) fn owner(&self, slot: u16) -> &Arc<Link> {
        &self.primaries[self.owners.get(usize::from(slot)).copied().unwrap_or(0)]
    }

    /// Changes when a slot moves to another server.
    pub(crate) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.primaries.iter().for_each(|link| link.name().hash(&mut hasher));
        self.owners.hash(&mut hasher);
        hasher.finish()
    }
}

pub(crate) struct Servers {
    options: RedisOptions,
    pub(super) purpose: Purpose,
    seeds: Vec<Arc<Link>>,
    /// How to reach a server that a seed names, but for its address.
    template: ConnectionInfo,
    named: Mutex<HashMap<Address, Arc<Link>>>,
    layout: Renewable<Arc<Layout>>,
    /// Rotates the node that is asked first, so that one with a wrong view is not believed for ever.
    turn: AtomicUsize,
}

impl Servers {
    pub(crate) fn new(options: RedisOptions, purpose: Purpose) -> Result<Arc<Self>, StoreError> {
        let first = options.seeds.first().ok_or_else(|| StoreError::setup("no Redis server was given"))?;
        let template = match &options.topology {
            Topology::Sentinel { login, .. } => first.clone().set_redis_settings(login.clone()),
            Topology::Standalone | Topology::Cluster => first.clone(),
        };
        let servers = Arc::new(Self {
            seeds: options.seeds.iter().map(|seed| Arc::new(Link::new(seed.clone(), purpose))).collect(),
            options,
            purpose,
            template,
            named: Mutex::default(),
            layout: Renewable::new(purpose),
            turn: AtomicUsize::new(0),
        });
        if let Topology::Sentinel { service, .. } = &servers.options.topology {
            tokio::spawn(watch_sentinels(Arc::downgrade(&servers), service.clone()));
        }
        Ok(servers)
    }

    pub(crate) fn options(&self) -> &RedisOptions {
        &self.options
    }

    pub(crate) fn clustered(&self) -> bool {
        matches!(self.options.topology, Topology::Cluster)
    }

    /// The layout as the servers give it now.
    pub(crate) async fn current_layout(self: &Arc<Self>) -> Result<Arc<Layout>, StoreError> {
        // The sentinels are watched anyway.
        self.layout.discard_if(|_| self.clustered());
        Ok(self.known_layout().await?.0)
    }

    pub(super) async fn known_layout(self: &Arc<Self>) -> Result<(Arc<Layout>, Staleness), StoreError> {
        // A deposed primary comes back from a crash as a primary, and what it is given then is lost.
        self.layout.discard_if(|layout| layout.primaries.iter().any(|link| link.has_hung_up()));
        self.layout.get(|_| Arc::clone(self).discover()).await
    }

    /// The link to a server that another has named.
    pub(super) fn link(&self, address: &Address) -> Arc<Link> {
        let mut named = self.named.lock();
        let link = named.entry(address.clone()).or_insert_with(|| {
            let (host, port) = address.clone();
            let address = match self.template.addr().clone() {
                ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                    ConnectionAddr::TcpTls { host, port, insecure, tls_params }
                }
                _ => ConnectionAddr::Tcp(host, port),
            };
            Arc::new(Link::new(self.template.clone().set_addr(address), self.purpose))
        });
        Arc::clone(link)
    }

    async fn discover(self: Arc<Self>) -> Result<Arc<Layout>, StoreError> {
        let layout = match &self.options.topology {
            Topology::Standalone => Layout { primaries: self.seeds.clone(), owners: Vec::new() },
            Topology::Sentinel { service, .. } => {
                let primary = discover::primary(&self.seeds, service).await?;
                self.named.lock().retain(|address, _| *address == primary);
                Layout { primaries: vec![self.link(&primary)], owners: Vec::new() }
            }
            Topology::Cluster => self.discover_cluster().await?,
        };
        Ok(Arc::new(layout))
    }

    async fn discover_cluster(&self) -> Result<Layout, StoreError> {
        let mut nodes: Vec<_> = self.seeds.iter().chain(self.named.lock().values()).cloned().collect();
        let turn = self.turn.fetch_add(1, Ordering::Relaxed) % nodes.len();
        nodes.rotate_left(turn);
        let ranges = discover::slots(&nodes).await?;

        // A node that has just joined knows only some of the others, so its word is no reason to forget one.
        if ranges.iter().map(|range| range.slots.clone().count()).sum::<usize>() == usize::from(SLOTS) {
            self.named.lock().retain(|address, _| {
                ranges.iter().any(|range| range.primary == *address || range.replicas.contains(address))
            });
        }
        let mut layout = Layout { primaries: Vec::new(), owners: vec![0; usize::from(SLOTS)] };
        for range in &ranges {
            let primary = self.link(&range.primary);
            let known = layout.primaries.iter().position(|link| Arc::ptr_eq(link, &primary));
            let index = known.unwrap_or_else(|| {
                layout.primaries.push(primary);
                layout.primaries.len() - 1
            });
            layout.owners.get_mut(range.slots.clone()).unwrap_or_default().fill(index);
            // A replica can say who took over when its primary is gone.
            range.replicas.iter().for_each(|replica| drop(self.link(replica)));
        }
        Ok(layout)
    }
}

/// Ends when the last handle is dropped.
async fn watch_sentinels(servers: Weak<Servers>, service: String) {
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let Some(servers) = servers.upgrade() else { return };
        // While no sentinel answers, the primary that works is kept.
        if let Ok((host, port)) = discover::primary(&servers.seeds, &service).await {
            let primary = format!("{host}:{port}");
            servers.layout.discard_if(|layout| layout.owner(0).name() != primary);
        }
    }
}
