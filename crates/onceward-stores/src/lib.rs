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

const LEFT_OUT: &str =
    match cfg!(all(feature = "sqlite", feature = "postgres", feature = "mysql", feature = "redis")) {
        true => "",
        false => ", or its feature of onceward-stores is off",
    };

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
    /// Picks the family whose crate accepts the URL's scheme. The error shows no more of the URL than that.
    pub fn of(url: &str) -> Result<Self, StoreError> {
        let problem = match url.trim().split_once(':') {
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("memory") => return Ok(Self::Memory),
            #[cfg(any(feature = "sqlite", feature = "postgres", feature = "mysql"))]
            _ if onceward_sql::SqlStore::accepts(url) => return Ok(Self::Sql),
            #[cfg(feature = "redis")]
            _ if onceward_redis::RedisOptions::accepts(url) => return Ok(Self::Redis),
            Some((scheme, _)) if url.contains("://") => {
                format!("the scheme {:.20?} is not known{LEFT_OUT}", scheme.to_ascii_lowercase())
            }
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
        kind => Err(StoreError::setup(format!("this program was built without {kind:?} stores"))),
    }
}

/// Opens a cache from `memory://` or a Redis URL. It does not wait for the server.
pub async fn open_cache(url: &str) -> Result<Arc<dyn Cache>, StoreError> {
    let url = url.trim();
    match Kind::of(url) {
        Ok(Kind::Memory) => Ok(Arc::new(MemoryCache::from_url(url)?)),
        #[cfg(feature = "redis")]
        Ok(Kind::Redis) => Ok(Arc::new(onceward_redis::RedisCache::open(url).await?)),
        _ if cfg!(feature = "redis") => Err(StoreError::setup("a cache is memory:// or a Redis URL")),
        _ => {
            Err(StoreError::setup("a cache is memory://; for Redis, turn on that feature of onceward-stores"))
        }
    }
}
