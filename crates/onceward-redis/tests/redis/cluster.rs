use onceward::store::{Action, RecordId, Reply, Scan, Store, StoreErrorKind};
use onceward_redis::redis::Client;
use onceward_redis::{RedisOptions, RedisStore};
use onceward_servers::{Redis, RedisCluster, free_port, wait_until};

use crate::access::add_documented_user;
use crate::support::*;

fn slot(id: RecordId) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key(id).as_bytes()) % 16384
}

fn id_in(wanted: u16) -> RecordId {
    std::iter::repeat_with(new_id).find(|id| slot(*id) == wanted).unwrap()
}

fn begin_move(slot: &str, from: &Redis, to: &Redis) {
    order(to, &["CLUSTER", "SETSLOT", slot, "IMPORTING", &from.cli(&["CLUSTER", "MYID"])]);
    order(from, &["CLUSTER", "SETSLOT", slot, "MIGRATING", &to.cli(&["CLUSTER", "MYID"])]);
}

fn move_key(id: RecordId, from: &Redis, to: &Redis) {
    order(from, &["MIGRATE", "127.0.0.1", &to.port().to_string(), &key(id), "0", "60000"]);
}

fn end_move(slot: &str, from: &Redis, to: &Redis, third: &Redis) {
    for node in [to, from, third] {
        order(node, &["CLUSTER", "SETSLOT", slot, "NODE", &to.cli(&["CLUSTER", "MYID"])]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_primary_is_checked_and_used_from_one_address() {
    let cluster = RedisCluster::start();
    let nodes = cluster.nodes();
    let url = format!("redis+cluster://127.0.0.1:{},{}", free_port(), nodes[0].address());
    let ids: Vec<_> = (0..200).map(|_| new_id()).collect();
    assert_eq!(each(&open(&url).await, &ids, claim()).await, vec![Reply::Applied; ids.len()]);
    for node in nodes {
        assert_ne!(node.cli(&["DBSIZE"]), "0");
        assert!(!node.cli(&["INFO", "errorstats"]).contains("MOVED"));
    }
    crate::cache::caches(&url).await;
    let own = RedisOptions::cluster([Client::open(nodes[1].url()).unwrap()]);
    let running = RedisStore::open_with(own).await.unwrap();
    serves(&running).await;

    assert_has(&refusal(&nodes[0].url()).await, &["redis+cluster://"]);
    order(&nodes[2], &["CONFIG", "SET", "appendonly", "no"]);
    assert_has(&refusal(&url).await, &[&nodes[2].address(), "appendonly yes"]);
    order(&nodes[1], &["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "volatile-lru"]);
    order(&nodes[2], &["CONFIG", "SET", "appendonly", "yes"]);
    assert_has(&refusal(&url).await, &[&nodes[1].address(), "noeviction"]);
    assert_has(&running.check_fitness().await.unwrap_err().to_string(), &[&nodes[1].address(), "noeviction"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_moving_slot_fails_no_call_and_hides_no_record() {
    let cluster = RedisCluster::start();
    let [to, third, from] = cluster.nodes() else { unreachable!() };
    cluster.nodes().iter().for_each(|node| add_documented_user(node, &[]));
    let store = open(&cluster.url().replace("://", "://onceward:PASSWORD@")).await;
    let ids @ [stays, moves, new] = [(); 3].map(|()| id_in(16000));
    each(&store, &[stays, moves], claim()).await;
    let scan = Scan { limit: 100, ..Scan::default() };
    let passed = store.scan(&scan).await.unwrap();
    assert!(passed.records.is_empty());

    begin_move("16000", from, to);
    move_key(moves, from, to);
    let replies = each(&store, &ids, claim()).await;
    assert!(matches!(replies[..], [Reply::Found(_), Reply::Found(_), Reply::Applied]), "{replies:?}");
    assert_eq!(each(&store, &[stays, moves], complete()).await, [Reply::Applied, Reply::Applied]);
    let version = found(one(&store, stays, claim()).await).version();
    let midway = list(&store, Scan { cursor: passed.next.clone(), ..scan.clone() }).await;
    assert!(midway.contains_key(&stays) && midway.contains_key(&moves));

    move_key(stays, from, to);
    end_move("16000", from, to, third);
    assert_eq!(one(&store, new, complete()).await, Reply::Applied);
    assert_eq!(list(&store, Scan { cursor: passed.next, ..scan }).await.len(), 3);
    assert_eq!(one(&store, stays, Action::TakeOver(version, done())).await, Reply::Applied);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_confirms_each_write_and_is_followed_when_it_takes_over() {
    let (cluster, bus) = (RedisCluster::start(), free_port().to_string());
    let old = &cluster.nodes()[0];
    let store = open(&format!("redis+cluster://{}", old.address())).await;
    let id = id_in(1);
    one(&store, id, claim()).await;

    let replica = Redis::start_with(&["--cluster-enabled", "yes", "--cluster-port", &bus]);
    for node in cluster.nodes() {
        order(node, &["CLUSTER", "MEET", "127.0.0.1", &replica.port().to_string(), &bus]);
    }
    wait_until("it knows the slots", || replica.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
    let old_id = old.cli(&["CLUSTER", "MYID"]);
    wait_until("the replica follows", || replica.cli(&["CLUSTER", "REPLICATE", &old_id]) == "OK");
    wait_until("the replica is in step", || replica.cli(&["INFO"]).contains("master_link_status:up"));
    eventually(async || try_one(&store, id_in(1), claim()).await.ok()).await;
    wait_until("the cluster lists the replica", || {
        old.cli(&["CLUSTER", "SLOTS"]).contains(&replica.cli(&["CLUSTER", "MYID"]))
    });

    // It is now neither connected nor agreed to be down, as when it is elected on the far side of a partition.
    order(old, &["ACL", "SETUSER", "default", "-psync", "-sync"]);
    old.cli(&["CLIENT", "KILL", "TYPE", "replica"]);
    let started_since = open(&format!("redis+cluster://{}", old.address())).await;
    assert_has(
        &try_one(&started_since, id_in(1), claim()).await.unwrap_err().to_string(),
        &["0 of 1 replicas"],
    );
    assert_eq!(one(&started_since, id_in(16000), claim()).await, Reply::Applied);

    old.kill();
    let unsent = async || {
        Some(try_one(&store, id, complete()).await.unwrap_err().kind())
            .filter(|kind| *kind == StoreErrorKind::NotApplied)
    };
    eventually(unsent).await;

    order(&replica, &["CLUSTER", "FAILOVER", "TAKEOVER"]);
    assert_eq!(eventually(async || try_one(&store, id, complete()).await.ok()).await, Reply::Applied);
}
