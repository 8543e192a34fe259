//! What hosted servers do differently.

use onceward::store::{Action, Bytes, Reply, Scan, Store, Write};
use onceward_servers::Redis;

use crate::support::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_endpoint_whose_scripts_take_one_slot_fails_no_batch() {
    let server = Redis::start_sharded();
    let store = open(&server.url()).await;
    let ids: Vec<_> = (0..100).map(|_| new_id()).collect();
    assert_eq!(each(&store, &ids, claim()).await, vec![Reply::Applied; ids.len()]);
    assert!(each(&store, &ids, claim()).await.into_iter().all(|reply| found(reply).result.is_none()));
    assert_eq!(each(&store, &ids, complete()).await, vec![Reply::Applied; ids.len()]);
    assert_eq!(list(&store, Scan { limit: 100, ..Scan::default() }).await.len(), ids.len());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_database_that_is_sharded_later_fails_one_batch() {
    let server = Redis::start();
    let store = open(&server.url()).await;
    server.shard();
    let ids = [(); 20].map(|()| new_id());
    let read = async || try_each(&store, &ids, Action::Read).await;
    eventually(async || read().await.err().filter(|error| error.to_string().contains("CROSSSLOT"))).await;
    assert_eq!(read().await.unwrap(), vec![Reply::Absent; ids.len()]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_largest_result_is_one_that_the_server_takes() {
    for limit in ["proto-max-bulk-len", "client-query-buffer-limit"] {
        let server = Redis::start_with(&[&format!("--{limit}"), "1mb"]);
        let (store, id) = (open(&server.url()).await, new_id());
        let largest = store.capacity().result_bytes;
        assert!((900_000..1 << 20).contains(&largest), "{largest}");
        one(&store, id, claim()).await;
        let write = Write { result: Some(Bytes::from(vec![1; largest])), ..done() };
        assert_eq!(one(&store, id, Action::Update(write)).await, Reply::Applied);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_operators_word_on_syncing_counts_only_where_the_server_does_not_tell() {
    let silent = Redis::start_with(&["--rename-command", "CONFIG", ""]);
    assert_has(&refusal(&silent.url()).await, &["does not show", "?appendfsync=always"]);
    serves(&open(&format!("{}?appendfsync=always", silent.url())).await).await;

    let everysec = Redis::start_with(&["--appendfsync", "everysec"]);
    assert_has(&refusal(&format!("{}?appendfsync=always", everysec.url())).await, &["appendfsync everysec"]);
}
