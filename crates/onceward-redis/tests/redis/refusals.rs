use onceward::store::{Store, StoreErrorKind};
use onceward_redis::RedisStore;
use onceward_servers::{Redis, Relay};

use crate::support::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_may_evict_is_refused_also_where_config_is_disabled() {
    for policy in ["allkeys-lru", "volatile-ttl"] {
        let server = Redis::start_with(&[
            "--maxmemory",
            "1gb",
            "--maxmemory-policy",
            policy,
            "--rename-command",
            "CONFIG",
            "",
        ]);
        assert_has(&refusal(&server.url()).await, &[policy, "noeviction", "volatile=true"]);
        let store = open(&format!("{}?volatile=true", server.url())).await;
        serves(&store).await;
        assert_has(&store.durability().await.unwrap().detail, &["may evict", "CONFIG GET does not show"]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn eviction_needs_both_a_limit_and_a_policy() {
    for arguments in [["--maxmemory", "1gb"], ["--maxmemory-policy", "allkeys-lru"]] {
        serves(&open(&Redis::start_with(&arguments).url()).await).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_has_begun_to_evict_is_refused_at_the_next_connection() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    order(&server, &["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"]);
    server.cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    let refused = async || {
        try_one(&store, new_id(), claim()).await.err().filter(|error| error.to_string().contains("may evict"))
    };
    assert_eq!(eventually(refused).await.kind(), StoreErrorKind::NotApplied);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_needs_an_append_only_file_or_a_replica() {
    let server = Redis::start_with(&["--appendonly", "no"]);
    assert_has(&refusal(&server.url()).await, &["appendonly yes", "volatile=true"]);
    serves(&open(&format!("{}?volatile=true", server.url())).await).await;

    let replica = Redis::replica_of(server.port());
    server.wait_for_replicas(1);
    let durability = open(&server.url()).await.durability().await.unwrap();
    assert!(!durability.durable);
    assert_has(&durability.detail, &["appendonly no", "failover"]);
    assert_has(&refusal(&replica.url()).await, &["is a replica"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_is_set_to_forget_while_running_is_unfit_until_that_is_undone() {
    let server = Redis::start_with(&["--maxmemory", "1gb"]);
    let (store, volatile) =
        (open(&server.url()).await, open(&format!("{}?volatile=true", server.url())).await);
    assert!(volatile.is_volatile() && !store.is_volatile());
    for (setting, bad, good) in [
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("maxmemory-policy", "volatile-lru", "noeviction"),
        ("appendonly", "no", "yes"),
    ] {
        assert!(store.durability().await.unwrap().durable);
        order(&server, &["CONFIG", "SET", setting, bad]);
        let unfit = store.check_fitness().await.unwrap_err();
        assert_eq!(unfit.kind(), StoreErrorKind::Setup);
        assert_has(&unfit.to_string(), &[&format!("{setting} {bad}"), good, "volatile=true"]);
        assert_eq!(refusal(&server.url()).await, unfit.to_string());
        volatile.check_fitness().await.unwrap();
        assert!(!volatile.durability().await.unwrap().durable);
        order(&server, &["CONFIG", "SET", setting, good]);
        store.check_fitness().await.unwrap();
    }
    server.kill();
    assert_ne!(store.check_fitness().await.unwrap_err().kind(), StoreErrorKind::Setup);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn opening_gives_up_on_a_server_that_is_silent_or_down() {
    let relay = Relay::to(&Redis::shared().url());
    for fault in [Relay::stall, Relay::cut] {
        fault(&relay);
        let error = RedisStore::open(&relay.url()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::NotApplied);
        assert_has(&error.to_string(), &["can't connect", &relay.port().to_string()]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_plain_server_is_taken_for_neither_a_cluster_nor_a_sentinel() {
    let address = Redis::shared().address();
    assert_has(
        &refusal(&format!("redis+cluster://{address}")).await,
        &["did not answer as a node of a cluster"],
    );
    assert_has(
        &refusal(&format!("redis+sentinel://{address}/main")).await,
        &["did not answer as a sentinel"],
    );
}
