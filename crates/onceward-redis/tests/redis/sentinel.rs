use std::time::Duration;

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
    wait_until("the replica is promoted", || group.primary().port() == new.port());

    let lands_on_the_new = async || {
        let id = new_id();
        try_one(&store, id, claim()).await.ok().filter(|_| new.cli(&["EXISTS", &key(id)]) == "1")
    };
    eventually(lands_on_the_new).await;
    assert_has(&old.cli(&["INFO", "replication"]), &["role:master"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_connection_needs_one_sentinel_and_a_working_one_needs_none() {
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

    // A server that has closed its connections may have restarted and been deposed, and would take writes.
    group.nodes()[0].cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    tokio::time::sleep(Duration::from_millis(50)).await;
    try_one(&store, new_id(), claim()).await.unwrap_err();
    third.restart();
    serves(&store).await;
}
