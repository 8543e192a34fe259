//! A Galera cluster with an engine on each of its two nodes.

use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use onceward::policy::OnConflict;
use onceward::store::{Action, Database, Op, Reply, Rivals, Store, StoreErrorKind, Transaction};
use onceward::{BoxError, Engine, Error, Policy, Refusal};
use onceward_servers::Galera;
use onceward_sql::MysqlStore;

use crate::fixture::*;

static CLUSTER: LazyLock<Galera> = LazyLock::new(Galera::start);

/// A store on each node. They make their schema at the same time.
async fn stores() -> [MysqlStore; 2] {
    let urls = CLUSTER.new_database();
    CLUSTER.nodes()[0].sql(&urls[0], "CREATE TABLE work (n BIGINT, id BINARY(16) PRIMARY KEY)");
    let (first, second) = tokio::join!(MysqlStore::open(&urls[0]), MysqlStore::open(&urls[1]));
    [first.unwrap(), second.unwrap()]
}

fn insert(n: usize) -> String {
    format!("INSERT INTO work VALUES ({n}, RANDOM_BYTES(16))")
}

async fn count(store: &MysqlStore, what: &str) -> i64 {
    let query = format!("SET wsrep_sync_wait = 1; SELECT count({what}) FROM work");
    MysqlStore::sql(&mut store.pool().acquire().await.unwrap(), query).await.unwrap()
}

fn winners(replies: &[Vec<Reply>]) -> usize {
    replies.iter().filter(|replies| replies[0] == Reply::Applied).count()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB with Galera"]
async fn of_claims_and_takeovers_that_race_on_two_nodes_one_wins() {
    let stores = stores().await;
    let race = async |op: &dyn Fn() -> Op| {
        // Each batch has another key too, which must not be lost with the race.
        let replies =
            join_all(stores.iter().map(async |store| store.apply(&[op(), claim()]).await.unwrap())).await;
        assert!(
            winners(&replies) == 1 && replies.iter().all(|replies| replies[1] == Reply::Applied),
            "{replies:?}"
        );
    };
    for _ in 0..200 {
        let key = claim();
        race(&|| duplicate(&key)).await;
        let read = stores[0].apply(&[duplicate(&key)]).await.unwrap();
        let [Reply::Found(record)] = &read[..] else { panic!("{read:?}") };
        race(&|| Op { id: key.id, action: Action::TakeOver(record.version(), running()) }).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB with Galera"]
async fn each_node_shows_at_once_what_the_other_has_committed() {
    let [first, second] = stores().await;
    for _ in 0..20 {
        let claims = [(); 200].map(|()| claim());
        first.apply(&claims).await.unwrap();
        assert_eq!(
            second.apply(&claims.each_ref().map(completion)).await.unwrap(),
            [const { Reply::Applied }; 200]
        );
        assert!(is_done(&first.apply(&[Op { id: claims[0].id, action: Action::Read }]).await.unwrap()[0]));
    }
    let durability = first.durability().await.unwrap();
    assert!(durability.durable && durability.detail.contains("Galera cluster of 2"), "{durability:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB with Galera"]
async fn of_open_transactions_on_two_nodes_one_commits() {
    let stores = stores().await;
    for (n, joined) in [false, true].into_iter().enumerate() {
        let (winner, loser) = {
            let op = claim();
            (duplicate(&op), op)
        };
        let mut unit = stores[0].database(stores[0].pool()).begin().await.unwrap();
        assert_eq!(try_one(&mut unit, &winner, Rivals::Report).await.unwrap(), Reply::Applied);
        MysqlStore::sql(unit.connection(), insert(n)).await.unwrap();
        // The writes of a failure that is kept must not reach the other node either.
        unit.discard_writes().await.unwrap();

        let outcome = if joined {
            let mut transaction = stores[1].pool().begin().await.unwrap();
            let outcome = lose(stores[1].join(&mut transaction), &loser, unit, &winner).await;
            outcome.is_ok() && transaction.commit().await.is_ok()
        } else {
            let rival = stores[1].database(stores[1].pool()).begin().await.unwrap();
            lose(rival, &loser, unit, &winner).await.is_ok()
        };
        assert!(!outcome, "both have committed");
        assert!(is_done(&stores[1].apply(&[duplicate(&loser)]).await.unwrap()[0]));
    }
    assert_eq!((count(&stores[0], "*").await, count(&stores[1], "*").await), (0, 0));

    async fn lose(
        mut unit: impl Transaction<Connection = sqlx::MySqlConnection>,
        op: &Op,
        winner: impl Transaction,
        winning_op: &Op,
    ) -> Result<(), ()> {
        assert_eq!(try_one(&mut unit, op, Rivals::Report).await.unwrap(), Reply::Applied);
        MysqlStore::sql(unit.connection(), insert(9)).await.unwrap();
        winner.commit(Some(&completion(winning_op))).await.unwrap();
        let committed = unit.commit(Some(&completion(op))).await;
        committed.map_err(|error| assert_eq!(error.kind(), StoreErrorKind::Restart, "{error}"))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB with Galera"]
async fn engines_on_two_nodes_have_each_effect_once_in_both_modes() {
    const KEYS: usize = 100;
    let (stores, runs) = (stores().await, AtomicUsize::new(0));
    let racer = async |store: &MysqlStore| {
        let policy = Policy::new().on_conflict(OnConflict::Wait);
        let operation = Engine::new(store.clone()).operation("pay", policy).unwrap();
        let (database, mut results) = (store.database(store.pool()), Vec::new());
        for n in 0..KEYS {
            let (leased, transactional) = (format!("leased {n}"), n.to_string());
            let run = async |_| Ok::<_, BoxError>(runs.fetch_add(1, Relaxed));
            results.push(operation.call(&leased).run(run).await.unwrap());
            loop {
                let work = async |db: &mut _, _| Ok::<_, BoxError>(MysqlStore::sql(db, insert(n)).await?);
                match operation.call(&transactional).run_on(&database, work).await {
                    Ok(_) => break,
                    // The loser hears of it at its commit, or at whichever statement comes next.
                    Err(Error::NotRun(Refusal::Restart(_)) | Error::Failed(_)) => {}
                    Err(error) => panic!("{error}"),
                }
            }
        }
        results
    };
    let (first, second) = tokio::join!(racer(&stores[0]), racer(&stores[1]));
    assert_eq!((first, runs.into_inner()), (second, KEYS));
    for store in &stores {
        assert_eq!([count(store, "*").await, count(store, "DISTINCT n").await], [KEYS as i64; 2]);
    }
}
