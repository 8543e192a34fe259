//! The contract of a response cache.

use std::time::Duration;

use crate::base::{BoxFuture, Bytes, StoreError};
use crate::format::RecordId;

/// Holds copies of done records in front of a store. It may forget anything at any time.
///
/// The engine checks each copy and gives up on a slow call, so a broken cache costs speed and nothing else.
#[auto_impl::auto_impl(Arc)]
pub trait Cache: Send + Sync + 'static {
    /// The copy of this record, if there is one.
    fn get(&self, id: RecordId) -> BoxFuture<'_, Result<Option<Bytes>, StoreError>>;

    /// Keeps a copy for `ttl` at most.
    fn put(&self, id: RecordId, copy: Bytes, ttl: Duration) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Drops the copy of this record.
    fn remove(&self, id: RecordId) -> BoxFuture<'_, Result<(), StoreError>>;

    /// Whether other processes can see it. Such a cache needs a namespace of the application's own, because two
    /// applications with separate stores would otherwise replay each other's results.
    fn is_shared(&self) -> bool;
}
