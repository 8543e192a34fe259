//! The real binary, killed in and after each step.

use std::path::Path;
use std::process::Command;

use onceward_servers::Process;
use onceward_sql::SqliteStore;

const RECEIPT: &str = "\"order-7\": reservation 1, 1990 cents paid with charge 1\n";

/// Each point, and the reservations, charges and mails that a kill there leaves.
const POINTS: [(&str, [usize; 3]); 9] = [
    ("reserving", [0, 0, 0]),
    ("reserved", [0, 0, 0]),
    ("after-reservation", [1, 0, 0]),
    ("charging", [1, 0, 0]),
    ("charged", [1, 1, 0]),
    ("after-charge", [1, 1, 0]),
    ("mailing", [1, 1, 0]),
    ("mailed", [1, 1, 1]),
    ("after-receipt", [1, 1, 1]),
];

fn start(folder: &Path, arguments: &[&str]) -> Process {
    Process::spawn(Command::new(env!("CARGO_BIN_EXE_checkout")).arg(folder).arg("order-7").args(arguments))
}

#[tokio::main(flavor = "current_thread")]
async fn effects(folder: &Path) -> [usize; 3] {
    let pool = SqliteStore::open_path(folder.join("shop.db")).await.unwrap().pool();
    let reservations = sqlx::query("SELECT 1 FROM reservations").fetch_all(&pool).await.unwrap().len();
    pool.close().await;
    let lines = |name| std::fs::read_to_string(folder.join(name)).unwrap_or_default().lines().count();
    [reservations, lines("charges.log"), lines("mail.log")]
}

fn survives(kills: &[(&str, [usize; 3])]) {
    let folder = tempfile::tempdir().unwrap();
    for (point, left) in kills {
        let checkout = start(folder.path(), &["--stop-at", point]);
        checkout.wait_for_log("stopped at");
        checkout.kill();
        assert_eq!(effects(folder.path()), *left, "killed at {point}");
    }
    for _ in 0..2 {
        let checkout = start(folder.path(), &[]);
        assert_eq!((checkout.wait().success(), &*checkout.log()), (true, RECEIPT), "after {kills:?}");
        assert_eq!(effects(folder.path()), [1, 1, 1], "after {kills:?}");
    }
}

#[test]
fn killed_at_any_one_point_it_finishes_with_each_effect_once() {
    std::thread::scope(|threads| POINTS.iter().for_each(|point| _ = threads.spawn(|| survives(&[*point]))));
}

#[test]
fn killed_in_each_step_in_turn_it_finishes_with_each_effect_once() {
    survives(&[POINTS[1], POINTS[3], POINTS[4], POINTS[6], POINTS[7], POINTS[8]]);
}

#[test]
fn a_half_done_order_cannot_be_resumed_at_another_price() {
    let folder = tempfile::tempdir().unwrap();
    let first = start(folder.path(), &["--stop-at", "after-charge"]);
    first.wait_for_log("stopped at");
    first.kill();
    let second = start(folder.path(), &["--cents", "1"]);
    assert!(!second.wait().success() && second.log().contains("a different request"), "{}", second.log());
    assert_eq!(effects(folder.path()), [1, 1, 0]);
}
