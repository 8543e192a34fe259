//! Where the servers are, and how to reach them.

use std::fmt;

use redis::{Client, ConnectionAddr, ConnectionInfo, RedisConnectionInfo};

/// Where the servers are, and how to reach them. Parse one from a URL, or make it from the driver's clients.
///
/// | Servers | URL |
/// |---|---|
/// | One | `redis://[USER:PASSWORD@]HOST[:PORT][/DB]` |
/// | Cluster | `redis+cluster://[USER:PASSWORD@]HOST:PORT,HOST:PORT` |
/// | Sentinel | `redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE[/DB]` |
///
/// `rediss` in place of `redis` selects TLS. The query may set `volatile`, `appendfsync`, `ca_file`, `cert_file`,
/// `key_file`, `sentinel_username` and `sentinel_password`. Neither `Display` nor `Debug` shows a password.
///
/// ```
/// use onceward_redis::RedisOptions;
///
/// let options: RedisOptions = "rediss+cluster://app:secret@one:7000,two:7000".parse()?;
/// assert_eq!(options.to_string(), "rediss+cluster://one:7000,two:7000");
/// # Ok::<(), onceward::store::StoreError>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("{self}")]
pub struct RedisOptions {
    pub(crate) topology: Topology,
    /// The server, some nodes of the cluster, or the sentinels.
    pub(crate) seeds: Vec<ConnectionInfo>,
    pub(crate) volatile: bool,
    pub(crate) assume_fsync: bool,
}

#[derive(Clone)]
pub(crate) enum Topology {
    Standalone,
    Cluster,
    Sentinel { service: String, login: RedisConnectionInfo },
}

/// Whether the connections serve a store or a cache.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Checks each server, reads its clock with each pipeline, and waits for a connection.
    Store { volatile: bool },
    /// Takes any server, and does not wait for one that has just failed.
    Cache,
}

impl RedisOptions {
    /// A cluster that these nodes belong to. All nodes are reached with the first one's login and TLS settings.
    pub fn cluster(nodes: impl IntoIterator<Item = Client>) -> Self {
        Self::new(Topology::Cluster, nodes)
    }

    /// The primary that these sentinels name for `service`. It is reached with `login`, which also selects the
    /// database, and with the first sentinel's TLS settings.
    pub fn sentinel(
        sentinels: impl IntoIterator<Item = Client>,
        service: impl Into<String>,
        login: RedisConnectionInfo,
    ) -> Self {
        Self::new(Topology::Sentinel { service: service.into(), login }, sentinels)
    }

    /// Accepts a server that can forget records as a store. An operation whose record is forgotten runs again.
    /// Writes then wait for no replica.
    #[must_use]
    pub fn volatile(self, volatile: bool) -> Self {
        Self { volatile, ..self }
    }

    /// States that the server has `appendfsync always`. It counts only where `CONFIG GET` does not show that setting.
    #[must_use]
    pub fn appendfsync_always(self, assume_fsync: bool) -> Self {
        Self { assume_fsync, ..self }
    }

    pub(crate) fn new(topology: Topology, seeds: impl IntoIterator<Item = Client>) -> Self {
        let seeds = seeds.into_iter().map(|client| client.get_connection_info().clone()).collect();
        Self { topology, seeds, volatile: false, assume_fsync: false }
    }
}

/// One server, reached with the client's address, login and TLS settings, on connections of our own.
impl From<Client> for RedisOptions {
    fn from(client: Client) -> Self {
        Self::new(Topology::Standalone, [client])
    }
}

impl fmt::Display for RedisOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.seeds.first();
        let tls = first.is_some_and(|seed| matches!(seed.addr(), ConnectionAddr::TcpTls { .. }));
        let scheme = if tls { "rediss" } else { "redis" };
        let hosts = self.seeds.iter().map(|seed| seed.addr().to_string()).collect::<Vec<_>>().join(",");
        match &self.topology {
            Topology::Standalone => {
                write!(f, "{scheme}://{hosts}/{}", first.map_or(0, |seed| seed.redis_settings().db()))
            }
            Topology::Cluster => write!(f, "{scheme}+cluster://{hosts}"),
            Topology::Sentinel { service, login } => {
                write!(f, "{scheme}+sentinel://{hosts}/{}/{}", service.escape_debug(), login.db())
            }
        }
    }
}
