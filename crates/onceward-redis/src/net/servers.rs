//! The servers behind one URL, and the layout that says which primary owns which slots. The layout is discovered on
//! first use, and again after a failure, a redirection or a failover.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use onceward::store::{StoreError, StoreErrorKind};
use parking_lot::Mutex;
use redis::{ConnectionAddr, ConnectionInfo};

use super::discover::{self, Address};
use super::node::Node;
use super::primary::{History, Primary, ReplicaSet};
use super::refresh::{Refreshable, StaleFlag};
use super::sentinel;
use crate::options::{Purpose, RedisOptions, Topology};

pub(super) const SLOTS: u16 = 16384;
/// How often the sentinels are asked. A deposed primary takes writes for seconds, and none of them counts.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// The primaries, and the slots of each.
pub(crate) struct Layout {
    /// At least one.
    pub(crate) primaries: Vec<Arc<Primary>>,
    /// An index into `primaries` for each slot of a cluster. Empty for a single primary.
    owners: Vec<usize>,
}

impl Layout {
    /// A slot that nobody serves goes to the first primary, which says so.
    pub(super) fn owner(&self, slot: u16) -> &Arc<Primary> {
        &self.primaries[self.owners.get(usize::from(slot)).copied().unwrap_or(0)]
    }

    /// Changes when a slot moves to another server.
    pub(crate) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.primaries.iter().for_each(|primary| primary.node.name().hash(&mut hasher));
        self.owners.hash(&mut hasher);
        hasher.finish()
    }
}

pub(crate) struct Servers {
    options: RedisOptions,
    pub(super) purpose: Purpose,
    seeds: Vec<Arc<Node>>,
    /// How to reach a server that a seed names, but for its address.
    template: ConnectionInfo,
    named: Mutex<HashMap<Address, Arc<Node>>>,
    layout: Refreshable<Arc<Layout>>,
    /// Rotates the node that is asked first, so that one with a wrong view is not believed for ever.
    rotation: AtomicUsize,
    /// Whether the keys of one script call must share a slot.
    single_slot: AtomicBool,
    history: Arc<History>,
    generation: Arc<AtomicU64>,
    /// The digest of the last layout.
    digest: AtomicU64,
}

impl Servers {
    pub(crate) fn new(options: RedisOptions, purpose: Purpose) -> Result<Arc<Self>, StoreError> {
        let first = options.seeds.first().ok_or_else(|| StoreError::setup("no Redis server was given"))?;
        let template = match &options.topology {
            Topology::Sentinel { login, .. } => first.clone().set_redis_settings(login.clone()),
            Topology::Standalone | Topology::Cluster => first.clone(),
        };
        let generation = Arc::default();
        let seed = |seed: &ConnectionInfo| Arc::new(Node::new(seed.clone(), purpose, &generation));
        let servers = Arc::new(Self {
            seeds: options.seeds.iter().map(seed).collect(),
            single_slot: AtomicBool::new(matches!(options.topology, Topology::Cluster)),
            options,
            purpose,
            template,
            named: Mutex::default(),
            layout: Refreshable::new(purpose),
            rotation: AtomicUsize::new(0),
            history: Arc::default(),
            generation,
            digest: AtomicU64::new(0),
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

    /// Whether the keys of one script call must share a slot: in a cluster, and behind an endpoint that hides one.
    pub(crate) fn has_slots(&self) -> bool {
        self.single_slot.load(Ordering::Relaxed)
    }

    pub(crate) fn require_single_slot(&self) {
        self.single_slot.store(true, Ordering::Relaxed);
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        matches!(self.purpose, Purpose::Store { volatile: false })
    }

    /// Changes before a new connection or another primary is first given a record's command.
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    /// The layout as the servers give it now.
    pub(crate) async fn current_layout(self: &Arc<Self>) -> Result<Arc<Layout>, StoreError> {
        // The sentinels are watched anyway.
        self.layout.discard_if(|_| self.clustered());
        Ok(self.known_layout().await?.0)
    }

    /// Checks every primary. One that is set up wrongly is named before one that is out of service.
    pub(crate) async fn check_fitness(self: &Arc<Self>) -> Result<(), StoreError> {
        let layout = self.current_layout().await?;
        let check = async |primary: &Primary| {
            let status = primary.status(&self.options).await?;
            if primary.is_outdated_by(&status) {
                self.layout.discard_if(|known| Arc::ptr_eq(known, &layout));
            }
            primary.check_replicas(&status)
        };
        let outcomes = join_all(layout.primaries.iter().map(|primary| check(primary))).await;
        let errors = outcomes.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.kind() != StoreErrorKind::Setup).map_or(Ok(()), Err)
    }

    pub(super) async fn known_layout(self: &Arc<Self>) -> Result<(Arc<Layout>, StaleFlag), StoreError> {
        // A deposed primary comes back from a crash as a primary, and what it is given then is lost.
        self.layout
            .discard_if(|layout| layout.primaries.iter().any(|primary| primary.node.was_disconnected()));
        self.layout.get(|_| Arc::clone(self).discover()).await
    }

    /// The node at an address that another server has named.
    pub(super) fn node(&self, address: &Address) -> Arc<Node> {
        let mut named = self.named.lock();
        let node = named.entry(address.clone()).or_insert_with(|| {
            let (host, port) = address.clone();
            let address = match self.template.addr().clone() {
                ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                    ConnectionAddr::TcpTls { host, port, insecure, tls_params }
                }
                _ => ConnectionAddr::Tcp(host, port),
            };
            Arc::new(Node::new(self.template.clone().set_addr(address), self.purpose, &self.generation))
        });
        Arc::clone(node)
    }

    /// The primary that a redirection leads to.
    pub(super) fn primary_at(&self, layout: &Layout, node: &Arc<Node>) -> Arc<Primary> {
        let known = layout.primaries.iter().find(|primary| Arc::ptr_eq(&primary.node, node));
        known.cloned().unwrap_or_else(|| Primary::new(Arc::clone(node), ReplicaSet::Unknown, &self.history))
    }

    async fn discover(self: Arc<Self>) -> Result<Arc<Layout>, StoreError> {
        let single = |node, replica_set| Layout {
            primaries: vec![Primary::new(node, replica_set, &self.history)],
            owners: Vec::new(),
        };
        let layout = match &self.options.topology {
            Topology::Standalone => single(Arc::clone(&self.seeds[0]), ReplicaSet::Counted),
            Topology::Sentinel { service, .. } => {
                let (primary, replica_set) =
                    sentinel::primary(&self.seeds, service, self.waits_for_replicas()).await?;
                self.named.lock().retain(|address, _| *address == primary);
                single(self.node(&primary), replica_set)
            }
            Topology::Cluster => self.discover_cluster().await?,
        };
        let digest = layout.digest();
        if self.digest.swap(digest, Ordering::Relaxed) != digest {
            self.generation.fetch_add(1, Ordering::SeqCst);
        }
        Ok(Arc::new(layout))
    }

    async fn discover_cluster(&self) -> Result<Layout, StoreError> {
        let mut nodes: Vec<_> = self.seeds.iter().chain(self.named.lock().values()).cloned().collect();
        let rotation = self.rotation.fetch_add(1, Ordering::Relaxed) % nodes.len();
        nodes.rotate_left(rotation);
        let ranges = discover::slots(&nodes).await?;

        // A node that has just joined knows only some of the others, so an incomplete answer removes no node.
        if ranges.iter().map(|range| range.slots.clone().count()).sum::<usize>() == usize::from(SLOTS) {
            self.named.lock().retain(|address, _| {
                ranges.iter().any(|range| range.primary == *address || range.replicas.contains(address))
            });
        }
        let mut layout = Layout { primaries: Vec::new(), owners: vec![0; usize::from(SLOTS)] };
        for range in &ranges {
            let node = self.node(&range.primary);
            let known = layout.primaries.iter().position(|primary| Arc::ptr_eq(&primary.node, &node));
            let index = known.unwrap_or_else(|| {
                let promotable = range.replicas.iter().map(discover::name).collect();
                let replica_set = ReplicaSet::Listed { promotable, down: BTreeSet::new() };
                layout.primaries.push(Primary::new(node, replica_set, &self.history));
                layout.primaries.len() - 1
            });
            layout.owners.get_mut(range.slots.clone()).unwrap_or_default().fill(index);
            // A replica can say who took over when its primary is gone.
            range.replicas.iter().for_each(|replica| drop(self.node(replica)));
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
        if let Ok((address, replica_set)) =
            sentinel::primary(&servers.seeds, &service, servers.waits_for_replicas()).await
        {
            servers.layout.discard_if(|layout| {
                let known = layout.owner(0);
                known.node.name() != discover::name(&address) || known.replica_set != replica_set
            });
        }
    }
}
