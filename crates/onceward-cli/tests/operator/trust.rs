//! A store that forgets, or takes no writes, under running proxies.

use onceward_servers::{Postgres, Redis, wait_until};

use crate::site::{Site, Watched};
use crate::support::Script;

fn wait_for_health(watched: &Watched, status: &str) {
    wait_until(status, || watched.admin("/health").send().json()["status"] == status);
    watched.admin("/health").send().fresh(if status == "ok" { 200 } else { 503 });
}

#[test]
#[ignore = "needs Redis"]
fn a_store_that_has_lost_its_records_is_refused_until_the_loss_is_accepted() {
    let redis = Redis::start();
    let site = Site::on(&redis.url());
    let (watched, other) = (Watched::start(site.launch()), site.launch().start());
    watched.proxy.post("k").send().fresh(201);
    redis.cli(&["FLUSHALL"]);
    let _newcomer = site.launch().start();

    wait_for_health(&watched, "store_lost_records");
    wait_until("the gauge shows it", || watched.metric("onceward_store_unfit") == 1.0);
    other.process.wait_for_log("onceward accept-loss");
    for proxy in [&watched.proxy, &other] {
        proxy.post("k").send().problem(503, "store_unavailable");
        proxy.keyless().send().fresh(201);
    }
    site.run(&["accept-loss"]).exits(4).says("--yes");
    wait_for_health(&watched, "store_lost_records");
    assert_eq!(site.world.upstream.runs(), 3);

    site.run(&["accept-loss", "--yes"]).exits(0).says(&site.namespace);
    let second = other.post("k").send_past(&["store_unavailable"]).fresh(201);
    wait_for_health(&watched, "ok");
    watched.proxy.post("k").send().replay_of(&second);
    assert_eq!(site.keys(&[]), ["k"]);
}

#[test]
#[ignore = "needs Redis"]
fn a_volatile_store_is_warned_of_and_its_loss_is_only_logged() {
    let redis = Redis::start_with(&["--appendonly", "no"]);
    let site = Site::on(&format!("{}?volatile=true", redis.url()));
    let watched = Watched::start(site.launch());
    watched.proxy.process.wait_for_log("the store can lose records");
    watched.proxy.post("k").send().fresh(201);
    redis.cli(&["FLUSHALL"]);
    watched.proxy.process.wait_for_log("the volatile store has lost its records");
    watched.proxy.post("k").send().fresh(201);
    wait_for_health(&watched, "ok");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_read_only_database_is_unhealthy_and_its_reads_do_not_end_the_outage() {
    let (server, url) = (Postgres::shared(), Postgres::shared().new_database());
    let (site, name) = (Site::on(&url), url.rsplit('/').next().unwrap().split('?').next().unwrap());
    let watched = Watched::start(site.launch());
    let set_read_only = |setting: &str| {
        let alter = format!("ALTER DATABASE {name} SET default_transaction_read_only = {setting}");
        server.sql(&url, &format!("BEGIN READ WRITE; {alter}; COMMIT"));
        let others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
        server.sql(&url, &format!("SELECT pg_terminate_backend(pid) FROM {others}"));
    };
    set_read_only("on");
    wait_for_health(&watched, "store_unwritable");
    for key in ["1", "2", "3"] {
        watched.proxy.post(key).send().problem(503, "store_unavailable");
        wait_for_health(&watched, "store_unwritable");
    }
    let count = |line| watched.proxy.process.log().matches(line).count();
    assert_eq!([count("the store is failing"), count("the store works again")], [1, 0]);

    set_read_only("off");
    wait_for_health(&watched, "ok");
    watched.proxy.post("1").send_past(&["store_unavailable", "in_progress"]).fresh(201);
    watched.proxy.process.wait_for_log("the store works again");
}

#[test]
#[ignore = "needs Redis"]
fn a_response_that_the_store_never_takes_is_done_with_its_status() {
    let redis = Redis::start();
    let site = Site::on(&redis.url());
    let watched = Watched::start(site.launch());
    redis.cli(&["CONFIG", "SET", "proto-max-bulk-len", "1mb"]);
    watched.proxy.post("large").script(Script::new().status(202).padded(2_000_000)).send().fresh(202);
    let small = watched.proxy.post("small").send().fresh(201);
    wait_until("it is given up", || watched.metric("onceward_dropped_results_total") == 1.0);
    let answer = watched.proxy.post("large").send().problem(410, "response_not_stored");
    assert_eq!(answer.json()["original_status"], 202);
    watched.proxy.post("small").send().replay_of(&small);
}

#[test]
#[ignore = "needs Redis"]
fn a_retry_just_after_an_empty_restart_does_not_run() {
    let redis = Redis::start();
    let site = Site::on(&redis.url());
    let proxy = site.launch().start();
    proxy.post("k").send().fresh(201);
    redis.cli(&["FLUSHALL"]);
    redis.restart();
    while !proxy.process.log().contains("the store has lost its records") {
        proxy.post("k").send().problem(503, "store_unavailable");
    }
    assert_eq!(site.world.upstream.runs(), 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn keys_that_were_refused_while_the_standby_was_away_run_when_it_is_back() {
    let server = Postgres::start();
    let url = server.new_database();
    let site = Site::on(&url);
    let watched = Watched::start(site.launch().defaults(r#"lease = "1s""#));
    let set_standby = |name: &str| {
        server.sql(&url, &format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"));
        server.sql(&url, "SELECT pg_reload_conf()");
    };
    set_standby("away");
    wait_until("writes stall", || watched.admin("/health").send().status == 503);
    let keys = ["1", "2", "3", "4", "5", "6"];
    for wave in keys.chunks(3) {
        for call in Vec::from_iter(wave.iter().map(|key| watched.proxy.post(key).start())) {
            call.finish().problem(503, "store_unavailable");
        }
    }

    set_standby("");
    for key in &keys[..2] {
        watched.proxy.post(key).send_past(&["store_unavailable", "in_progress"]).fresh(201);
    }
    wait_until("the other claims are undone", || site.keys(&[]) == keys[..2]);
    assert_eq!(site.world.upstream.runs(), 2);
}
