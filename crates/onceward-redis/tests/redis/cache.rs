use std::time::Duration;

use futures_util::FutureExt;
use onceward::store::{Action, Bytes, Cache, Reply, Scan};
use onceward_redis::RedisCache;
use onceward_servers::{Redis, Relay};

use crate::support::*;

pub(crate) async fn caches(url: &str) {
    let cache = RedisCache::open(url).await.unwrap();
    for size in [0, 1, 10, 100, 1000, 1 << 20] {
        let (id, copy) = (new_id(), Bytes::from(vec![0xff; size]));
        assert_eq!(cache.get(id).await.unwrap(), None);
        cache.put(id, copy.clone(), HOUR).await.unwrap();
        assert_eq!(cache.get(id).await.unwrap(), Some(copy));
        cache.remove(id).await.unwrap();
        assert_eq!(cache.get(id).await.unwrap(), None);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cache_may_use_a_server_that_forgets() {
    let forgetful = ["--appendonly", "no", "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"];
    caches(&Redis::start_with(&forgetful).url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_copy_lives_no_longer_than_its_ttl() {
    let server = Redis::shared();
    let (cache, id) = (RedisCache::open(&server.url()).await.unwrap(), new_id());
    cache.put(id, Bytes::from("copy"), HOUR).await.unwrap();
    let left: u64 = server.cli(&["PTTL", &format!("onceward:c:{id}")]).parse().unwrap();
    assert!((3_000_000..=3_600_000).contains(&left));
    cache.put(id, Bytes::from("copy"), Duration::from_micros(900)).await.unwrap();
    assert_eq!(cache.get(id).await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn copies_and_records_do_not_meet_on_one_server() {
    let url = Redis::shared().url();
    let (cache, store, id) = (RedisCache::open(&url).await.unwrap(), open(&url).await, new_id());
    cache.put(id, Bytes::from("copy"), HOUR).await.unwrap();
    assert!(list(&store, Scan { prefix: id.0.to_vec(), limit: 1000, ..Scan::default() }).await.is_empty());
    assert_eq!(one(&store, id, claim()).await, Reply::Applied);
    assert_eq!(cache.get(id).await.unwrap().unwrap(), "copy");
    cache.remove(id).await.unwrap();
    found(one(&store, id, Action::Read).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cache_that_is_down_opens_fails_without_waiting_and_comes_back() {
    let relay = Relay::to(&Redis::shared().url());
    relay.cut();
    let cache = RedisCache::open(&relay.url()).await.unwrap();
    for fault in [Relay::cut, Relay::stall] {
        fault(&relay);
        cache.get(new_id()).await.unwrap_err();
        eventually(async || cache.get(new_id()).now_or_never()).await.unwrap_err();
        relay.mend();
        assert_eq!(eventually(async || cache.get(new_id()).await.ok()).await, None);
    }
}
