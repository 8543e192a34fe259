//! Redis as a store.

mod batch;
mod checks;
mod commands;
mod format;
mod scan;

use std::sync::Arc;
use std::time::Duration;

use onceward::store::{BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError};

use crate::net::Servers;
use crate::options::{Purpose, RedisOptions};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// A result passes through Lua, and the server serves nobody else meanwhile.
const MAX_RESULT_BYTES: usize = 64 << 20;

/// Records in Redis or Valkey: one server, a primary that sentinels watch, or a cluster.
///
/// It reconnects by itself, and follows failovers and moving slots. Where a primary has replicas, it answers only what
/// all of them have. Clones share their connections.
#[derive(Clone, derive_more::Debug)]
#[debug("RedisStore({})", servers.options())]
pub struct RedisStore {
    servers: Arc<Servers>,
    result_bytes: usize,
}

impl RedisStore {
    /// Connects to the servers at a [URL](RedisOptions) and checks every primary, within ten seconds.
    ///
    /// It refuses a server older than 7.0, a user who lacks a needed command, and, unless the URL says
    /// `volatile=true`, a server that can forget. It writes nothing, so cancelling it is harmless.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        Self::open_with(url.parse::<RedisOptions>()?).await
    }

    /// As [`open`](Self::open), from options or from a [`redis::Client`].
    pub async fn open_with(options: impl Into<RedisOptions>) -> Result<Self, StoreError> {
        let options = options.into();
        let purpose = Purpose::Store { volatile: options.volatile };
        let servers = Servers::new(options, purpose)?;
        let limit = tokio::time::timeout(OPEN_TIMEOUT, checks::at_open(&servers)).await.map_err(|_| {
            StoreError::not_applied(format!(
                "Redis at {} gave no answer in {OPEN_TIMEOUT:?}",
                servers.options()
            ))
        })??;
        // The rest is room for the record's other fields.
        let result_bytes = limit.map_or(MAX_RESULT_BYTES, |limit| MAX_RESULT_BYTES.min(limit - limit / 16));
        Ok(Self { servers, result_bytes })
    }
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(batch::apply(&self.servers, ops))
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(scan::page(&self.servers, scan))
    }

    fn sweep(&self, _limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async { Ok(0) })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(checks::durability(&self.servers))
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(self.servers.check_fitness())
    }

    fn is_volatile(&self) -> bool {
        self.servers.options().volatile
    }

    fn generation(&self) -> u64 {
        self.servers.generation()
    }

    fn location(&self) -> String {
        self.servers.options().to_string()
    }

    fn capacity(&self) -> Capacity {
        // With a second pipeline the server has work while the replies to the first are read.
        Capacity { lanes: 2, backlog: 32, result_bytes: self.result_bytes, ..Capacity::default() }
    }
}
