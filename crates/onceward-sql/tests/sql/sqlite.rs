//! SQLite.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use onceward::store::{
    Action, Database, Op, RecordId, Reply, Rivals, Store, StoreErrorKind, Transaction, Write,
};
use onceward::{Engine, Handled, Policy};
use onceward_sql::{SqlStore, SqliteStore};
use onceward_testkit::ManualClock;
use sqlx::sqlite::SqlitePoolOptions;

use crate::fixture::*;

mod conformance {
    use std::path::Path;

    /// Each test has a file in a folder that the next run empties.
    async fn store() -> super::SqliteStore {
        static PATH: std::sync::LazyLock<std::path::PathBuf> = std::sync::LazyLock::new(|| {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sqlite-conformance");
            _ = std::fs::remove_dir_all(&folder);
            std::fs::create_dir_all(&folder).unwrap();
            folder
        });
        let name = std::thread::current().name().unwrap_or_default().replace(':', "_");
        super::SqliteStore::open_path(PATH.join(format!("{name}.db"))).await.unwrap()
    }

    onceward_testkit::conformance!(store().await);
}

crate::everywhere!(SqliteStore, cfg(test));

type Sqlite = Fixture<SqliteStore>;

fn path(fixture: &Sqlite, suffix: &str) -> String {
    format!("{}{suffix}", fixture.url.trim_start_matches("sqlite://"))
}

#[tokio::test]
async fn the_files_are_private() {
    let fixture = Sqlite::new().await;
    for suffix in ["", "-wal", "-shm"] {
        assert_eq!(std::fs::metadata(path(&fixture, suffix)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test]
async fn all_forms_of_a_url_name_the_same_file() {
    let folder = tempfile::tempdir().unwrap();
    let absolute = format!("{}/my keys.db", folder.path().display());
    let up = "../".repeat(std::env::current_dir().unwrap().components().count() - 1);
    let (relative, op) = (format!("{up}{}", &absolute[1..]), mark(new_id()));
    SqliteStore::open_path(&absolute).await.unwrap().apply(std::slice::from_ref(&op)).await.unwrap();
    for place in [absolute.clone(), relative, absolute.replace(' ', "%20") + "?mode=rwc"] {
        for url in [format!("sqlite://{place}"), format!("sqlite:{place}")] {
            assert!(
                is_done(&SqlStore::open(&url).await.unwrap().apply(&[duplicate(&op)]).await.unwrap()[0]),
                "{url}"
            );
        }
    }
}

#[tokio::test]
async fn an_unusable_file_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let (at, text) = (folder.path().display(), "These notes are not a database. ".repeat(10));
    std::fs::write(folder.path().join("notes.txt"), &text).unwrap();
    for (url, cause) in [
        (format!("sqlite://{at}/missing/x.db"), "folder does not exist"),
        (format!("sqlite://{at}"), "is a folder"),
        (format!("sqlite://{at}/notes.txt"), "not a database"),
        (format!("sqlite://{at}/x.db?mode=ro"), "read-only"),
        (format!("sqlite://{at}/x.db?mode=memory"), "memory://"),
        (format!("sqlite://{at}/x.db?tabel=keys"), "`tabel`"),
        ("sqlite::memory:".into(), "memory://"),
        ("sqlite://".into(), "path of a file"),
    ] {
        let error = SqliteStore::open(&url).await.unwrap_err();
        assert!(error.kind() == StoreErrorKind::Setup && error.to_string().contains(cause), "{url}: {error}");
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("notes.txt")).unwrap(), text);
}

#[tokio::test]
async fn a_read_only_file_is_refused() {
    let (fixture, folder) = (Sqlite::new().await, tempfile::tempdir().unwrap());
    let copy = folder.path().join("copy.db");
    fixture.sql(&format!("VACUUM INTO '{}'", copy.display())).await;
    // Permissions don't stop root, but a header with a later write version stops everyone.
    let mut bytes = std::fs::read(&copy).unwrap();
    bytes[18] = 3;
    std::fs::write(&copy, bytes).unwrap();
    let error = SqliteStore::open_path(&copy).await.unwrap_err();
    assert!(error.to_string().contains("the file is read-only"), "{error}");
}

/// Runs itself in several processes, which make one file together and claim the same keys.
#[tokio::test]
async fn processes_share_a_file() {
    const SHARED: &str = "ONCEWARD_TEST_SHARED_FILE";
    if let Some(path) = std::env::var_os(SHARED) {
        let store = SqliteStore::open_path(path).await.unwrap();
        for n in 0..100 {
            if store.apply(&[mark(RecordId([n; 32]))]).await.unwrap() == [Reply::Applied] {
                println!("claimed");
            }
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "sqlite::processes_share_a_file", "--nocapture"]).stdout(Stdio::piped());
    command.env(SHARED, folder.path().join("shared.db"));
    let outputs = [(); 6].map(|()| command.spawn()).map(|child| child.unwrap().wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    let claims =
        outputs.iter().map(|output| String::from_utf8_lossy(&output.stdout).matches("claimed").count());
    assert_eq!(claims.sum::<usize>(), 100);
}

#[tokio::test]
async fn a_replay_does_not_wait_for_the_write_lock() {
    let (fixture, op) = (Sqlite::new().await, mark(new_id()));
    fixture.leased(&op).await;
    let lock = fixture.database.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();
    let new = claim();
    let mut blocked = Box::pin(fixture.leased(&new));
    tokio::time::timeout(Duration::from_millis(50), &mut blocked).await.unwrap_err();
    assert!(is_done(&fixture.leased(&duplicate(&op)).await));
    lock.rollback().await.unwrap();
    assert_eq!(blocked.await, Reply::Applied);
}

#[tokio::test]
async fn a_batch_whose_caller_has_gone_is_skipped() {
    let (fixture, op) = (Sqlite::new().await, claim());
    let lock = fixture.database.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();
    tokio::time::timeout(Duration::from_millis(50), fixture.leased(&op)).await.unwrap_err();
    lock.rollback().await.unwrap();
    assert_eq!(fixture.leased(&claim()).await, Reply::Applied);
    assert_eq!(fixture.read(&op).await, Reply::Absent);
}

#[tokio::test]
async fn a_stale_snapshot_must_restart() {
    let fixture = Sqlite::new().await;
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    SqliteStore::sql(&mut transaction, "SELECT count(*) FROM work".into()).await.unwrap();
    fixture.leased(&claim()).await;
    let error =
        try_one(&mut fixture.store.join(&mut transaction), &claim(), Rivals::Report).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Restart);
}

#[tokio::test]
async fn replays_and_queued_writers_take_no_connection() {
    let (fixture, done) = (Sqlite::new().await, mark(new_id()));
    fixture.leased(&done).await;
    let pool = SqlitePoolOptions::new().max_connections(2).connect_lazy_with(fixture.store.connect_options());
    let (database, new) = (fixture.store.database(pool), claim());
    let mut holder = database.begin().await.unwrap();
    try_one(&mut holder, &claim(), Rivals::Report).await.unwrap();

    let mut queued = database.begin().await.unwrap();
    let mut waiting = Box::pin(try_one(&mut queued, &new, PATIENT));
    tokio::time::timeout(Duration::from_millis(50), &mut waiting).await.unwrap_err();
    let mut replay = database.begin().await.unwrap();
    assert!(is_done(&try_one(&mut replay, &duplicate(&done), Rivals::Report).await.unwrap()));
    assert_eq!(database.pool().size(), 1);
    holder.rollback().await.unwrap();
    assert_eq!(waiting.await.unwrap(), Reply::Applied);
}

#[tokio::test]
async fn a_wait_outlasts_the_callers_busy_timeout_and_puts_it_back() {
    let (fixture, op) = (Sqlite::new().await, mark(new_id()));
    let (holder, again) = (fixture.holding(&op).await, mark(op.id));
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    SqliteStore::sql(&mut transaction, "PRAGMA busy_timeout = 7".into()).await.unwrap();
    let mut unit = fixture.store.join(&mut transaction);
    tokio::time::timeout(Duration::from_millis(300), try_one(&mut unit, &again, PATIENT)).await.unwrap_err();
    drop(unit);
    assert_eq!(SqliteStore::sql(&mut transaction, "PRAGMA busy_timeout".into()).await.unwrap(), 7);

    holder.rollback().await.unwrap();
    assert_eq!(
        try_one(&mut fixture.store.join(&mut transaction), &again, PATIENT).await.unwrap(),
        Reply::Applied
    );
    assert_eq!(SqliteStore::sql(&mut transaction, "PRAGMA busy_timeout".into()).await.unwrap(), 7);
}

#[sqlx::test]
async fn both_modes_work_under_sqlx_test(pool: sqlx::SqlitePool) {
    let store = SqliteStore::from_pool(&pool).await.unwrap();
    let inbox = Engine::new(store.clone()).inbox("billing", Policy::new()).unwrap();
    let mut transaction = pool.begin().await.unwrap();
    assert!(inbox.mark_if_first_seen(store.join(&mut transaction), "event").await.unwrap());
    transaction.commit().await.unwrap();
    assert!(matches!(
        inbox.handle_at_least_once("event", |_| async { Ok::<_, ()>(()) }).await,
        Handled::Duplicate
    ));
}

#[tokio::test]
async fn time_is_the_given_clocks() {
    let (fixture, clock, op) = (Sqlite::new().await, ManualClock::new(), claim());
    let store = fixture.store.clone().with_clock(clock.clone());
    store.apply(std::slice::from_ref(&op)).await.unwrap();
    clock.advance(HOUR);
    assert!(
        matches!(&store.apply(&[duplicate(&op)]).await.unwrap()[0], Reply::Found(record) if record.lapsed())
    );
    clock.advance(HOUR);
    assert_eq!(store.sweep(10).await.unwrap(), 1);
}

#[tokio::test]
async fn the_log_stays_bounded_under_steady_writes() {
    let fixture = Sqlite::new().await;
    let write = Write { result: Some(vec![7; 1 << 20].into()), lease: Duration::ZERO, ..running() };
    for _ in 0..75 {
        let ops = [(); 4].map(|()| Op { id: new_id(), action: Action::Claim(write.clone()) });
        fixture.store.apply(&ops).await.unwrap();
        let megabytes = std::fs::metadata(path(&fixture, "-wal")).unwrap().len() >> 20;
        assert!(megabytes < 200, "{megabytes} MiB");
    }
}
