//! SQLite's files, when they are deleted and when their volume is full.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use onceward::store::{Action, Database, Op, Reply, Rivals, Store, StoreErrorKind, Write};
use onceward_sql::SqliteStore;
use onceward_testkit::ManualClock;

use crate::fixture::*;

#[tokio::test]
async fn a_file_that_is_gone_or_replaced_stops_new_keys_until_it_is_back() {
    for (suffix, is_replaced) in [("", false), ("", true), ("-wal", false), ("-wal", true), ("-shm", false)] {
        let (fixture, done, running) = (Fixture::<SqliteStore>::new().await, mark(new_id()), claim());
        let path = format!("{}{suffix}", fixture.url.trim_start_matches("sqlite://"));
        let (store, elsewhere) = (&fixture.store, format!("{path}.old"));
        store.apply(&[done.clone(), running.clone()]).await.unwrap();
        store.check_fitness().await.unwrap();
        fs::rename(&path, &elsewhere).unwrap();
        if is_replaced {
            fs::write(&path, "").unwrap();
        }

        let error = store.check_fitness().await.unwrap_err();
        let fate = if is_replaced { "replaced" } else { "deleted" };
        assert!(
            error.kind() == StoreErrorKind::Setup
                && error.to_string().contains(&format!("{suffix} was {fate}"))
        );
        assert_eq!(store.apply(&[claim()]).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
        let mut unit = fixture.database.begin().await.unwrap();
        assert!(try_one(&mut unit, &claim(), Rivals::Report).await.unwrap_err().to_string().contains(fate));
        assert!(is_done(&fixture.leased(&duplicate(&done)).await));
        assert_eq!(fixture.leased(&completion(&running)).await, Reply::Applied);

        fs::rename(&elsewhere, &path).unwrap();
        store.check_fitness().await.unwrap();
        assert_eq!(fixture.leased(&claim()).await, Reply::Applied);
    }
}

#[tokio::test]
async fn a_deleted_file_is_not_made_anew_and_only_a_volatile_store_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.db");
    let open =
        async |option| SqliteStore::open(&format!("sqlite://{}?{option}", path.display())).await.unwrap();
    let (store, volatile) = (open("mode=rwc").await, open("volatile=true").await);
    assert!(volatile.is_volatile() && !store.is_volatile());
    fs::remove_file(&path).unwrap();
    store.apply(&[claim()]).await.unwrap_err();
    store.pool().acquire().await.unwrap_err();
    assert_eq!(volatile.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
    assert!(!path.exists());
}

#[tokio::test]
async fn a_link_to_the_file_is_fit() {
    let (fixture, folder) = (Fixture::<SqliteStore>::new().await, tempfile::tempdir().unwrap());
    let link = folder.path().join("link.db");
    std::os::unix::fs::symlink(fixture.url.trim_start_matches("sqlite://"), &link).unwrap();
    SqliteStore::open_path(link).await.unwrap().check_fitness().await.unwrap();
}

fn sized(bytes: usize) -> Op {
    let write = Write { result: Some(vec![7; bytes].into()), lease: Duration::ZERO, ..running() };
    Op { id: new_id(), action: Action::Claim(write) }
}

#[tokio::test]
async fn the_reserve_covers_what_a_checkpoint_will_add() {
    let fixture = Fixture::<SqliteStore>::new().await;
    let size = |suffix| {
        fs::metadata(format!("{}{suffix}", fixture.url.trim_start_matches("sqlite://"))).unwrap().len()
    };
    for _ in 0..10 {
        fixture.leased(&sized(300_000)).await;
        let needed =
            fixture.sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").await;
        assert!(size("") + size("-reserve") > needed as u64 + 200_000);
    }
}

/// Runs itself again in a namespace of its own, in which a folder is a volume of 24 MiB.
#[tokio::test]
#[ignore = "needs the right to mount a tmpfs in a user namespace"]
async fn a_full_volume_recovers_once_its_records_expire() {
    const VOLUME: &str = "ONCEWARD_TEST_VOLUME";
    if let Some(volume) = std::env::var_os(VOLUME) {
        for (bytes, has_neighbour) in [(100, false), (20_000, false), (1 << 20, false), (2_000, true)] {
            let folder = tempfile::tempdir_in(&volume).unwrap();
            fill_and_recover(folder.path(), bytes, has_neighbour).await;
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let script = format!(r#"mount -t tmpfs -o size=24m tmpfs "${VOLUME}" && exec "$@""#);
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"])
        .arg(std::env::current_exe().unwrap());
    command.args(["--ignored", "--exact", "sqlite_files::a_full_volume_recovers_once_its_records_expire"]);
    let output = command.env(VOLUME, folder.path()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

/// With a neighbour, another program takes all the space that is left while the log holds new pages.
async fn fill_and_recover(folder: &Path, bytes: usize, has_neighbour: bool) {
    let clock = ManualClock::new();
    let store = SqliteStore::open_path(folder.join("store.db")).await.unwrap().with_clock(clock.clone());
    let batch = || Vec::from_iter((0..(200_000 / bytes).clamp(1, 500)).map(|_| sized(bytes)));
    let mut first_fill = None;
    for round in 0..2 {
        let (done, running, mut stored) = (mark(new_id()), claim(), 0);
        assert_eq!(
            store.apply(&[done.clone(), running.clone()]).await.unwrap(),
            [const { Reply::Applied }; 2]
        );
        loop {
            let replies = store.apply(&batch()).await.unwrap();
            if replies.contains(&Reply::Full) {
                break;
            }
            stored += replies.len();
            if has_neighbour && round == 0 && stored == 1000 {
                let filling = fs::write(folder.join("neighbour"), vec![1; 24 << 20]);
                assert_eq!(filling.unwrap_err().kind(), ErrorKind::StorageFull);
            }
        }
        // The second round gets about as far as the first.
        assert!(stored >= 5 && stored * 10 >= *first_fill.get_or_insert(stored) * 8, "{bytes}: {stored}");
        let replies = store.apply(&[duplicate(&done), completion(&running), sized(8 << 20)]).await.unwrap();
        assert!(
            is_done(&replies[0]) && replies[1..] == [Reply::Applied, Reply::Full],
            "{bytes}: {replies:?}"
        );

        clock.advance(3 * HOUR);
        let mut swept = 0;
        while swept % 1000 == 0 {
            swept += store.sweep(1000).await.unwrap();
        }
        assert_eq!(swept, stored + 2, "{bytes}");
    }
}
