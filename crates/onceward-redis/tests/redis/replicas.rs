//! A plain URL to a primary that has replicas.

use std::time::Duration;

use onceward::store::{Action, Owner, Reply, Scan, Store, StoreErrorKind, Write};
use onceward_servers::{Redis, Relay, wait_until};

use crate::access::add_documented_user;
use crate::support::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn nothing_is_answered_that_one_of_the_replicas_lacks() {
    let primary = Redis::start();
    let link = Relay::to(&primary.url());
    let _replicas = [primary.port(), link.port()].map(Redis::replica_of);
    primary.wait_for_replicas(2);
    let store = open(&primary.url()).await;
    let [completed, renewed, taken, new] = [(); 4].map(|()| new_id());
    each(&store, &[completed, renewed, taken], claim()).await;
    let version = found(one(&store, taken, Action::Read).await).version();
    let takeover = Action::TakeOver(version, Write { owner: Owner::random(), ..running() });

    // Each has its own connection, so none is held up by the writes of another.
    let all_fail = async |ops: Vec<_>| {
        let calls =
            ops.into_iter().map(async |(id, action)| try_one(&open(&primary.url()).await, id, action).await);
        for outcome in futures_util::future::join_all(calls).await {
            assert_has(&outcome.unwrap_err().to_string(), &["1 of 2 replicas"]);
        }
    };
    link.stall();
    let writes =
        [(new, claim()), (completed, complete()), (renewed, Action::Update(running())), (taken, takeover)];
    all_fail(writes.into()).await;
    // The primary has them, so a retry finds its own claim, and a duplicate finds a result.
    all_fail(vec![(new, claim()), (completed, claim()), (completed, Action::Read)]).await;

    link.mend();
    eventually(async || try_one(&store, new_id(), claim()).await.ok()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_batch_waits_once_and_a_result_is_confirmed_once() {
    let primary = Redis::start();
    let _replica = Redis::replica_of(primary.port());
    primary.wait_for_replicas(1);
    add_documented_user(&primary, &[]);
    let url = primary.url().replace("://", "://onceward:PASSWORD@");
    let store = open(&url).await;
    serves(&store).await;
    order(&primary, &["CONFIG", "RESETSTAT"]);
    let ids: Vec<_> = (0..100).map(|_| new_id()).collect();
    each(&store, &ids, claim()).await;
    each(&store, &ids, complete()).await;
    assert_has(&primary.cli(&["INFO", "commandstats"]), &["cmdstat_wait:calls=2,"]);

    // Another process can't know that the results were confirmed. Newer Redis waits only for a connection's writes.
    tokio::time::sleep(Duration::from_millis(2)).await;
    let other = open(&url).await;
    let before = each(&other, &ids, claim()).await;
    let after = each(&other, &ids, claim()).await;
    assert_has(&primary.cli(&["INFO", "commandstats"]), &["cmdstat_pexpireat:calls=100,"]);
    assert!(before.into_iter().chain(after).all(|reply| found(reply).result == done().result));

    assert!(store.durability().await.unwrap().durable);
    for command in ["wait", "pexpireat"] {
        add_documented_user(&primary, &[&format!("-{command}")]);
        assert_has(&refusal(&url).await, &[command]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_that_a_replica_has_left_takes_nothing_until_its_operator_says_so() {
    let primary = Redis::start();
    let [promoted, _other] = [primary.port(); 2].map(Redis::replica_of);
    primary.wait_for_replicas(2);
    let running = open(&primary.url()).await;
    let done = serves(&running).await;
    order(&promoted, &["REPLICAOF", "NO", "ONE"]);
    try_one(&running, new_id(), claim()).await.unwrap_err();

    let started_since = open(&primary.url()).await;
    for store in [&running, &started_since] {
        let id = new_id();
        let error = try_one(store, id, claim()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::NotApplied);
        assert_has(&error.to_string(), &["1 of 2 replicas", "SET onceward:replicas 1"]);
        assert_eq!(primary.cli(&["EXISTS", &key(id)]), "0");
        store.check_fitness().await.unwrap_err();
        assert!(list(store, Scan::default()).await.contains_key(&done));
    }
    serves(&open(&format!("{}?volatile=true", primary.url())).await).await;

    order(&primary, &["SET", "onceward:replicas", "one"]);
    assert_has(&refusal(&primary.url()).await, &["no number in onceward:replicas"]);
    order(&primary, &["SET", "onceward:replicas", "1"]);
    for store in [&running, &started_since] {
        serves(store).await;
        store.check_fitness().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_that_restarts_from_an_older_snapshot_is_refused() {
    let primary = Redis::start_with(&["--appendonly", "no"]);
    let _replica = Redis::replica_of(primary.port());
    primary.wait_for_replicas(1);
    let store = open(&primary.url()).await;
    serves(&store).await;
    order(&primary, &["SAVE"]);
    let lost = serves(&store).await;
    primary.kill();
    primary.restart();
    primary.wait_for_replicas(1);

    let refusal = async || {
        try_one(&store, lost, claim()).await.unwrap_err();
        store.check_fitness().await.err().filter(|error| error.kind() == StoreErrorKind::Setup)
    };
    assert_has(&eventually(refusal).await.to_string(), &["has restarted", "restart this process"]);
    serves(&open(&primary.url()).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_promoted_replica_is_accepted_under_the_name_of_a_primary_that_did_not_sync() {
    let primary = Redis::start_with(&["--appendonly", "no"]);
    let replica = Redis::replica_of(primary.port());
    primary.wait_for_replicas(1);
    let store = open(&primary.url()).await;
    let done = serves(&store).await;
    order(&replica, &["REPLICAOF", "NO", "ONE"]);
    primary.kill();
    primary.restart();
    order(&primary, &["REPLICAOF", "127.0.0.1", &replica.port().to_string()]);
    replica.wait_for_replicas(1);
    order(&replica, &["FAILOVER"]);
    let reply = eventually(async || try_one(&store, done, claim()).await.ok()).await;
    assert!(found(reply).result.is_some());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_joins_is_waited_for_and_a_backup_is_not() {
    let primary = Redis::start();
    let folder = tempfile::tempdir().unwrap();
    primary.cli(&["--rdb", folder.path().join("backup").to_str().unwrap()]);
    primary.wait_for_replicas(0);
    let store = open(&primary.url()).await;
    serves(&store).await;

    let replica = Redis::replica_of(primary.port());
    let is_counted = async || {
        let reply = try_one(&store, new_id(), claim()).await.ok();
        reply.filter(|_| primary.cli(&["GET", "onceward:replicas"]) == "1")
    };
    assert_eq!(eventually(is_counted).await, Reply::Applied);
    replica.kill();
    wait_until("the replica is missed", || primary.cli(&["INFO"]).contains("connected_slaves:0"));
    try_one(&store, new_id(), claim()).await.unwrap_err();
}
