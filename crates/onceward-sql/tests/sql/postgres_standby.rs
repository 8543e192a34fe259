//! PostgreSQL with standbys.

use std::slice::from_ref;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::store::{Op, Reply, Store, StoreError, StoreErrorKind};
use onceward_servers::{PgBouncer, Postgres, PostgresPair, Relay, wait_until};
use onceward_sql::PostgresStore;
use parking_lot::Mutex;
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::{sleep, timeout};

use crate::fixture::*;

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

fn waiting(server: &Postgres) -> usize {
    server.admin(&format!("SELECT count(*) {WAITING}")).parse().unwrap()
}

/// Names a standby that never comes, and returns once commits wait for it.
fn lose_standby(server: &Postgres) {
    server.set("synchronous_standby_names", "away");
    // Backends learn of it from the checkpointer, which reads its settings before it takes a request.
    server.admin("CHECKPOINT");
}

/// Sends a write, and returns once its commit waits for the standby.
fn stuck(server: &Postgres, store: &PostgresStore, op: &Op) -> JoinHandle<Result<Vec<Reply>, StoreError>> {
    let (store, op) = (store.clone(), op.clone());
    let call = tokio::spawn(async move { store.apply(&[op]).await });
    wait_until("the commit waits", || call.is_finished() || waiting(server) == 1);
    assert!(!call.is_finished(), "it did not wait for the standby");
    call
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn calls_that_give_up_on_the_standby_leave_no_backend_waiting() {
    let server = Postgres::start();
    let (direct, pooler) = (server.new_database(), PgBouncer::start(&server));
    for url in [direct.clone(), pooler.url(&direct)] {
        let (store, done) = (PostgresStore::open(&url).await.unwrap(), mark(new_id()));
        store.apply(from_ref(&done)).await.unwrap();
        lose_standby(&server);
        let call = stuck(&server, &store, &claim());
        call.abort();
        for _ in 0..2 {
            let calls = [(); 12]
                .map(|()| async { timeout(Duration::from_millis(400), store.apply(&[claim()])).await });
            assert!(join_all(calls).await.iter().all(|outcome| !matches!(outcome, Ok(Ok(_)))));
            assert!(waiting(&server) <= 8);
        }
        wait_until("no backend waits", || waiting(&server) == 0);
        assert!(is_done(&store.apply(&[duplicate(&done)]).await.unwrap()[0]));

        server.set("synchronous_standby_names", "");
        assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn commits_that_cannot_be_cancelled_count_against_the_limit() {
    // With this setting, the store can't find its backends.
    let server = Postgres::start_with(&["-c", "track_activities=off"]);
    let store = PostgresStore::open(&server.new_database()).await.unwrap();
    lose_standby(&server);
    let give_up =
        || async { timeout(Duration::from_millis(200), store.apply(&[claim()])).await.unwrap_err() };
    let crowd = || join_all([(); 12].map(|()| give_up()));
    let calls = [(); 7].map(|()| {
        let store = store.clone();
        tokio::spawn(async move { store.apply(&[claim()]).await })
    });
    wait_until("every connection waits", || waiting(&server) == calls.len());
    calls.iter().for_each(JoinHandle::abort);
    for _ in 0..3 {
        crowd().await;
    }
    assert_eq!(waiting(&server), calls.len());
    server.set("synchronous_standby_names", "");
    assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_write_that_the_standby_has_not_confirmed_is_never_reported_as_made() {
    let server = Postgres::start_with(&["-c", "client_min_messages=error"]);
    let (store, op) = (PostgresStore::open(&server.new_database()).await.unwrap(), claim());
    lose_standby(&server);
    // Each second copy finds the first, which the cancellation made visible.
    for op in [op.clone(), op.clone(), completion(&op), completion(&op)] {
        let call = stuck(&server, &store, &op);
        server.admin(&format!("SELECT pg_cancel_backend(pid) {WAITING}"));
        let error = call.await.unwrap().unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Uncertain);
        assert!(error.to_string().contains("standby"), "{error}");
    }
    let call = stuck(&server, &store, &op);
    server.set("synchronous_standby_names", "");
    assert!(is_done(&call.await.unwrap().unwrap()[0]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL"]
async fn a_store_follows_a_promotion_and_loses_no_confirmed_write() {
    let pair = PostgresPair::start();
    let (store, confirmed) = (PostgresStore::open(&pair.url()).await.unwrap(), Mutex::new(Vec::new()));
    let writes = async {
        loop {
            let op = mark(new_id());
            match timeout(Duration::from_secs(3), store.apply(from_ref(&op))).await {
                Ok(Ok(replies)) if replies == [Reply::Applied] => confirmed.lock().push(op),
                _ => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let more_are_confirmed = || {
        let goal = confirmed.lock().len() + 20;
        wait_until("more writes are confirmed", || confirmed.lock().len() >= goal);
    };
    let faults = || {
        for is_last in [false, true] {
            more_are_confirmed();
            let generation = store.generation();
            pair.promote();
            more_are_confirmed();
            assert_ne!(store.generation(), generation);
            assert_eq!(store.connect_options().get_port(), pair.primary().port());
            if !is_last {
                pair.rejoin();
            }
        }
    };
    let runtime = tokio::runtime::Handle::current();
    block_in_place(|| {
        std::thread::scope(|scope| {
            let faults = scope.spawn(faults);
            let ended = async {
                while !faults.is_finished() {
                    sleep(Duration::from_millis(20)).await;
                }
            };
            runtime.block_on(async {
                tokio::select! {
                    () = writes => {}
                    () = ended => {}
                }
            });
        });
    });
    let retries: Vec<_> = confirmed.lock().iter().map(duplicate).collect();
    for batch in retries.chunks(256) {
        assert!(store.apply(batch).await.unwrap().iter().all(is_done));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_silent_host_does_not_hold_up_the_next() {
    let (server, op) = (Postgres::shared(), claim());
    let url = server.new_database();
    let silent = Relay::to(&url);
    silent.stall();
    let both = url.replace("@127", &format!("@127.0.0.1:{},127", silent.port()));
    // This limit is longer than the one on opening.
    let store = PostgresStore::open(&format!("{both}?connect_timeout=60")).await.unwrap();
    assert_eq!(store.apply(&[op]).await.unwrap(), [Reply::Applied]);

    let error = PostgresStore::open(&format!("{}?connect_timeout=1", silent.url())).await.unwrap_err();
    assert!(error.to_string().contains("no connection within 1s"), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn durability_says_what_a_failover_can_lose() {
    async fn expect(url: &str, durable: bool, words: &str) {
        let found = PostgresStore::open(url).await.unwrap().durability().await.unwrap();
        assert!(found.durable == durable && found.detail.contains(words), "{found:?}");
    }
    let primary = Postgres::start();
    let url = primary.new_database();
    expect(&url, true, "no standby").await;
    primary
        .sql(&url, "CREATE ROLE app LOGIN PASSWORD 'x'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO app");
    let has = |state: &str| {
        let query = format!("SELECT count(*) FROM pg_stat_replication WHERE sync_state = '{state}'");
        wait_until("the standby is there", || primary.admin(&query) == "1");
    };

    let standby = primary.start_standby();
    has("async");
    expect(&url, false, "standbys are asynchronous").await;
    expect(&format!("{url}?user=app&password=x"), false, "standbys are asynchronous").await;

    let on_standby = url.replace(&format!(":{}/", primary.port()), &format!(":{}/", standby.port()));
    expect(&on_standby, false, "read-only standby").await;
    let error = PostgresStore::open(&on_standby).await.unwrap().apply(&[claim()]).await.unwrap_err();
    assert!(error.kind() == StoreErrorKind::NotApplied && error.to_string().contains("read-only"), "{error}");
    PostgresStore::open(&format!("{on_standby}?target_session_attrs=read-write")).await.unwrap_err();
    let standby_first = on_standby.replace("/test", &format!(",127.0.0.1:{}/test", primary.port()));
    let store = PostgresStore::open(&standby_first).await.unwrap();
    assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);

    primary.set("synchronous_standby_names", "*");
    has("sync");
    expect(&url, true, "commits wait").await;
    expect(&format!("{url}?options[synchronous_commit]=local"), false, "synchronous_commit=local").await;
    expect(&format!("{url}?options[synchronous_commit]=off"), true, "turns on").await;
    primary.set("fsync", "off");
    expect(&url, false, "can lose any record").await;
}
