//! Redis as a response cache.

use std::sync::Arc;
use std::time::Duration;

use onceward::store::{BoxFuture, Bytes, Cache, FOREVER, RecordId, StoreError};
use redis::{Cmd, Value, cmd};

use crate::error::unexpected;
use crate::key::Key;
use crate::net::{Channel, Replicas, Servers};
use crate::options::{Purpose, RedisOptions};

/// A cache that takes longer is of no use.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Copies of done records in Redis or Valkey, shared between instances.
///
/// The server may evict, and needs no persistence. While it is down, calls fail at once and the connection is
/// tried again in the background. Clones share their connections.
#[derive(Clone, derive_more::Debug)]
#[debug("RedisCache({})", servers.options())]
pub struct RedisCache {
    servers: Arc<Servers>,
}

impl RedisCache {
    /// Opens the cache at a [URL](RedisOptions). It connects on first use, so only a bad URL is an error.
    ///
    /// Cancelling it has no effect on the server.
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        Self::open_with(url.parse::<RedisOptions>()?).await
    }

    /// As [`open`](Self::open), from options or from a [`redis::Client`].
    pub async fn open_with(options: impl Into<RedisOptions>) -> Result<Self, StoreError> {
        Ok(Self { servers: Servers::new(options.into(), Purpose::Cache)? })
    }

    async fn send(&self, key: &Key, command: Cmd, channel: Channel) -> Result<Value, StoreError> {
        let call = self.servers.run(vec![self.servers.request(key, command)], channel, Replicas::Ignore);
        let answers = tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(|_| {
            StoreError::uncertain(format!("Redis at {} did not answer in time", self.servers.options()))
        })?;
        match answers?.pop().map_or(Value::Nil, |answer| answer.value) {
            refusal @ Value::ServerError(_) => Err(unexpected(&refusal)),
            value => Ok(value),
        }
    }
}

impl Cache for RedisCache {
    fn get(&self, id: RecordId) -> BoxFuture<'_, Result<Option<Bytes>, StoreError>> {
        Box::pin(async move {
            let key = Key::copy(id);
            match self.send(&key, cmd("GET").arg(key.as_bytes()).take(), Channel::Normal).await? {
                Value::BulkString(copy) => Ok(Some(copy.into())),
                _ => Ok(None),
            }
        })
    }

    fn put(&self, id: RecordId, copy: Bytes, ttl: Duration) -> BoxFuture<'_, Result<(), StoreError>> {
        let millis = ttl.min(FOREVER).as_millis();
        if millis == 0 {
            return self.remove(id);
        }
        Box::pin(async move {
            let key = Key::copy(id);
            let set = cmd("SET").arg(key.as_bytes()).arg(&*copy).arg("PX").arg(millis).take();
            self.send(&key, set, Channel::for_bytes(copy.len())).await.map(drop)
        })
    }

    fn remove(&self, id: RecordId) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            let key = Key::copy(id);
            self.send(&key, cmd("DEL").arg(key.as_bytes()).take(), Channel::Normal).await.map(drop)
        })
    }

    fn is_shared(&self) -> bool {
        true
    }
}
