//! `onceward check`.

use onceward::store::Scan;
use onceward_servers::{PASSWORD, Redis, free_port};
use serde_json::{Value, json};

use crate::site::{Ran, Site};
use crate::support::{RUNTIME, Script, Upstream};

on_every_store!(a_sound_setup_passes_and_runs_nothing);

fn check(site: &Site, flags: &[&str]) -> Ran {
    Ran::of(site.command(&["check"]).args(flags).env("ONCEWARD_UPSTREAM", site.world.upstream.url()), b"")
}

/// The statuses of config, store, durability, cache, upstream and key spaces.
fn statuses(report: &Value) -> Vec<&str> {
    report["checks"].as_array().unwrap().iter().map(|check| check["status"].as_str().unwrap()).collect()
}

fn a_sound_setup_passes_and_runs_nothing(site: Site) {
    let engine = site.engine();
    let report = check(&site, &["--json", "--cache", "memory://"]).exits(0).json();
    assert_eq!((statuses(&report), &report["ok"]), (vec!["ok"; 6], &json!(true)), "{}", report["checks"]);
    assert_eq!(site.world.upstream.runs(), 0);
    // Other tests share the Redis server, but only a trial record has a blank prefix.
    let trials = Scan { prefix: vec![0; 6], limit: 100, ..Scan::default() };
    assert!(RUNTIME.block_on(engine.store().scan(&trials)).unwrap().records.is_empty());
}

#[test]
fn the_ignore_lists_are_shown() {
    let site = Site::sqlite();
    check(&site, &[]).exits(0).says("ignored headers").says(" traceparent ").says("__stripe_sid");
    let report = check(&site, &["--json"]).exits(0).json();
    assert!(report["built_in"]["ignored_cookies"].as_array().unwrap().contains(&json!("awsalb")));
}

#[test]
fn a_change_of_scope_that_would_lose_keys_fails_and_nothing_is_noted() {
    let site = Site::sqlite();
    let authority = Upstream::answering(|_| Script::new().status(204).header("idempotency-scope", "ann"));
    let proxy = site.launch().defaults(&format!("scope.auth_url = '{}'", authority.url())).start();
    check(&site, &[]).exits(0);
    proxy.post("k").send().fresh(201);
    check(&site, &[]).exits(1).says("previous_scope");
    site.world.write("same.toml", r#"defaults.scope.auth_url = "http://127.0.0.1:2/me""#);
    check(&site, &["--config", "same.toml"]).exits(0).says("no others");
}

#[test]
fn each_setting_is_shown_with_its_layer() {
    let site = Site::sqlite();
    let config = r#"
        defaults = { ttl = "1h", lease = "10s" }
        profiles.payments = { ttl = "2 days", on_conflict = "wait" }
        routes = [{ path = "/pay/{id}", profile = "payments", on_conflict = "reject", key = { required = true } }]"#;
    site.world.write("onceward.toml", config);
    let report = check(&site, &["--config", "onceward.toml", "--json"]).exits(0).json();
    assert_eq!(
        (&report["routes"][0]["path"], &report["routes"][1]["path"]),
        (&json!("/pay/{id}"), &Value::Null)
    );
    for (route, name, value, from) in [
        (0, "on_conflict", json!("reject"), "route"),
        (0, "key.required", json!(true), "route"),
        (0, "ttl", json!("48h"), "profile \"payments\""),
        (0, "lease", json!("10s"), "defaults"),
        (0, "on_unknown", json!("hold"), "built in"),
        (1, "ttl", json!("1h"), "defaults"),
        (1, "key.required", json!(false), "built in"),
    ] {
        let setting = json!({ "name": name, "value": value, "from": from });
        assert!(report["routes"][route]["settings"].as_array().unwrap().contains(&setting), "{setting}");
    }
    let text = check(&site, &["--config", "onceward.toml"]).exits(0).says("Route /pay/{id}\n").out;
    assert!(
        text.lines().any(|line| line.split_whitespace().eq(["ttl", "48h", "profile", "\"payments\""])),
        "{text}"
    );
}

#[test]
fn a_sqlite_store_that_is_yet_to_be_made_is_not_left_behind() {
    let site = Site::sqlite();
    let report = check(&site, &["--json"]).exits(0).says("there is no store at").json();
    assert_eq!(statuses(&report), ["ok", "warning", "ok", "skipped", "ok"]);
    check(&site, &["--store", "sqlite://typo/keys.db"]).exits(1).says("its folder does not exist");
    assert_eq!(site.files(), [""; 0]);
}

#[test]
fn a_failure_does_not_hide_the_next() {
    let (site, port) = (Site::sqlite(), free_port());
    let down = |scheme| format!("{scheme}://app:{PASSWORD}@127.0.0.1:{port}");
    site.world.write("bad.toml", r#"routes = [{ path = "/a", profile = "paymnets" }, { path = "/b" }]"#);
    let (store, cache, upstream) = (down("postgres"), down("redis"), format!("http://127.0.0.1:{port}"));
    let flags = ["--json", "-c", "bad.toml", "--store", &store, "--cache", &cache, "--upstream", &upstream];
    let ran = check(&site, &flags).exits(1).says("paymnets").says("failed: config, store, cache, upstream");
    assert_eq!(statuses(&ran.json()), ["failed", "failed", "skipped", "failed", "failed"]);
    assert_eq!(ran.json()["routes"][0]["path"], "/b");

    let report = check(&site, &["--json", "-c", "bad.toml"]).exits(1).json();
    assert_eq!(statuses(&report), ["failed", "warning", "ok", "skipped", "ok"]);
    let report = check(&site, &["--json", "-c", "absent.toml"]).exits(1).says("absent.toml").json();
    assert_eq!((statuses(&report), &report["ok"]), (vec!["failed"], &json!(false)));
    site.world.write("url.toml", format!("defaults.recover_url = {:?}", down("http")));
    check(&site, &["-c", "url.toml"]).exits(1).says("no user or password");
}

#[test]
#[ignore = "needs Redis"]
fn a_store_that_may_lose_writes_is_a_warning_and_one_that_may_evict_a_failure() {
    let server = Redis::start_with(&["--appendfsync", "everysec"]);
    let site = Site::on(&server.url());
    check(&site, &[]).exits(1).says("appendfsync everysec");
    let _replica = Redis::replica_of(server.port());
    server.wait_for_replicas(1);
    let report =
        check(&site, &["--json", "--cache", &server.url()]).exits(0).says("appendfsync everysec").json();
    assert_eq!(statuses(&report), ["ok", "ok", "warning", "ok", "ok", "ok"]);
    assert_eq!(server.cli(&["KEYS", "*"]), "onceward:replicas");
    server.cli(&["CONFIG", "SET", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"]);
    check(&site, &[]).exits(1).says("noeviction");
}
