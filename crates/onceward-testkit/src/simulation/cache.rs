//! A cache that is slow, fails, damages its copies and keeps them too long.

use std::sync::Arc;
use std::time::Duration;

use onceward::store::{BoxFuture, Bytes, Cache, FOREVER, MemoryCache, RecordId, StoreError};

use super::world::World;

const MAX_DELAY: Duration = Duration::from_millis(150);

pub(super) struct FlakyCache {
    pub(super) world: Arc<World>,
    pub(super) copies: Arc<MemoryCache>,
}

impl FlakyCache {
    async fn delay_or_fail(&self) -> Result<(), StoreError> {
        if !self.world.injects_fault() {
            return Ok(());
        }
        let delay = self.world.rng.lock().skewed_span(MAX_DELAY);
        if delay.is_zero() {
            return Err(StoreError::uncertain("the cache is down (an injected fault)"));
        }
        tokio::time::sleep(delay).await;
        Ok(())
    }
}

impl Cache for FlakyCache {
    fn get(&self, id: RecordId) -> BoxFuture<'_, Result<Option<Bytes>, StoreError>> {
        Box::pin(async move {
            self.delay_or_fail().await?;
            let Some(mut copy) = self.copies.get(id).await?.map(Vec::from) else { return Ok(None) };
            let is_damaged = self.world.injects_fault();
            if is_damaged {
                let at = self.world.rng.lock().below(copy.len());
                copy[at] ^= 1;
            }
            self.world
                .log(format_args!("cache: gives a {} copy", if is_damaged { "damaged" } else { "sound" }));
            Ok(Some(copy.into()))
        })
    }

    fn put(&self, id: RecordId, copy: Bytes, ttl: Duration) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move {
            self.delay_or_fail().await?;
            self.copies.put(id, copy, if self.world.injects_fault() { FOREVER } else { ttl }).await
        })
    }

    fn remove(&self, id: RecordId) -> BoxFuture<'_, Result<(), StoreError>> {
        self.copies.remove(id)
    }

    fn is_shared(&self) -> bool {
        true
    }
}
