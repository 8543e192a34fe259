use std::time::Duration;

use futures_util::future::join_all;
use onceward::store::{Action, RecordId, Reply, Store, StoreErrorKind};
use onceward_redis::redis::{Client, RedisConnectionInfo};
use onceward_redis::{RedisOptions, RedisStore};
use onceward_servers::{Redis, RedisSentinel, wait_until};

use crate::support::*;

/// A running record that the replica has too.
async fn replicated_claim(store: &RedisStore, replica: &Redis) -> RecordId {
    let id = new_id();
    assert_eq!(one(store, id, claim()).await, Reply::Applied);
    assert_eq!(replica.cli(&["EXISTS", &key(id)]), "1");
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

    // With no replica, its own files are all that there is.
    order(group.primary(), &["CONFIG", "SET", "appendfsync", "everysec"]);
    assert_eq!(store.check_fitness().await.unwrap_err().kind(), StoreErrorKind::Setup);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_planned_failover_loses_no_claim_of_a_running_or_a_starting_process() {
    let group = RedisSentinel::start();
    let (url, new) = (group.url(), group.replica());
    let (running, mut won) = (open(&url).await, Vec::new());
    serves(&running).await;
    group.begin_switchover();
    let mut won_since = 0;
    while won_since < 20 {
        let is_over = group.primary().port() == new.port();
        let attempt = async || {
            let starting = RedisStore::open(&url).await.ok();
            let claims = starting.iter().chain([&running]).map(async |store| {
                let id = new_id();
                try_one(store, id, claim()).await.ok().map(|_| id)
            });
            Some(Vec::from_iter(join_all(claims).await.into_iter().flatten())).filter(|ids| !ids.is_empty())
        };
        won.extend(eventually(attempt).await);
        won_since += usize::from(is_over);
    }
    for reply in eventually(async || try_each(&running, &won, Action::Read).await.ok()).await {
        found(reply);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_is_up_and_not_connected_stops_its_primary() {
    let group = RedisSentinel::start();
    order(group.primary(), &["ACL", "SETUSER", "default", "-psync", "-sync"]);
    group.primary().cli(&["CLIENT", "KILL", "TYPE", "replica"]);
    let error = try_one(&open(&group.url()).await, new_id(), claim()).await.unwrap_err();
    assert_has(&error.to_string(), &["0 of 1 replicas"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_is_down_is_not_waited_for_and_not_trusted_if_it_is_promoted_before_it_has_caught_up()
{
    let group = RedisSentinel::start();
    let (primary, replica) = (group.primary(), group.replica());
    let store = open(&group.url()).await;
    serves(&store).await;
    replica.kill();
    eventually(async || try_one(&store, new_id(), claim()).await.ok()).await;

    primary.kill();
    replica.restart();
    let unfit = async || {
        store.check_fitness().await.err().filter(|error| error.to_string().contains("lacks records"))
    };
    assert_eq!(eventually(unfit).await.kind(), StoreErrorKind::Setup);
    try_one(&store, new_id(), claim()).await.unwrap_err();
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
    group.begin_switchover();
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
