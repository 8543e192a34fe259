//! Shared stores behind a link that fails.

use onceward_servers::{PASSWORD, Relay};

use crate::support::{Proxy, Script, World};

const PASSING: &[&str] = &["in_progress", "store_unavailable"];

/// The lease is so long that a key which was left stuck fails the test.
fn behind_relay(store: &str) -> (World, Relay, Proxy) {
    let (world, relay) = (World::on(store), Relay::to(store));
    let proxy = world.launch().flag("store", relay.url()).defaults(r#"lease = "1h""#).start();
    proxy.post("warm-up").send().fresh(201);
    (world, relay, proxy)
}

/// MySQL gets some values as hex digits.
fn lose_reply_to(relay: &Relay, text: &str) {
    relay.drop_reply_to_any(&[text.as_bytes(), hex::encode(text).as_bytes()]);
}

fn a_lost_reply_to_a_claim_leaves_one_run_and_no_stuck_key(store: &str) {
    let (world, relay, proxy) = behind_relay(store);
    lose_reply_to(&relay, "the-claimed-key");
    let first = proxy.post("the-claimed-key").send_past(PASSING).fresh(201);
    proxy.post("the-claimed-key").send_past(PASSING).replay_of(&first);
    assert_eq!((relay.dropped(), world.upstream.runs()), (1, 2));
}

fn a_lost_reply_to_a_completion_leaves_one_run_and_no_stuck_key(store: &str) {
    let (world, relay, proxy) = behind_relay(store);
    lose_reply_to(&relay, "the-stored-body");
    let first = proxy.post("k").script(Script::new().body("the-stored-body")).send().fresh(201);
    proxy.post("k").send_past(PASSING).replay_of(&first);
    onceward_servers::wait_until("the reply is lost", || relay.dropped() == 1);
    assert_eq!(world.upstream.runs(), 2);
}

fn outage(store: &str, begin: fn(&Relay)) {
    let (world, relay, proxy) = behind_relay(store);
    let running = proxy.post("running").script(Script::new().held()).start();
    world.upstream.wait_for_runs(2);
    begin(&relay);
    let refused = proxy.post("refused").start();
    world.upstream.release();
    assert!(refused.finish().problem(503, "store_unavailable").header("retry-after").is_some());
    let first = running.finish().fresh(201);
    proxy.keyless().send().fresh(201);
    assert_eq!(world.upstream.runs(), 3);

    relay.mend();
    world.proxy("").post("running").send_past(PASSING).replay_of(&first);
    proxy.post("refused").send_past(PASSING).fresh(201);
    assert_eq!(world.upstream.runs(), 4);
    assert!(!proxy.process.log().contains(PASSWORD));
}

fn a_store_that_is_down_runs_nothing_and_service_resumes(store: &str) {
    outage(store, Relay::cut);
}

fn a_store_that_is_frozen_runs_nothing_and_service_resumes(store: &str) {
    outage(store, Relay::stall);
}

macro_rules! on {
    ($name:ident, $needs:literal, $start:expr) => {
        mod $name {
            on!(@each $needs, $start;
                a_lost_reply_to_a_claim_leaves_one_run_and_no_stuck_key
                a_lost_reply_to_a_completion_leaves_one_run_and_no_stuck_key
                a_store_that_is_down_runs_nothing_and_service_resumes
                a_store_that_is_frozen_runs_nothing_and_service_resumes
            );
        }
    };
    (@each $needs:literal, $start:expr; $($rule:ident)*) => {$(
        #[test]
        #[ignore = $needs]
        fn $rule() {
            let (_server, url) = $start;
            super::$rule(&url);
        }
    )*};
}

fn new_redis() -> (onceward_servers::Redis, String) {
    let redis = onceward_servers::Redis::start();
    let url = redis.url();
    (redis, url)
}

on!(postgres, "needs PostgreSQL", ((), onceward_servers::Postgres::shared().new_database()));
on!(mysql, "needs MariaDB or MySQL", ((), onceward_servers::Mysql::shared().new_database()));
on!(redis, "needs Redis", super::new_redis());
