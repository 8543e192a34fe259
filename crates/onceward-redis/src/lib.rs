//! Redis and Valkey, 7.0 or later, as a [store](RedisStore) and as a [response cache](RedisCache) for Onceward.
//!
//! ```no_run
//! use onceward_redis::{RedisCache, RedisStore};
//!
//! # async fn open() -> Result<(), onceward::store::StoreError> {
//! let store = RedisStore::open("redis+sentinel://:secret@one:26379,two:26379/payments").await?;
//! let cache = RedisCache::open("rediss://cache.internal").await?;
//! # Ok(()) }
//! ```
//!
//! [`RedisOptions`] lists the URL forms. A record that Redis forgets lets its operation run again, so the store
//! refuses a server that may evict, or that neither syncs every write nor has a replica. Where there are replicas, a
//! write counts only once all of them have it.

mod cache;
mod error;
mod key;
mod net;
mod options;
mod report;
mod script;
mod store;
mod url;

/// The driver whose clients [`RedisOptions`] takes.
pub use redis;

pub use self::cache::RedisCache;
pub use self::options::RedisOptions;
pub use self::store::RedisStore;
