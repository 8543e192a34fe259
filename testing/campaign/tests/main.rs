//! Short campaigns, with each kind of fault once, and a second fault during half of them.

use std::path::{Path, PathBuf};
use std::process::Command;

const CAMPAIGN: &str = env!("CARGO_BIN_EXE_onceward-campaign");

/// The exit code and all that was printed.
fn campaign(arguments: &[&str]) -> (Option<i32>, String) {
    let beside = || Path::new(CAMPAIGN).with_file_name("onceward");
    let bin = std::env::var_os("ONCEWARD_BIN").map_or_else(beside, PathBuf::from);
    assert!(bin.is_file(), "{bin:?} is absent: run `cargo build -p onceward-cli`, or set ONCEWARD_BIN");
    let mut command = Command::new(CAMPAIGN);
    command.args(["--keys=300", "--rate=100", "--lease-ms=300"]).args(arguments).arg("--bin").arg(bin);
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// `own` names the faults that this store has beyond the five of every store.
fn keeps_the_promise(store: &str, own: &[&str]) -> String {
    let faults = 5 + own.len();
    let (code, report) = campaign(&["--stores", store, &format!("--faults={faults}")]);
    assert_eq!(code, Some(0), "{report}");
    assert!(report.contains(&format!("  faults: {faults} (")), "{report}");
    assert!(own.iter().all(|fault| report.contains(fault)), "{report}");
    assert!(!report.contains("second faults during those: 0"), "{report}");
    assert!(!report.contains("of which 0 had their effect"), "no kill met a running request:\n{report}");
    report
}

#[test]
#[ignore = "needs the onceward binary"]
fn the_promise_holds_on_sqlite() {
    keeps_the_promise("sqlite", &[]);
}

#[test]
#[ignore = "needs the onceward binary and PostgreSQL"]
fn the_promise_holds_on_postgres() {
    keeps_the_promise("postgres", &[]);
}

#[test]
#[ignore = "needs the onceward binary and MariaDB or MySQL"]
fn the_promise_holds_on_mysql() {
    keeps_the_promise("mysql", &[]);
}

#[test]
#[ignore = "needs the onceward binary and Redis"]
fn the_promise_holds_on_redis() {
    keeps_the_promise("redis", &[]);
}

#[test]
#[ignore = "needs the onceward binary and PostgreSQL"]
fn the_promise_holds_through_the_promotion_of_a_standby() {
    assert!(keeps_the_promise("postgres-standby", &["standby killed"]).contains("standby promoted"));
}

#[test]
#[ignore = "needs the onceward binary, PostgreSQL and PgBouncer"]
fn the_promise_holds_behind_pgbouncer() {
    keeps_the_promise("pgbouncer", &["pooler killed"]);
}

#[test]
#[ignore = "needs the onceward binary and Redis"]
fn the_promise_holds_through_sentinel_failovers() {
    let report = keeps_the_promise("redis-sentinel", &["replica killed", "planned failover"]);
    assert!(report.contains("replica promoted"), "{report}");
}

#[test]
#[ignore = "needs the onceward binary"]
fn proxies_that_rerun_after_a_kill_fail_the_campaign() {
    let (code, report) = campaign(&["--stores=sqlite", "--faults=1", "--overlap=0", "--on-unknown=rerun"]);
    assert_eq!(code, Some(1), "{report}");
    assert!(report.contains("effect twice: ") && !report.contains("effect twice: 0"), "{report}");
}
