use onceward::store::{RecordId, Reply};
use onceward_redis::redis::{Client, RedisConnectionInfo};
use onceward_redis::{RedisOptions, RedisStore};
use onceward_servers::{Redis, RedisSentinel, wait_until};

use crate::support::*;

/// A running record that the replica has too.
async fn replicated_claim(store: &RedisStore, replica: &Redis) -> RecordId {
    let id = new_id();
    assert_eq!(one(store, id, claim()).await, Reply::Applied);
    wait_until("the claim is replicated", || replica.cli(&["EXISTS", &key(id)]) == "1");
    id
}

async fn completes(store: &RedisStore, id: RecordId) {
    found(eventually(async || try_one(store, id, claim()).await.ok()).await);
    assert_eq!(one(store, id, complete()).await, Reply::Applied);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_is_completed_after_its_primary_crashed() {
    let group = RedisSentinel::start();
    let store = open(&group.url()).await;
    let id = replicated_claim(&store, group.replica()).await;
    group.fail_over();
    completes(&store, id).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_primary_is_left_for_its_successor() {
    let group = RedisSentinel::start();
    let store = open(&group.url()).await;
    let id = replicated_claim(&store, group.replica()).await;
    order(group.primary(), &["CLIENT", "PAUSE", "600000", "ALL"]);
    completes(&store, id).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_deposed_primary_is_left_while_it_still_takes_writes() {
    let group = RedisSentinel::start();
    let (old, new) = (group.primary(), group.replica());
    let store = open(&group.url()).await;
    // The sentinels can now neither demote it nor close its connections.
    order(old, &["ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client|kill"]);
    let failover = ["SENTINEL", "FAILOVER", RedisSentinel::SERVICE];
    wait_until("the failover begins", || group.sentinels()[2].cli(&failover) == "OK");
    wait_until("the replica is promoted", || new.cli(&["INFO"]).contains("role:master"));

    let lands_on_the_new = async || {
        let id = new_id();
        try_one(&store, id, claim()).await.ok().filter(|_| new.cli(&["EXISTS", &key(id)]) == "1")
    };
    eventually(lands_on_the_new).await;
    assert_has(&old.cli(&["INFO", "replication"]), &["role:master"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_sentinel_is_enough_to_open_and_none_to_go_on() {
    let group = RedisSentinel::start();
    let [first, second, third] = group.sentinels() else { unreachable!() };
    assert_has(&refusal(&first.url()).await, &["is a sentinel"]);
    assert_has(&refusal(&format!("{}-typo", group.url())).await, &["knows no service", "-typo"]);
    crate::cache::caches(&group.url()).await;

    first.kill();
    second.kill();
    let clients = [first, second, third].map(|sentinel| Client::open(sentinel.url()).unwrap());
    let own = RedisOptions::sentinel(clients, RedisSentinel::SERVICE, RedisConnectionInfo::default());
    let store = RedisStore::open_with(own).await.unwrap();
    third.kill();
    serves(&store).await;
}
