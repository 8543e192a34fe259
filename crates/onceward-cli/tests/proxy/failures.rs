//! Clients that leave, upstreams that fail, crashes and shutdowns.

use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use onceward_servers::{Signal, free_port, wait_until};

use crate::support::{Rest, Script, Seen, Upstream, World};
use crate::wire::{Wire, assert_has};

#[test]
fn work_goes_on_when_its_client_hangs_up() {
    let world = World::new();
    let proxy = world.proxy("");
    let first = proxy.post("k").script(Script::new().held()).start();
    world.upstream.wait_for_runs(1);
    drop(first);
    proxy.post("k").send().problem(409, "in_progress");
    world.upstream.release();
    assert!(proxy.post("k").send_past(&["in_progress"]).is_replay());
    assert_eq!(world.upstream.runs(), 1);
}

#[test]
fn work_that_outlasts_its_lease_keeps_the_key() {
    let world = World::new();
    let proxy = world.proxy(r#"lease = "1s""#);
    let _first = proxy.post("k").script(Script::new().held()).start();
    world.upstream.wait_for_runs(1);
    sleep(Duration::from_millis(1500));
    // On a slow machine a renewal can come late. Without any, the key would stay unknown.
    proxy.post("k").send_past(&["outcome_unknown"]).problem(409, "in_progress");
}

#[test]
fn a_crash_loses_no_answer_and_holds_what_was_running() {
    let world = World::new();
    let crashing = world.proxy(r#"lease = "1s""#);
    let answered = crashing.post("answered").send().fresh(201);
    let _running = crashing.post("running").script(Script::new().held()).start();
    world.upstream.wait_for_runs(2);
    crashing.process.kill();

    let holding = world.proxy("");
    holding.post("answered").send().replay_of(&answered);
    holding.post("running").send_past(&["in_progress"]).problem(500, "outcome_unknown");
    assert_eq!(world.upstream.runs(), 2);
    world.proxy(r#"on_unknown = "rerun""#).post("running").send().fresh(201);
    assert_eq!(world.upstream.last().header("idempotency-attempt"), Some("2"));
}

#[test]
fn a_lost_answer_is_unknown_whatever_the_status_table_says() {
    let world = World::new();
    let proxy = world.proxy("keep = [\"2xx\", \"502\"]\nunknown = []");
    proxy.post("k").script(Script::new().hang_up()).send().problem(502, "outcome_unknown");
    proxy.post("k").send().problem(500, "outcome_unknown");
    assert_eq!(world.upstream.runs(), 1);
}

#[test]
fn only_a_guarded_request_is_told_to_retry_a_lost_answer() {
    let world = World::new();
    let proxy = world.proxy(r#"on_unknown = "rerun""#);
    for (call, retryable) in [(proxy.post("k"), true), (proxy.keyless(), false)] {
        let lost = call.script(Script::new().hang_up()).send().problem(502, "outcome_unknown");
        assert_eq!(lost.json()["retryable"], retryable);
    }
}

#[test]
fn an_unreachable_upstream_leaves_the_key_free() {
    let (world, port) = (World::new(), free_port());
    let proxy = world.launch().flag("upstream", format!("http://127.0.0.1:{port}")).start();
    assert_eq!(proxy.post("k").send().problem(502, "upstream_unreachable").json()["retryable"], true);
    let _upstream = Upstream::listen(port, None, Seen::script);
    proxy.post("k").send().fresh(201);
}

#[test]
fn a_body_that_breaks_aborts_its_connection_and_is_unknown() {
    let world = World::new();
    let proxy = world.proxy("");
    let broken = || Script::new().streamed(Rest::Broken);
    let calls = [proxy.post("1"), proxy.post("2").http2(), proxy.keyless(), proxy.keyless().http2()];
    let pending = calls.map(|call| call.script(broken()).start());
    pending.iter().for_each(|call| call.wait_for_bytes(1));
    world.upstream.release();
    assert!(pending.into_iter().all(|call| call.try_finish().is_err()));
    for key in ["1", "2"] {
        proxy.post(key).send().problem(500, "outcome_unknown");
    }
}

#[test]
fn the_timeout_counts_silence_and_not_duration() {
    let world = World::new();
    let proxy = world.proxy(r#"timeout = "2s""#);
    let [silent, stalled, dripping] = [
        ("silent", Script::new().held()),
        ("stalled", Script::new().streamed(Rest::Held)),
        ("dripping", Script::new().streamed(Rest::Dripping(15))),
    ]
    .map(|(key, script)| proxy.post(key).script(script).start());
    silent.finish().problem(504, "outcome_unknown");
    assert!(stalled.try_finish().is_err());
    for key in ["silent", "stalled"] {
        proxy.post(key).send().problem(500, "outcome_unknown");
    }
    let first = dripping.finish().fresh(201);
    proxy.post("dripping").send().replay_of(&first);
}

#[test]
fn a_long_unguarded_upload_is_no_silence() {
    let world = World::new();
    let proxy = world.proxy(r#"timeout = "2s""#);
    let mut client = Wire::to(proxy.port);
    client.send("PUT /file HTTP/1.1\r\nHost: api\r\nTransfer-Encoding: chunked\r\n\r\n");
    for _ in 0..15 {
        sleep(Duration::from_millis(200));
        client.send("1\r\nx\r\n");
    }
    assert_has(&client.send("0\r\n\r\n").head(), &["201 created"]);
}

#[test]
fn sigterm_stops_accepting_and_records_all_guarded_work() {
    let world = World::new();
    let proxy = world.launch().flag("drain", "1h").start();
    let [staying, leaving] =
        ["stays", "leaves"].map(|key| proxy.post(key).script(Script::new().held()).start());
    world.upstream.wait_for_runs(2);
    drop(leaving);
    proxy.process.signal(Signal::Term);
    wait_until("the port closes", || TcpStream::connect(("127.0.0.1", proxy.port)).is_err());
    world.upstream.release();
    let first = staying.finish().fresh(201);
    assert!(proxy.process.wait().success());

    let successor = world.proxy("");
    successor.post("stays").send().replay_of(&first);
    assert!(successor.post("leaves").send().is_replay());
}

#[test]
fn idle_connections_do_not_hold_a_shutdown_up() {
    let world = World::new();
    let proxy = world.launch().flag("drain", "1h").start();
    let [_mute, mut halfway, mut kept_alive] = [(); 3].map(|()| Wire::to(proxy.port));
    halfway.send("POST /pa");
    kept_alive.post("k", &[]).head();
    proxy.process.signal(Signal::Int);
    halfway.socket().set_read_timeout(Some(Duration::from_secs(15))).unwrap();
    assert_eq!(halfway.rest(), "");
    assert!(proxy.process.wait().success());
}

#[test]
fn work_that_outlasts_the_drain_is_named_and_unknown_and_fails_the_exit() {
    let world = World::new();
    let proxy = world.launch().flag("drain", "200ms").defaults(r#"lease = "1h""#).start();
    let _first = proxy.post("k").script(Script::new().held()).start();
    world.upstream.wait_for_runs(1);
    proxy.process.signal(Signal::Term);
    assert_eq!(proxy.process.wait().code(), Some(1));
    assert_has(&proxy.process.log(), &["the drain has lost a key", r#"key="k""#]);
    world.proxy("").post("k").send().problem(500, "outcome_unknown");
}

#[test]
fn an_unguarded_request_that_outlasts_the_drain_loses_no_key() {
    let world = World::new();
    let proxy = world.launch().flag("drain", "200ms").start();
    proxy.post("k").send().fresh(201);
    let _endless = proxy.keyless().script(Script::new().held()).start();
    world.upstream.wait_for_runs(2);
    proxy.process.signal(Signal::Term);
    assert!(proxy.process.wait().success());
}
