use std::time::Duration;

use onceward::store::{Action, Reply, Scan, Store, StoreErrorKind};
use onceward_servers::{Redis, Relay};

use crate::support::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_script_flush_fails_no_call() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    serves(&store).await;
    order(&server, &["SCRIPT", "FLUSH"]);
    serves(&store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn records_and_service_outlive_a_restart() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let (finished, held) = (serves(&store).await, new_id());
    one(&store, held, claim()).await;
    let generation = store.generation();
    let before = found(one(&store, held, Action::Read).await).version();
    store.check_fitness().await.unwrap();
    assert_eq!(store.generation(), generation);

    server.kill();
    let unsent = async || {
        Some(try_one(&store, new_id(), claim()).await.unwrap_err().kind())
            .filter(|kind| *kind == StoreErrorKind::NotApplied)
    };
    eventually(unsent).await;
    server.restart();

    assert_eq!(found(one(&store, finished, claim()).await).result, done().result);
    assert_ne!(store.generation(), generation);
    assert_eq!(found(one(&store, held, claim()).await).version(), before);
    assert_eq!(one(&store, held, complete()).await, Reply::Applied);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_connection_closed_while_idle_fails_no_call() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    server.cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    // The socket is closed already. Any wait lets this runtime's one thread notice.
    tokio::time::sleep(Duration::from_millis(50)).await;
    serves(&store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lost_reply_is_uncertain_and_is_not_sent_again() {
    let relay = Relay::to(&Redis::shared().url());
    let (store, id) = (open(&relay.url()).await, new_id());
    serves(&store).await;
    for (action, result) in [(claim(), None), (complete(), done().result)] {
        relay.drop_reply_to(key(id).as_bytes());
        assert_eq!(try_one(&store, id, action).await.unwrap_err().kind(), StoreErrorKind::Uncertain);
        assert_eq!(found(one(&store, id, Action::Read).await).result, result);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_dropped_call_leaves_its_silent_connection_behind() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let id = serves(&store).await;
    store.durability().await.unwrap();
    order(&server, &["CLIENT", "PAUSE", "600000", "WRITE"]);
    let call = tokio::time::timeout(Duration::from_millis(200), try_one(&store, new_id(), claim()));
    call.await.unwrap_err();
    order(&server, &["CONFIG", "RESETSTAT"]);
    order(&server, &["CLIENT", "UNPAUSE"]);

    assert_eq!(found(one(&store, id, claim()).await).result, done().result);
    store.durability().await.unwrap();
    // Two are those of `redis-cli`. The idle connection was replaced as well.
    assert_has(&server.cli(&["INFO", "stats"]), &["total_connections_received:4\r"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn service_resumes_after_a_black_hole() {
    let relay = Relay::to(&Redis::shared().url());
    let store = open(&relay.url()).await;
    relay.stall();
    tokio::time::timeout(Duration::from_millis(200), try_one(&store, new_id(), claim())).await.unwrap_err();
    assert_eq!(try_one(&store, new_id(), claim()).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
    relay.mend();
    serves(&store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_that_became_a_replica_is_left_until_it_is_promoted() {
    let (server, other) = (Redis::start(), Redis::start());
    let store = open(&server.url()).await;
    order(&server, &["REPLICAOF", "127.0.0.1", &other.port().to_string()]);
    assert_has(&try_one(&store, new_id(), claim()).await.unwrap_err().to_string(), &["is a replica"]);
    eventually(async || (server.cli(&["REPLICAOF", "NO", "ONE"]) == "OK").then_some(())).await;
    serves(&store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_scan_misses_nothing_across_a_restart() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    let ids: Vec<_> = (0..300).map(|_| new_id()).collect();
    each(&store, &ids, claim()).await;
    let scan = Scan { limit: 150, ..Scan::default() };
    let first = store.scan(&scan).await.unwrap();
    server.restart();
    eventually(async || store.durability().await.ok()).await;
    let mut listed = list(&store, Scan { cursor: first.next, ..scan }).await;
    listed.extend(first.records);
    assert_eq!(listed.len(), ids.len());
}
