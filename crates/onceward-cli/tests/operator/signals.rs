//! The admin listener, its metrics, and the alert rules on them.

use std::process::Command;

use onceward_servers::{PASSWORD, Postgres, Relay, Signal, wait_until};

use crate::site::{Ran, Site, Watched, lose};
use crate::support::Script;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");
const OUTCOMES: [&str; 8] =
    ["success", "replay", "conflict", "mismatch", "failure", "unknown", "store_error", "overloaded"];

on_every_store!(the_admin_listener_is_apart_from_the_traffic);

fn operations(outcome: &str) -> String {
    format!("onceward_operations_total{{outcome=\"{outcome}\"}}")
}

fn series(page: &str) -> Vec<(&str, &str)> {
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let mut series = Vec::from_iter(samples.filter_map(|line| line.rsplit_once(' ')));
    series.sort_unstable();
    series
}

fn the_admin_listener_is_apart_from_the_traffic(site: Site) {
    let watched = Watched::start(site.launch());
    for path in ["/live", "/health", "/health?from=probe"] {
        assert_eq!(watched.admin(path).send().fresh(200).json()["status"], "ok");
    }
    watched.admin("/health").method("HEAD").send().fresh(200);
    let info = watched.admin("/info").send().fresh(200);
    assert!(!info.text().contains(PASSWORD), "{info:?}");
    let info = info.json();
    assert_eq!([&info["namespace"], &info["upstream"]], [&site.namespace, &site.world.upstream.url()]);
    assert_eq!(info["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(info["store"].as_str().unwrap()[..5], site.world.store[..5]);

    watched.admin("/pay").send().fresh(404);
    assert_eq!(watched.admin("/live").method("POST").send().fresh(405).header("allow"), Some("GET, HEAD"));
    assert_eq!(site.world.upstream.runs(), 0);
    watched.proxy.get("/metrics").send().fresh(201);
    assert_eq!(site.world.upstream.last().uri, "/metrics");
}

#[test]
fn a_draining_proxy_is_live_but_not_healthy() {
    let site = Site::sqlite();
    let watched = Watched::start(site.launch().flag("drain", "2m"));
    let request = watched.proxy.post("k").script(Script::new().held()).start();
    site.world.upstream.wait_for_runs(1);
    watched.proxy.process.signal(Signal::Term);
    wait_until("it is draining", || watched.admin("/health").send().json()["status"] == "stopping");
    watched.admin("/health").send().fresh(503);
    watched.admin("/live").send().fresh(200);
    site.world.upstream.release();
    request.finish().fresh(201);
    assert!(watched.proxy.process.wait().success());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_store_outage_shows_in_health_metrics_and_log_and_passes() {
    let relay = Relay::to(&Postgres::shared().new_database());
    let site = Site::on(&relay.url());
    let watched = Watched::start(site.launch().flag("log-level", "debug"));
    relay.cut();
    let health = watched.admin("/health").send().fresh(503);
    assert!(
        health.json()["status"] == "store_unavailable" && !health.text().contains(PASSWORD),
        "{health:?}"
    );
    watched.admin("/live").send().fresh(200);
    watched.proxy.post("k").send().problem(503, "store_unavailable");
    assert_eq!(watched.metric(&operations("store_error")), 1.0);
    assert!(watched.metric("onceward_store_errors_total") > 0.0);

    relay.mend();
    wait_until("it is healthy", || watched.admin("/health").send().status == 200);
    watched.proxy.post("next").send_past(&["store_unavailable"]).fresh(201);
    watched.proxy.process.wait_for_log("the store works again");
    let log = watched.proxy.process.log();
    assert!(log.contains("the store is failing") && !log.contains(PASSWORD), "{log}");
}

#[test]
fn every_series_starts_at_zero_and_requests_add_none() {
    let site = Site::sqlite();
    let watched = Watched::start(site.launch().flag("cache", "memory://"));
    let (proxy, at_start) = (&watched.proxy, watched.metrics());
    // Starting up takes some batches of its own.
    let counts_batches = |name: &str| name.contains("store_duration") || name.contains("store_batch_size");
    assert!(
        series(&at_start).iter().all(|(name, value)| *value == "0" || counts_batches(name)),
        "{at_start}"
    );

    let first = proxy.post("done").send().fresh(201);
    proxy.post("done").send().replay_of(&first);
    proxy.post("done").path("/other").send().problem(422, "request_mismatch");
    proxy.post("failed").script(Script::new().status(400)).send().fresh(400);
    lose(proxy.post("lost"));
    let _running = proxy.post("running").script(Script::new().held()).start();
    site.world.upstream.wait_for_runs(4);
    proxy.post("running").send().problem(409, "in_progress");
    wait_until("the gauge shows the request", || watched.metric("onceward_in_flight") == 1.0);

    assert_eq!(
        OUTCOMES.map(|outcome| watched.metric(&operations(outcome))),
        [1., 1., 1., 1., 1., 1., 0., 0.]
    );
    let gets = |result| watched.metric(&format!("onceward_cache_gets_total{{result=\"{result}\"}}"));
    assert_eq!([gets("hit"), gets("miss")], [2.0, 5.0]);
    assert!(watched.metric("onceward_store_duration_seconds_sum") > 0.0);
    assert!(watched.metric("onceward_store_batch_size_count") >= 7.0);
    let names = |page| Vec::from_iter(series(page).into_iter().map(|(name, _)| name));
    assert_eq!(names(&watched.metrics()), names(&at_start));
}

#[test]
fn the_docs_and_the_alert_rules_name_real_metrics() {
    let site = Site::sqlite();
    let page = Watched::start(site.launch()).metrics();
    let served =
        Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()));
    let read = |file| std::fs::read_to_string(format!("{DEPLOY}/{file}")).unwrap();
    let (manual, rules) = (read("../docs/operations.md"), read("alerts.yaml"));
    for name in &served {
        assert!(manual.contains(&format!("| `{name}")), "{name} is not in the manual");
    }
    let words = rules.split(|character: char| !character.is_ascii_lowercase() && character != '_');
    let used = Vec::from_iter(words.filter(|word| word.starts_with("onceward_")));
    assert!(!used.is_empty() && used.iter().all(|name| served.contains(name)), "{used:?}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_rules() {
    let promtool = |arguments: &[&str], input: &str| {
        Ran::of(Command::new("promtool").args(arguments).current_dir(DEPLOY), input.as_bytes()).exits(0)
    };
    let site = Site::sqlite();
    let watched = Watched::start(site.launch());
    promtool(&["check", "metrics"], &watched.metrics());
    watched.proxy.post("k").send().fresh(201);
    promtool(&["check", "metrics"], &watched.metrics());
    promtool(&["check", "rules", "alerts.yaml"], "").says("SUCCESS");
    promtool(&["test", "rules", "../crates/onceward-cli/tests/operator/alerts.yaml"], "").says("SUCCESS");
}
