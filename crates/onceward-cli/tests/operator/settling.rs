//! Settling one key: which record is meant, and what its state allows.

use onceward::Policy;
use onceward::store::{Action, Op, Owner, RecordId, Write};
use onceward_servers::{Redis, wait_until};

use crate::site::{Site, Watched, info, lose, lose_calls};
use crate::support::{RUNTIME, Script};

on_every_store!(
    a_crash_is_seen_listed_resolved_and_replayed,
    a_released_or_forgotten_key_runs_again,
    a_key_in_the_wrong_state_is_left_alone,
    one_of_several_records_is_never_guessed,
);

fn a_crash_is_seen_listed_resolved_and_replayed(site: Site) {
    let doomed = site.launch().defaults(r#"lease = "1s""#).start();
    let request = doomed.post("pay-7").script(Script::new().held()).start();
    site.world.upstream.wait_for_runs(1);
    doomed.process.kill();
    assert!(request.try_finish().is_err());
    wait_until("the lease has lapsed", || site.record("pay-7")["state"] == "unknown");

    let next = Watched::start(site.launch());
    wait_until("the gauge shows the key", || next.metric("onceward_unknown_keys") == 1.0);
    next.proxy.post("pay-7").send().problem(500, "outcome_unknown");
    site.run(&["keys", "list", "--state", "unknown"]).exits(0).says("pay-7").says("POST /pay");
    let resolve = ["keys", "resolve", "pay-7", "--status", "201", "--body", r#"{"id": 7}"#];
    site.run(&resolve).exits(0).says("Resolved pay-7");

    let retry = next.proxy.post("pay-7").send();
    assert_eq!((retry.status, &*retry.text()), (201, r#"{"id": 7}"#));
    assert!(retry.is_replay() && retry.header("content-type") == Some("application/json"), "{retry:?}");
    next.proxy.post("pay-7").body("{}").send().problem(422, "request_mismatch");
    assert_eq!(site.world.upstream.runs(), 1);
    site.run(&["keys", "list", "--state", "unknown"]).exits(0).says("No unknown keys");
}

fn a_released_or_forgotten_key_runs_again(site: Site) {
    let proxy = site.launch().start();
    lose(proxy.post("k"));
    assert_eq!(site.json(&["keys", "release", "k"])["released"][0]["key"], "k");
    site.run(&["keys", "release", "k"]).exits(4).says("the key is released");
    assert_eq!((site.keys(&[]).len(), site.keys(&["--state", "released"]).len()), (0, 1));
    let second = proxy.post("k").send().fresh(201);
    proxy.post("k").send().replay_of(&second);

    assert_eq!(site.json(&["keys", "forget", "k"])["forgotten"]["state"], "done");
    site.run(&["keys", "forget", "k"]).exits(3);
    proxy.post("k").send().fresh(201);
    assert_eq!(site.world.upstream.runs(), 3);
}

fn a_key_in_the_wrong_state_is_left_alone(site: Site) {
    let proxy = site.launch().start();
    let done = proxy.post("done").send().fresh(201);
    lose(proxy.post("lost"));
    let running = proxy.post("running").script(Script::new().held()).start();
    site.world.upstream.wait_for_runs(3);

    for key in ["done", "running"] {
        site.run(&["keys", "release", key]).exits(4).says(&format!("the key is {key}"));
        site.run(&["keys", "resolve", key, "--status", "200"]).exits(4).says(&format!("the key is {key}"));
    }
    site.run(&["keys", "forget", "running"]).exits(4).says("wait until it ends");
    site.run(&["keys", "forget", "lost"]).exits(4).says("release or resolve it");
    site.run(&["keys", "resolve", "absent", "--status", "200"]).exits(3);

    site.world.upstream.release();
    let finished = running.finish().fresh(201);
    proxy.post("running").send().replay_of(&finished);
    proxy.post("done").send().replay_of(&done);
    proxy.post("lost").send().problem(500, "outcome_unknown");
}

fn one_of_several_records_is_never_guessed(site: Site) {
    let proxy = site.launch().defaults(r#"scope = { header = "X-User" }"#).start();
    let from = |user| proxy.post("k").header("x-user", user);
    ["ann", "bob", "cy"].map(from).into_iter().for_each(lose);
    lose_calls(&site.engine(), Policy::new(), ["k"]);
    let id_of = |scope| site.json(&["keys", "show", "k", "--scope", scope])["keys"][0]["id"].clone();
    let bobs = id_of("bob").as_str().unwrap().to_owned();

    assert_eq!(site.json(&["keys", "show", "k"])["keys"].as_array().unwrap().len(), 4);
    for change in [&["release", "k"][..], &["resolve", "k", "--status", "200"], &["forget", "k"]] {
        site.run(&[&["keys"], change].concat())
            .exits(5)
            .says("4 records")
            .says("--id or --scope")
            .says(&bobs);
    }
    site.run(&["keys", "release", "k", "--scope", "dan"]).exits(3);
    site.run(&["keys", "release", "other", "--id", &bobs]).exits(3);
    site.run(&["keys", "release", "--id", &bobs, "--scope", "ann"]).exits(3);
    assert_eq!(site.keys(&["--state", "unknown"]).len(), 4);

    site.run(&["keys", "resolve", "k", "--scope", "ann", "--status", "200", "--body", "for ann"]).exits(0);
    site.run(&["keys", "release", "--id", &bobs]).exits(0);
    site.run(&["keys", "release", "k", "--scope", ""]).exits(0).says("(charge)");
    assert_eq!(from("ann").send().text(), "for ann");
    from("bob").send().fresh(201);
    from("cy").send().problem(500, "outcome_unknown");
}

#[test]
#[ignore = "needs Redis"]
fn forgetting_drops_the_cached_copy_or_nothing() {
    let (site, cache) = (Site::sqlite(), Redis::start());
    let proxy = site.launch().flag("cache", cache.url()).start();
    let first = proxy.post("k").send().fresh(201);
    wait_until("the copy is cached", || {
        proxy.post("k").send().replay_of(&first);
        cache.cli(&["DBSIZE"]) == "1"
    });

    cache.kill();
    site.run(&["keys", "forget", "k", "--cache", &cache.url()]).exits(1);
    assert_eq!(site.record("k")["state"], "done");
    cache.restart();
    assert_eq!(cache.cli(&["DBSIZE"]), "1");
    site.run(&["keys", "forget", "k", "--cache", &cache.url()]).exits(0);
    assert_eq!(cache.cli(&["DBSIZE"]), "0");
    proxy.post("k").send().fresh(201);
}

#[test]
fn an_unreadable_record_is_listed_and_only_released_by_name() {
    let site = Site::sqlite();
    let engine = site.engine();
    lose_calls(&engine, Policy::new(), ["sound"]);
    let mut id = info(&engine, "sound").id.0;
    id[6..].fill(7);
    let (lease, keep) = (std::time::Duration::ZERO, std::time::Duration::from_secs(3600));
    let damaged = Write { owner: Owner::random(), head: vec![200].into(), result: None, lease, keep };
    RUNTIME
        .block_on(engine.store().apply(&[Op { id: RecordId(id), action: Action::Claim(damaged) }]))
        .unwrap();

    let id = RecordId(id).to_string();
    site.run(&["keys", "list"]).exits(0).says(&format!("unreadable; --id {id}"));
    site.run(&["keys", "show", "--id", &id]).exits(0).says("later version");
    site.run(&["keys", "resolve", "--id", &id, "--result", "1"]).exits(4).says("can't be read");
    site.run(&["keys", "release", "--until", "2999-01-01T00:00Z", "--yes"]).exits(0).says("Released 1 key.");
    site.run(&["keys", "release", "--id", &id]).exits(0);
    assert!(site.keys(&[]).is_empty());
}
