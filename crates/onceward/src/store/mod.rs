//! The contract between the engine and a store.
//!
//! A store offers atomic conditional writes on records that it does not look into, and holds no policy. The
//! documentation of [`Action`] is the contract; `onceward-testkit` tests each rule of it.

mod bounds;
mod cache;
mod contract;
mod memory;
mod memory_cache;
mod op;
mod record;
mod transaction;

pub use self::cache::Cache;
pub use self::contract::{Capacity, Durability, Page, Scan, Store};
pub use self::memory::MemoryStore;
pub use self::memory_cache::MemoryCache;
pub use self::op::{Action, Effect, Op, Reply, Write};
pub use self::record::{Owner, Record, Stamp, Version};
pub use self::transaction::{Database, Rivals, Savepoint, Transaction};
pub use crate::base::{BoxFuture, Bytes, FOREVER, StoreError, StoreErrorKind};
pub use crate::format::RecordId;
