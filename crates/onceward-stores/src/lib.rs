//! Opens any Onceward store or cache from its URL, for programs that let their operator choose.
//!
//! Each kind but `memory://` has a feature, and all are on by default: `sqlite`, `postgres`, `mysql` and `redis`.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), onceward::BoxError> {
//! let engine = onceward::Engine::new(onceward_stores::open("memory://").await?);
//!
//! let refusal = onceward_stores::open("oracle://app:s3cret@db").await.err().map(|error| error.to_string());
//! assert!(refusal.is_some_and(|text| text.contains("\"oracle\"") && !text.contains("s3cret")));
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;

use onceward::store::{Cache, MemoryCache, MemoryStore, Store, StoreError};

/// The family of stores that a URL names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `memory://`.
    Memory,
    /// `sqlite://`, `postgres://` or `mysql://`.
    Sql,
    /// `redis://` and its TLS, Cluster and Sentinel forms.
    Redis,
}

impl Kind {
    /// Tells the family by the scheme. The error shows no more of the URL than that.
    pub fn of(url: &str) -> Result<Self, StoreError> {
        let scheme = url.trim().split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
        let problem = match scheme.as_deref() {
            Some("memory") => return Ok(Self::Memory),
            Some("sqlite" | "postgres" | "postgresql" | "mysql" | "mariadb") => return Ok(Self::Sql),
            Some(scheme)
                if matches!(scheme.split('+').next(), Some("redis" | "rediss" | "valkey" | "valkeys")) =>
            {
                return Ok(Self::Redis);
            }
            Some(scheme) if url.contains("://") => format!("the scheme {scheme:.20?} is not known"),
            _ => "the URL has no scheme".into(),
        };
        Err(StoreError::setup(format!(
            "{problem}; write sqlite://FILE, postgres://, mysql://, redis://, rediss://, redis+cluster://, \
             redis+sentinel:// or memory://"
        )))
    }
}

/// Opens a store, and makes its schema if need be. Cancelling it leaves nothing half-made.
pub async fn open(url: &str) -> Result<Arc<dyn Store>, StoreError> {
    let url = url.trim();
    match Kind::of(url)? {
        Kind::Memory => Ok(Arc::new(MemoryStore::from_url(url)?)),
        #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
        Kind::Sql => Ok(Arc::new(onceward_sql::SqlStore::open(url).await?)),
        #[cfg(feature = "redis")]
        Kind::Redis => Ok(Arc::new(onceward_redis::RedisStore::open(url).await?)),
        #[allow(unreachable_patterns, reason = "that depends on the features")]
        kind => Err(left_out(kind)),
    }
}

/// Opens a cache from `memory://` or a Redis URL. It does not wait for the server.
pub async fn open_cache(url: &str) -> Result<Arc<dyn Cache>, StoreError> {
    let url = url.trim();
    match Kind::of(url) {
        Ok(Kind::Memory) => Ok(Arc::new(MemoryCache::from_url(url)?)),
        #[cfg(feature = "redis")]
        Ok(Kind::Redis) => Ok(Arc::new(onceward_redis::RedisCache::open(url).await?)),
        #[cfg(not(feature = "redis"))]
        Ok(Kind::Redis) => Err(left_out(Kind::Redis)),
        Ok(Kind::Sql) | Err(_) => Err(StoreError::setup("a cache is memory:// or a Redis URL")),
    }
}

fn left_out(kind: Kind) -> StoreError {
    StoreError::setup(format!(
        "this program was built without {kind:?} stores; turn on that feature of onceward-stores"
    ))
}
