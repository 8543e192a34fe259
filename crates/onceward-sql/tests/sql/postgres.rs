//! PostgreSQL.

use futures_util::future::join_all;
use onceward::store::{Action, Database, Op, Reply, Rivals, Store, StoreErrorKind, Transaction};
use onceward_servers::{Postgres, Relay};
use onceward_sql::{Isolation, PostgresStore, SqlStore};

use crate::fixture::*;

mod conformance {
    use super::*;

    onceward_testkit::conformance!(
        #[ignore = "needs PostgreSQL"]
        PostgresStore::open(&Postgres::shared().new_database()).await.unwrap()
    );
}

crate::everywhere!(PostgresStore, ignore = "needs PostgreSQL");
crate::on_servers!(PostgresStore, ignore = "needs PostgreSQL");

type Pg = Fixture<PostgresStore>;

/// A store whose sessions start with this setting.
async fn with_default(fixture: &Pg, setting: &str) -> PostgresStore {
    let database = url::Url::parse(&fixture.url).unwrap().path()[1..].to_owned();
    fixture.sql(&format!("ALTER DATABASE {database} SET {setting}")).await;
    PostgresStore::open(&fixture.url).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_role_that_may_not_create_tables_works_once_the_ddl_is_applied() {
    let (server, op) = (Postgres::shared(), claim());
    let admin = server.new_database();
    server.sql(
        &admin,
        "CREATE ROLE app LOGIN PASSWORD 'x'; CREATE SCHEMA ops; GRANT USAGE ON SCHEMA ops TO app",
    );
    let mut url = url::Url::parse(&admin).unwrap();
    url.set_username("app").and(url.set_password(Some("x"))).unwrap();
    url.query_pairs_mut().append_pair("schema", "ops");
    let error = PostgresStore::open(url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("onceward migrate --print"), "{error}");

    server.sql(&admin, &SqlStore::ddl(url.as_str()).unwrap());
    server.sql(
        &admin,
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ops.onceward_records TO app;
         GRANT SELECT ON ops.onceward_records_schema TO app",
    );
    let store = PostgresStore::open(url.as_str()).await.unwrap();
    assert_eq!(store.apply(std::slice::from_ref(&op)).await.unwrap(), [Reply::Applied]);
    assert_eq!(store.apply(&[completion(&op)]).await.unwrap(), [Reply::Applied]);
    assert_eq!(store.sweep(10).await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replay_writes_nothing_and_locks_no_row() {
    let (fixture, op) = (Pg::new().await, mark(new_id()));
    fixture.leased(&op).await;
    assert!(is_done(&fixture.leased(&duplicate(&op)).await));
    for level in LEVELS {
        let mut unit = fixture.database.clone().isolation(level).begin().await.unwrap();
        assert!(is_done(&try_one(&mut unit, &duplicate(&op), Rivals::Report).await.unwrap()));
        let wrote = "SELECT count(pg_current_xact_id_if_assigned())";
        assert_eq!(PostgresStore::sql(unit.connection(), wrote.into()).await.unwrap(), 0);
    }
    assert_eq!(
        fixture.sql("SELECT count(*) FROM onceward_records WHERE xmax = 0 AND ctid = '(0,1)'").await,
        1
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn plans_made_on_an_empty_table_look_ids_up() {
    let fixture = Pg::new().await;
    fixture.sql("VACUUM ANALYZE onceward_records").await;
    // Raises an error if a batch has read more than a few rows or index entries.
    fixture
        .sql(
            "CREATE FUNCTION check_reads() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF (SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
                    WHERE relname LIKE 'onceward_records%') > 1000 THEN RAISE 'a scan'; END IF;
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER reads AFTER UPDATE ON onceward_records INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION check_reads()",
        )
        .await;
    for round in 0..10 {
        if round == 8 {
            fixture
                .sql(
                    "INSERT INTO onceward_records SELECT 9e12, 9e12, sha256(n::text::bytea), '', ''
                     FROM generate_series(1, 5000) n",
                )
                .await;
        }
        let (a, b) = (claim(), claim());
        fixture.store.apply(&[a.clone(), b.clone()]).await.unwrap();
        let release = Op { id: b.id, action: Action::Release(b.action.write().unwrap().owner) };
        let read = Op { id: new_id(), action: Action::Read };
        let replies = fixture.store.apply(&[completion(&a), release, claim(), read]).await.unwrap();
        assert_eq!(replies, [Reply::Applied, Reply::Applied, Reply::Applied, Reply::Absent]);
        let lone = claim();
        assert_eq!(
            [fixture.leased(&lone).await, fixture.leased(&completion(&lone)).await],
            [const { Reply::Applied }; 2]
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn commits_are_synchronous_whatever_the_default() {
    let fixture = Pg::new().await;
    fixture
        .sql(
            "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO work SELECT 1 WHERE current_setting('synchronous_commit') = 'on';
                RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON onceward_records INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION note()",
        )
        .await;
    let store = with_default(&fixture, "synchronous_commit = off").await;
    store.apply(&[claim()]).await.unwrap();
    store.apply(&[claim(), claim()]).await.unwrap();
    assert_eq!(fixture.done(1).await, 3);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn batches_race_without_errors_on_a_serializable_database() {
    let fixture = Pg::new().await;
    let store = with_default(&fixture, "default_transaction_isolation = serializable").await;
    for _ in 0..20 {
        let keys = [(); 20].map(|()| claim());
        let batches = [(); 4].map(|()| keys.iter().map(duplicate).collect::<Vec<_>>());
        let replies = join_all(batches.iter().map(|batch| store.apply(batch))).await;
        assert_eq!(
            replies.into_iter().flat_map(Result::unwrap).filter(|reply| *reply == Reply::Applied).count(),
            20
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_aborted_transaction_does_not_report_a_commit() {
    let fixture = Pg::new().await;
    for completes in [true, false] {
        let op = claim();
        let mut unit = fixture.holding(&op).await;
        PostgresStore::sql(unit.connection(), "SELECT 1 / 0".into()).await.unwrap_err();
        let error = unit.commit(completes.then(|| completion(&op)).as_ref()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::NotApplied);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_conflict_at_commit_is_a_restart() {
    let fixture = Pg::new().await;
    let mut open = Vec::new();
    for _ in 0..2 {
        let mut unit = fixture.database.clone().isolation(Isolation::Serializable).begin().await.unwrap();
        unit.apply(&[], Rivals::Report).await.unwrap();
        PostgresStore::sql(unit.connection(), "INSERT INTO work SELECT count(*) FROM work".into())
            .await
            .unwrap();
        open.push(unit);
    }
    open.remove(0).commit(None).await.unwrap();
    assert_eq!(open.remove(0).commit(None).await.unwrap_err().kind(), StoreErrorKind::Restart);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn many_savepoints_keep_few_locks_and_change_no_setting() {
    let fixture = Pg::new().await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    for _ in 0..200 {
        let mut unit = fixture.store.join(&mut transaction);
        assert_eq!(try_one(&mut unit, &mark(new_id()), PATIENT).await.unwrap(), Reply::Applied);
        unit.commit(None).await.unwrap();
    }
    let locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()";
    assert!(PostgresStore::sql(&mut transaction, locks.into()).await.unwrap() <= 64);
    let changed =
        "SELECT count(*) FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'";
    assert_eq!(PostgresStore::sql(&mut transaction, changed.into()).await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_record_survives_a_crash_of_the_server() {
    let (server, op) = (Postgres::start(), mark(new_id()));
    let store = PostgresStore::open(&server.new_database()).await.unwrap();
    store.apply(std::slice::from_ref(&op)).await.unwrap();
    server.kill();
    store.apply(&[claim()]).await.unwrap_err();
    server.restart();
    assert!(is_done(&store.apply(&[duplicate(&op)]).await.unwrap()[0]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_poll_is_claimed_in_one_statement() {
    let fixture = Pg::new().await;
    let poll: Vec<_> = (0..2000).map(|_| mark(new_id())).collect();
    let mut unit = fixture.database.begin().await.unwrap();
    unit.apply(&poll, PATIENT).await.unwrap();
    let commands = "SELECT count(DISTINCT cmin::text) * 10000 + count(*) FROM onceward_records";
    assert_eq!(PostgresStore::sql(unit.connection(), commands.into()).await.unwrap(), 12_000);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_read_only_server_serves_replays() {
    let (fixture, op) = (Pg::new().await, mark(new_id()));
    fixture.leased(&op).await;
    let store = with_default(&fixture, "default_transaction_read_only = on").await;
    assert!(is_done(&store.apply(&[duplicate(&op)]).await.unwrap()[0]));
    assert_eq!(store.apply(&[claim()]).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_table_that_is_unlogged_or_gone_is_unfit() {
    let fixture = Pg::new().await;
    let volatile = PostgresStore::open(&format!("{}?volatile=true", fixture.url)).await.unwrap();
    assert!(volatile.is_volatile() && !fixture.store.is_volatile());
    fixture.store.check_fitness().await.unwrap();

    fixture.sql("ALTER TABLE onceward_records SET UNLOGGED").await;
    let reopened = PostgresStore::open(&fixture.url).await.unwrap_err();
    for error in [fixture.store.check_fitness().await.unwrap_err(), reopened] {
        assert_eq!(error.kind(), StoreErrorKind::Setup);
        assert!(error.to_string().contains("SET LOGGED"), "{error}");
    }
    volatile.check_fitness().await.unwrap();
    assert!(!volatile.durability().await.unwrap().durable);

    fixture.sql("DROP TABLE onceward_records").await;
    for store in [&fixture.store, &volatile] {
        let error = store.check_fitness().await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Setup);
        assert!(error.to_string().contains("migrate --print"), "{error}");
    }
    fixture.sql(&SqlStore::ddl(&fixture.url).unwrap()).await;
    fixture.store.check_fitness().await.unwrap();
    assert_eq!(fixture.leased(&claim()).await, Reply::Applied);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn only_a_new_connection_changes_the_generation() {
    let relay = Relay::to(&Postgres::shared().new_database());
    let store = PostgresStore::open(&relay.url()).await.unwrap();
    let first = store.generation();
    store.apply(&[claim()]).await.unwrap();
    store.apply(&[claim()]).await.unwrap();
    assert_eq!(store.generation(), first);

    relay.cut();
    assert_ne!(store.check_fitness().await.unwrap_err().kind(), StoreErrorKind::Setup);
    relay.mend();
    store.apply(&[claim()]).await.unwrap();
    assert_ne!(store.generation(), first);
}
