//! PostgreSQL behind PgBouncer in transaction mode.

use futures_util::future::join_all;
use onceward::store::{Database, Reply, Rivals, Scan, Store, Transaction};
use onceward_servers::{PgBouncer, Postgres};
use onceward_sql::PostgresStore;

use crate::fixture::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn stores_that_share_two_backends_keep_to_their_own_tables() {
    let server = Postgres::shared();
    let (direct, pooler) = (server.new_database(), PgBouncer::start_with(server, &["default_pool_size = 2"]));
    let options = ["table=a", "table=a", "table=b&statement-cache-capacity=0", "table=b&pgbouncer=true"];
    let urls = options.map(|option| format!("{}?{option}", pooler.url(&direct)));
    let stores = join_all(urls.iter().map(|url| async { PostgresStore::open(url).await.unwrap() })).await;

    let keys = [(); 100].map(|()| claim());
    let runs = join_all(stores.iter().map(|store| async {
        let mut runs = 0;
        for op in keys.iter().map(duplicate) {
            if store.apply(std::slice::from_ref(&op)).await.unwrap() == [Reply::Applied] {
                runs += 1;
                assert_eq!(store.apply(&[completion(&op)]).await.unwrap(), [Reply::Applied]);
            }
        }
        runs
    }))
    .await;
    assert_eq!([runs[0] + runs[1], runs[2] + runs[3]], [100, 100]);
    assert_eq!(
        server.sql(&direct, "SELECT count(a.result), count(b.result) FROM a FULL JOIN b USING (id)"),
        "100\t100"
    );

    for store in &stores {
        assert_eq!(store.scan(&Scan { limit: 500, ..Scan::default() }).await.unwrap().records.len(), 100);
        assert_eq!(store.sweep(10).await.unwrap(), 0);
        store.check_fitness().await.unwrap();
        assert!(store.durability().await.unwrap().durable);
    }
    let left_behind = "SELECT (SELECT count(*) FROM pg_prepared_statements) \
        + (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name <> 'application_name' \
           AND name NOT LIKE 'transaction%') \
        + (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())";
    assert_eq!(server.sql(&pooler.url(&direct), left_behind), "0");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn transactions_work_behind_a_pooler_without_a_statement_cache() {
    let server = Postgres::shared();
    let (direct, pooler) = (server.new_database(), PgBouncer::start_with(server, &["default_pool_size = 2"]));
    join_all(["a", "b", "c"].map(|table| {
        let url = format!("{}?statement-cache-capacity=0&table={table}", pooler.url(&direct));
        async move {
            let store = PostgresStore::open(&url).await.unwrap();
            let database = store.database(store.pool());
            for op in [(); 20].map(|()| claim()) {
                let mut unit = database.begin().await.unwrap();
                assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
                unit.commit(Some(&completion(&op))).await.unwrap();
                assert!(is_done(&store.apply(&[duplicate(&op)]).await.unwrap()[0]));
            }
        }
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_prepared_statement_that_a_pooler_mixes_up_wins_no_claim() {
    let server = Postgres::shared();
    let (direct, pooler) = (server.new_database(), PgBouncer::start_with(server, &["default_pool_size = 1"]));
    let mut databases = Vec::new();
    for table in ["a", "b"] {
        let store = PostgresStore::open(&format!("{}?table={table}", pooler.url(&direct))).await.unwrap();
        let pool =
            sqlx::pool::PoolOptions::new().max_connections(1).connect_lazy_with(store.connect_options());
        let database = store.database(pool);
        // Each client prepares its statement under the same name, and the backend keeps the last.
        server.sql(&pooler.url(&direct), "DEALLOCATE ALL");
        let mut unit = database.begin().await.unwrap();
        assert_eq!(try_one(&mut unit, &claim(), Rivals::Report).await.unwrap(), Reply::Applied);
        unit.rollback().await.unwrap();
        databases.push(database);
    }
    let mut unit = databases[0].begin().await.unwrap();
    let error = try_one(&mut unit, &claim(), Rivals::Report).await.unwrap_err();
    assert!(error.to_string().contains("statement-cache-capacity=0"), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_new_server_behind_an_open_connection_changes_the_generation() {
    let server = Postgres::start();
    let pooler = PgBouncer::start(&server);
    let store = PostgresStore::open(&pooler.url(&server.new_database())).await.unwrap();
    store.apply(&[claim()]).await.unwrap();
    let before = store.generation();
    server.restart();
    store.apply(&[claim()]).await.unwrap();
    assert_ne!(store.generation(), before);
}
