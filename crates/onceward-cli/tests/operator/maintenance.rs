//! `sweep`, `migrate` and `completions`, and stores that commands can't use.

use std::process::Command;
use std::time::Duration;

use onceward::store::{Action, Op, Owner, RecordId, Reply, Write};
use onceward::{Engine, Policy};
use onceward_servers::{Mysql, PASSWORD, Postgres, free_port, wait_until};

use crate::site::{Ran, Site, lose_calls, piped};
use crate::support::{RUNTIME, onceward};

const ON_A_STORE: [&[&str]; 6] = [
    &["keys", "list"],
    &["keys", "show", "k"],
    &["keys", "release", "k"],
    &["keys", "resolve", "k", "--status", "200"],
    &["keys", "forget", "k"],
    &["sweep"],
];

on_every_store!(a_sweep_deletes_only_expired_records, migrating_twice_keeps_the_records);

fn leave_expired(engine: &Engine, count: usize) {
    let expiring = |_| {
        let (owner, lease, keep) = (Owner::random(), Duration::ZERO, Duration::from_millis(1));
        let id = RecordId([owner.0, owner.0].concat().try_into().unwrap());
        Op { id, action: Action::Claim(Write { owner, head: "x".into(), result: None, lease, keep }) }
    };
    for batch in Vec::from_iter((0..count).map(expiring)).chunks(400) {
        RUNTIME.block_on(engine.store().apply(batch)).unwrap();
        let reads = Vec::from_iter(batch.iter().map(|op| Op { id: op.id, action: Action::Read }));
        wait_until("they have expired", || {
            RUNTIME
                .block_on(engine.store().apply(&reads))
                .unwrap()
                .iter()
                .all(|reply| *reply == Reply::Absent)
        });
    }
}

fn a_sweep_deletes_only_expired_records(site: Site) {
    let engine = site.engine();
    lose_calls(&engine, Policy::new(), ["held"]);
    leave_expired(&engine, 1200);
    if site.world.store.starts_with("redis") {
        site.run(&["sweep"]).exits(0).says("deletes expired records itself");
    } else {
        assert_eq!(site.run(&["sweep"]).exits(0).says("Deleted 1200 expired records").err, "");
    }
    assert_eq!(site.json(&["sweep"])["swept"], 0);
    assert_eq!(site.keys(&[]), ["held"]);
}

fn migrating_twice_keeps_the_records(site: Site) {
    let done = if site.world.store.starts_with("redis") { "Redis has no schema" } else { "is up to date" };
    site.run(&["migrate"]).exits(0).says(done);
    assert!(site.keys(&[]).is_empty());
    lose_calls(&site.engine(), Policy::new(), ["k"]);
    assert!(site.json(&["migrate"])["schema"].is_string());
    assert_eq!(site.keys(&[]), ["k"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_sweep_shows_progress_on_a_terminal() {
    let site = Site::sqlite();
    leave_expired(&site.engine(), 1200);
    let mut terminal = Command::new("script");
    terminal.args(["-qec", r#""$BINARY" sweep --store "$STORE""#, "/dev/null"]).env("SHELL", "/bin/sh");
    terminal.env("BINARY", onceward().get_program()).env("STORE", &site.world.store);
    Ran::of(&mut terminal, b"").exits(0).says("\r1000 deleted so far").says("Deleted 1200");
}

#[test]
fn no_other_command_sweeps() {
    let site = Site::sqlite();
    let engine = site.engine();
    lose_calls(&engine, Policy::new(), ["k"]);
    leave_expired(&engine, 3);
    let waiting = piped(&mut site.command(&["keys", "release", "--since", "1h"])).spawn().unwrap();
    // A background sweeper would start after one second. A slow machine can only hide it, and never fails the test.
    std::thread::sleep(Duration::from_secs(2));
    Ran::from(waiting.wait_with_output().unwrap()).exits(4);
    assert_eq!(site.json(&["sweep"])["swept"], 3);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_printed_schema_serves_a_postgres_role_that_may_create_nothing() {
    let server = Postgres::shared();
    let (url, site) = (server.new_database(), Site::sqlite());
    server.sql(&url, &format!("CREATE SCHEMA ops; CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'"));
    server.sql(&url, "GRANT USAGE ON SCHEMA ops TO app");
    let store =
        format!("postgres://app:{PASSWORD}@{}?schema=ops&table=keys", url.rsplit('@').next().unwrap());
    site.run(&["migrate", "--store", &store]).exits(1).says("migrate --print");

    server.sql(&url, &site.run(&["migrate", "--print", "--store", &store]).exits(0).out);
    server.sql(&url, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA ops TO app");
    Site::on(&store).launch().start().post("k").send().fresh(201);
    assert_eq!(
        server.sql(&url, "SELECT count(*) FROM ops.keys WHERE position('POST /pay' IN head) > 0"),
        "1"
    );
}

#[test]
#[ignore = "needs MySQL or MariaDB"]
fn the_printed_schema_serves_a_mysql_user_who_may_create_nothing() {
    let server = Mysql::shared();
    let (url, site) = (server.new_database(), Site::sqlite());
    let rights = "GRANT SELECT, INSERT, UPDATE, DELETE ON * TO app@'127.0.0.1'";
    server.sql(&url, &format!("CREATE USER app@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'; {rights}"));
    let store = format!("mysql://app:{PASSWORD}@{}?table=held", url.rsplit('@').next().unwrap());
    site.run(&["migrate", "--store", &store]).exits(1).says("migrate --print");

    server.sql(&url, &site.run(&["migrate", "--print", "--store", &store]).exits(0).out);
    Site::on(&store).launch().start().post("k").send().fresh(201);
    assert_eq!(server.sql(&url, "SELECT count(*) FROM held WHERE position('POST /pay' IN head) > 0"), "1");
}

#[test]
fn printing_the_schema_opens_no_store() {
    let (site, port) = (Site::sqlite(), free_port());
    site.run(&["migrate", "--print"]).exits(0).says("CREATE TABLE");
    for scheme in ["postgres", "mysql"] {
        let store = format!("{scheme}://app:{PASSWORD}@127.0.0.1:{port}/shop?table=held");
        let script = site.run(&["migrate", "--print", "--store", &store]).exits(0).says("held").out;
        assert_eq!(site.json(&["migrate", "--print", "--store", &store])["sql"], script);
    }
    let redis = site.run(&["migrate", "--print", "--store", &format!("redis://127.0.0.1:{port}")]);
    assert_eq!(redis.exits(0).says("Redis has no schema").out, "");
    site.run(&["migrate", "--print", "--store", "sqlite://x.db?table=a;b"]).exits(1).says("name of a table");
    assert!(site.files().is_empty());
}

#[test]
fn a_mistyped_sqlite_store_is_not_made() {
    let site = Site::sqlite();
    site.run(&["migrate", "--store", "sqlite://other.db?table=other"]).exits(0);
    let empty = site.world.write("empty.db", "");
    let stores = [
        "sqlite://kesy.db",
        "SQLite:kesy.db?mode=rwc",
        "sqlite://no/keys.db",
        "sqlite://empty.db",
        "sqlite://other.db",
    ];
    for (command, store) in ON_A_STORE.iter().flat_map(|command| stores.map(|store| (command, store))) {
        site.run(&[command, &["--store", store][..]].concat()).exits(1).says("there is no store at /");
    }
    Ran::of(site.command(&["keys", "list"]).env_remove("ONCEWARD_STORE"), b"").exits(1).says("onceward.db");
    assert!(
        site.files().iter().all(|file| file == "empty.db" || file.starts_with("other.db")),
        "{:?}",
        site.files()
    );
    assert_eq!(std::fs::read(empty).unwrap(), b"");
    site.run(&["keys", "list", "--store", "sqlite://other.db?table=other"]).exits(0).says("No keys");
    site.run(&["keys", "list", "--store", "sqlite::memory:"]).exits(1).says("needs the path of a file");
}

#[test]
fn the_memory_store_is_refused_with_the_reason() {
    let site = Site::on("memory://");
    for command in ON_A_STORE.into_iter().chain([&["migrate"][..], &["migrate", "--print"], &["check"]]) {
        site.run(command).exits(1).says("inside the one process");
    }
}

#[test]
fn a_store_that_is_down_is_a_failure_and_shows_no_password() {
    let port = free_port();
    for scheme in ["postgres", "mysql", "redis"] {
        let site = Site::on(&format!("{scheme}://app:{PASSWORD}@127.0.0.1:{port}/0"));
        assert_eq!(site.run(&["keys", "list", "--json"]).exits(1).says(&port.to_string()).out, "");
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    let site = Site::sqlite();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        site.run(&["completions", shell]).exits(0).says("resolve").says("body-file");
    }
    let script = site.run(&["completions", "bash"]).out;
    let ask =
        "COMP_WORDS=(onceward keys rel); COMP_CWORD=2; _onceward onceward rel keys; echo ${COMPREPLY[@]}";
    let answer = Ran::of(&mut Command::new("bash"), format!("{script}\n{ask}").as_bytes());
    assert_eq!(answer.exits(0).out, "release\n");
    site.run(&["completions", "cmd"]).exits(2).says("bash");
}
