//! MySQL and MariaDB.

use std::time::Duration;

use onceward::store::{Action, Database, Op, Reply, Rivals, Store, StoreErrorKind, Transaction, Write};
use onceward::{Clock, SystemClock};
use onceward_servers::Mysql;
use onceward_sql::{MysqlStore, SqlStore, Table};

use crate::fixture::*;

mod conformance {
    use super::*;

    onceward_testkit::conformance!(
        #[ignore = "needs MySQL or MariaDB"]
        MysqlStore::open(&Mysql::shared().new_database()).await.unwrap()
    );
}

crate::everywhere!(MysqlStore, ignore = "needs MySQL or MariaDB");
crate::on_servers!(MysqlStore, ignore = "needs MySQL or MariaDB");

type My = Fixture<MysqlStore>;

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_role_that_may_not_create_tables_works_once_the_ddl_is_applied() {
    let (server, op) = (Mysql::shared(), claim());
    let admin = server.new_database();
    server.sql(&admin, "CREATE USER app IDENTIFIED BY 'x'; GRANT SELECT, INSERT, UPDATE, DELETE ON * TO app");
    let mut url = url::Url::parse(&admin.replacen("mysql:", "mariadb:", 1)).unwrap();
    url.set_username("app").and(url.set_password(Some("x"))).unwrap();
    let error = MysqlStore::open(url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("onceward migrate --print"), "{error}");

    server.sql(&admin, &SqlStore::ddl(url.as_str()).unwrap());
    let store = MysqlStore::open(url.as_str()).await.unwrap();
    assert_eq!(store.apply(std::slice::from_ref(&op)).await.unwrap(), [Reply::Applied]);
    assert_eq!(store.apply(&[completion(&op)]).await.unwrap(), [Reply::Applied]);
    assert_eq!(store.sweep(10).await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn time_is_right_in_any_session_time_zone() {
    let (fixture, op) = (My::new().await, claim());
    let options = fixture.store.connect_options().timezone(Some("+09:00".to_owned()));
    let store = MysqlStore::connect(options, Table::default()).await.unwrap();
    let mut unit = store.database(store.pool()).begin().await.unwrap();
    try_one(&mut unit, &op, Rivals::Report).await.unwrap();
    let before = SystemClock.now();
    unit.commit(Some(&completion(&op))).await.unwrap();
    let Reply::Found(record) = store.apply(&[op]).await.unwrap().remove(0) else { panic!("it is not found") };
    assert!(before <= record.lease_until && record.lease_until <= record.read_at);
    assert!(record.read_at <= SystemClock.now());
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn the_table_can_be_in_another_database() {
    let (fixture, op) = (My::new().await, claim());
    let mut url = url::Url::parse(&fixture.url).unwrap();
    let database = url.path()[1..].to_owned();
    url.set_path("");
    assert!(MysqlStore::open(url.as_str()).await.unwrap_err().to_string().contains("names no database"));
    url.query_pairs_mut().append_pair("schema", &database);
    let store = MysqlStore::open(url.as_str()).await.unwrap();
    fixture.leased(&op).await;
    let release = Op { id: op.id, action: Action::Release(op.action.write().unwrap().owner) };
    assert_eq!(store.apply(&[release]).await.unwrap(), [Reply::Applied]);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_deadlock_in_the_operation_is_a_restart_and_not_a_commit() {
    let fixture = My::new().await;
    fixture.sql("CREATE TABLE pair (n INT PRIMARY KEY, v INT); INSERT INTO pair VALUES (0, 0), (1, 0)").await;
    let touch = |n: usize| format!("UPDATE pair SET v = v + 1 WHERE n = {n}");
    for completes in [true, false] {
        let ops = [(); 2].map(|()| if completes { claim() } else { mark(new_id()) });
        let (mut a, mut b) = (fixture.holding(&ops[0]).await, fixture.holding(&ops[1]).await);
        MysqlStore::sql(a.connection(), touch(0)).await.unwrap();
        MysqlStore::sql(b.connection(), touch(1)).await.unwrap();
        let (first, second) = tokio::join!(
            MysqlStore::sql(a.connection(), touch(1)),
            MysqlStore::sql(b.connection(), touch(0))
        );
        assert_ne!(first.is_ok(), second.is_ok());
        for (mut unit, op, won) in [(a, &ops[0], first.is_ok()), (b, &ops[1], second.is_ok())] {
            // The loser goes on as if nothing had happened.
            work::<MysqlStore>(unit.connection(), won.into()).await;
            let outcome = unit.commit(completes.then(|| completion(op)).as_ref()).await;
            assert_eq!(
                outcome.map_err(|error| error.kind()),
                if won { Ok(()) } else { Err(StoreErrorKind::Restart) }
            );
        }
    }
    assert_eq!((fixture.done(0).await, fixture.done(1).await), (0, 2));
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_discard_after_a_deadlock_is_a_restart() {
    async fn deadlocks(fixture: &My, mut unit: impl Transaction<Connection = sqlx::MySqlConnection>) {
        let (op, touch) = (claim(), |n: usize| format!("UPDATE pair SET v = v + 1 WHERE n = {n}"));
        assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        work::<MysqlStore>(unit.connection(), 1).await;
        MysqlStore::sql(unit.connection(), touch(0)).await.unwrap();
        // InnoDB sacrifices the transaction that has written less.
        let mut rival = fixture.database.pool().begin().await.unwrap();
        MysqlStore::sql(&mut rival, vec![touch(1); 50].join(";")).await.unwrap();
        let (ours, theirs) =
            tokio::join!(MysqlStore::sql(unit.connection(), touch(1)), MysqlStore::sql(&mut rival, touch(0)));
        assert!(ours.is_err() && theirs.is_ok());
        rival.rollback().await.unwrap();
        assert_eq!(unit.discard_writes().await.unwrap_err().kind(), StoreErrorKind::Restart);
        unit.commit(Some(&completion(&op))).await.unwrap_err();
        assert_eq!((fixture.read(&op).await, fixture.done(1).await), (Reply::Absent, 0));
    }
    let fixture = My::new().await;
    fixture.sql("CREATE TABLE pair (n INT PRIMARY KEY, v INT); INSERT INTO pair VALUES (0, 0), (1, 0)").await;
    deadlocks(&fixture, fixture.database.begin().await.unwrap()).await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    deadlocks(&fixture, fixture.store.join(&mut transaction)).await;
    transaction.rollback().await.unwrap();
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_connection_returns_to_the_pool_as_it_was() {
    let fixture = My::new().await;
    let pool =
        fixture.store.pool_options().max_connections(1).connect_lazy_with(fixture.store.connect_options());
    let ask =
        async |query: &str| MysqlStore::sql(&mut pool.acquire().await.unwrap(), query.into()).await.unwrap();
    ask("SET innodb_lock_wait_timeout = 77").await;
    for ending in ["commit", "rollback", "lost race"] {
        let (mut unit, op) = (fixture.store.database(pool.clone()).begin().await.unwrap(), claim());
        if ending == "lost race" {
            // The unit has looked and waits for the connection when the key is taken.
            let (taken, rival) = (pool.acquire().await.unwrap(), mark(op.id));
            let mut claiming = Box::pin(try_one(&mut unit, &op, Rivals::Report));
            tokio::time::timeout(Duration::from_millis(300), &mut claiming).await.unwrap_err();
            assert_eq!(fixture.leased(&rival).await, Reply::Applied);
            drop(taken);
            assert!(is_done(&claiming.await.unwrap()));
        } else {
            assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        }
        if ending == "commit" { unit.commit(Some(&completion(&op))).await } else { unit.rollback().await }
            .unwrap();
        assert_eq!(
            ask("SELECT CAST(@@innodb_lock_wait_timeout * @@autocommit AS SIGNED)").await,
            77,
            "{ending}"
        );
    }
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_result_larger_than_half_a_packet_is_stored_in_both_modes() {
    let fixture = My::new().await;
    let result = Some(onceward::store::Bytes::from(vec![7; 9 << 20]));
    assert!(fixture.store.capacity().result_bytes > 9 << 20);
    for leased in [true, false] {
        let op = claim();
        let write = Write { result: result.clone(), ..completion(&op).action.write().unwrap().clone() };
        let large = Op { id: op.id, action: Action::Update(write) };
        if leased {
            assert_eq!(
                [fixture.leased(&op).await, fixture.leased(&large).await],
                [const { Reply::Applied }; 2]
            );
        } else {
            fixture.holding(&op).await.commit(Some(&large)).await.unwrap();
        }
        assert!(matches!(fixture.read(&op).await, Reply::Found(record) if record.result == result));
    }
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_completion_is_not_in_any_statements_text() {
    let (fixture, op) = (My::new().await, claim());
    let relay = onceward_servers::Relay::to(&fixture.url);
    let store = MysqlStore::open(&relay.url_in_the_clear()).await.unwrap();
    let mut unit = store.database(store.pool()).begin().await.unwrap();
    try_one(&mut unit, &op, Rivals::Report).await.unwrap();
    // The result, "done", in hex.
    relay.drop_reply_to(b"646f6e65");
    unit.commit(Some(&completion(&op))).await.unwrap();
    assert_eq!(relay.dropped(), 0);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn the_callers_lock_timeout_is_put_back() {
    let (fixture, op) = (My::new().await, claim());
    let _holder = fixture.holding(&op).await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    MysqlStore::sql(&mut transaction, "SET innodb_lock_wait_timeout = 77".into()).await.unwrap();
    for (op, expected) in [(claim(), Reply::Applied), (duplicate(&op), Reply::Locked)] {
        let brief = Rivals::Await(Duration::from_secs(1));
        assert_eq!(try_one(&mut fixture.store.join(&mut transaction), &op, brief).await.unwrap(), expected);
        let query = "SELECT CAST(@@innodb_lock_wait_timeout AS SIGNED)";
        assert_eq!(MysqlStore::sql(&mut transaction, query.into()).await.unwrap(), 77);
    }
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn batches_stay_under_the_packet_size_and_survive_a_crash() {
    let server = Mysql::start_with(&["--max-allowed-packet=1M"]);
    let store = MysqlStore::open(&server.new_database()).await.unwrap();
    let sized = |bytes: usize| {
        let write = Write { result: Some(vec![7; bytes].into()), lease: Duration::ZERO, ..running() };
        Op { id: new_id(), action: Action::Claim(write) }
    };
    let largest = store.capacity().result_bytes;
    let ops = [largest, largest, 1, largest].map(sized);
    assert_eq!(store.apply(&ops).await.unwrap(), [const { Reply::Applied }; 4]);
    let error = store.apply(&[sized(1 << 20)]).await.unwrap_err();
    assert!(error.kind() == StoreErrorKind::NotApplied && error.to_string().contains("max_allowed_packet"));

    server.restart();
    for (op, reply) in ops.iter().zip(store.apply(&ops).await.unwrap()) {
        assert!(matches!(reply, Reply::Found(record) if record.result == op.action.write().unwrap().result));
    }
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn an_undone_claim_locks_no_gap_in_the_callers_open_transaction() {
    let fixture = My::new().await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    let mut unit = fixture.store.join(&mut transaction);
    try_one(&mut unit, &claim(), Rivals::Report).await.unwrap();
    unit.rollback().await.unwrap();
    assert_eq!(fixture.leased(&claim()).await, Reply::Applied);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn an_open_poll_locks_no_gap_whatever_the_tables_statistics() {
    let fixture = My::new().await;
    for size in [2, 10, 300, 300, 700, 300] {
        let poll: Vec<_> = (0..size).map(|_| mark(new_id())).collect();
        let mut holder = fixture.database.begin().await.unwrap();
        holder.apply(&poll, PATIENT).await.unwrap();
        let replies = fixture.store.apply(&[(); 20].map(|()| claim())).await.unwrap();
        assert_eq!(replies, [const { Reply::Applied }; 20], "{size}");
        holder.rollback().await.unwrap();
        fixture.sql("DELETE FROM onceward_records; SELECT 0; ANALYZE TABLE onceward_records").await;
    }
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_poll_is_claimed_in_one_statement() {
    let fixture = My::new().await;
    let poll: Vec<_> = (0..2000).map(|_| mark(new_id())).collect();
    let mut unit = fixture.database.begin().await.unwrap();
    assert_eq!(unit.apply(&poll, PATIENT).await.unwrap(), [const { Reply::Applied }; 2000]);
    let inserts = sqlx::raw_sql("SHOW SESSION STATUS LIKE 'Com_insert'").fetch_one(unit.connection());
    assert_eq!(sqlx::Row::get::<&str, _>(&inserts.await.unwrap(), 1), "1");
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn the_inboxs_marks_need_no_guard() {
    let fixture = My::new().await;
    let inbox =
        onceward::Engine::new(fixture.store.clone()).inbox("billing", onceward::Policy::new()).unwrap();
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    assert!(inbox.mark_if_first_seen(fixture.store.join(&mut transaction), "event").await.unwrap());
    // A guard is ended with a release.
    let releases =
        sqlx::raw_sql("SHOW SESSION STATUS LIKE 'Com_release_savepoint'").fetch_one(&mut *transaction);
    assert_eq!(sqlx::Row::get::<&str, _>(&releases.await.unwrap(), 1), "0");
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn both_modes_work_with_a_binary_log_and_replays_also_when_read_only() {
    let server = Mysql::start_with(&["--log-bin=binlog", "--server-id=1", "--binlog-format=MIXED"]);
    let admin = server.new_database();
    MysqlStore::open(&admin).await.unwrap();
    server.sql(&admin, "CREATE USER app IDENTIFIED BY 'x'; GRANT SELECT, INSERT, UPDATE, DELETE ON * TO app");
    let mut url = url::Url::parse(&admin).unwrap();
    url.set_username("app").and(url.set_password(Some("x"))).unwrap();
    let (store, ops) = (MysqlStore::open(url.as_str()).await.unwrap(), [claim(), claim(), claim()]);
    store.apply(&ops[..2]).await.unwrap();
    store.apply(&[completion(&ops[0]), completion(&ops[1])]).await.unwrap();
    let mut unit = store.database(store.pool()).begin().await.unwrap();
    try_one(&mut unit, &ops[2], Rivals::Report).await.unwrap();
    unit.commit(Some(&completion(&ops[2]))).await.unwrap();

    server.sql(&admin, "SET GLOBAL read_only = 1");
    assert!(store.apply(&ops.each_ref().map(duplicate)).await.unwrap().iter().all(is_done));
    assert_eq!(store.apply(&[claim()]).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn of_simultaneous_duplicates_one_queues_for_the_pool() {
    let (fixture, op) = (My::new().await, claim());
    let pool =
        fixture.store.pool_options().max_connections(1).connect_lazy_with(fixture.store.connect_options());
    let (taken, database) = (pool.acquire().await.unwrap(), fixture.store.database(pool));
    let (mut first, mut second) = (database.begin().await.unwrap(), database.begin().await.unwrap());
    let mut claiming = Box::pin(try_one(&mut first, &op, Rivals::Report));
    tokio::time::timeout(Duration::from_millis(300), &mut claiming).await.unwrap_err();
    assert_eq!(try_one(&mut second, &duplicate(&op), Rivals::Report).await.unwrap(), Reply::Locked);
    drop(taken);
    assert_eq!(claiming.await.unwrap(), Reply::Applied);
}
