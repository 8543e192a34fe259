//! What a retry gets.

use crate::support::{Rest, Script, World, new_key};

#[test]
fn a_retry_is_replayed_under_either_spelling_of_its_key() {
    let world = World::new();
    let proxy = world.proxy("");
    let first = proxy.post("k").send().fresh(201);
    assert_eq!(world.upstream.last().body, r#"{"sum":1}"#);
    proxy.post("k").send().replay_of(&first);
    proxy.post("\"k\"").send().replay_of(&first);
    proxy.post("K").send().fresh(201);
    assert_eq!(world.upstream.runs(), 2);
}

#[test]
fn reads_and_keyless_writes_run_each_time() {
    let world = World::new();
    let proxy = world.proxy("");
    for call in [proxy.keyless(), proxy.post("k").method("GET"), proxy.post("k").method("OPTIONS")] {
        call.send().fresh(201);
        call.send().fresh(201);
    }
    assert_eq!(world.upstream.runs(), 6);
}

#[test]
fn a_missing_or_invalid_key_runs_nothing() {
    let world = World::new();
    let proxy = world.proxy("key = { required = true }");
    proxy.keyless().send().problem(400, "key_missing");
    proxy.post(&"k".repeat(256)).send().problem(400, "key_invalid");
    proxy.post("a").another_header("idempotency-key", "b").send().problem(400, "key_invalid");
    assert_eq!(world.upstream.runs(), 0);
    proxy.post(&"k".repeat(255)).send().fresh(201);
}

#[test]
fn a_key_reused_for_another_request_is_a_mismatch() {
    let world = World::new();
    let proxy = world.proxy("");
    let call = || proxy.post("k");
    let first = call().send().fresh(201);
    for other in [call().body("{}"), call().path("/refund"), call().path("/pay?dry"), call().method("PUT")] {
        other.send().problem(422, "request_mismatch");
    }
    call().header("host", "other.example").send().problem(422, "request_mismatch");
    call().send().replay_of(&first);
    assert_eq!(world.upstream.runs(), 1);
}

#[test]
fn bodies_are_compared_by_meaning() {
    let world = World::new();
    let proxy = world.proxy("");
    let json = [
        r#"{"sum":250,"id":9007199254740993,"to":"ü"}"#,
        r#"{ "to": "\u00fc", "id": 9007199254740993, "sum": 2.5e2 }"#,
        r#"{"sum":250,"id":9007199254740992,"to":"ü"}"#,
    ];
    let form = ["sum=1&to=x+y", "to=x%20y&sum=1", "sum=1&to=x%2By"];
    for (media, [one, same, other]) in
        [("application/json", json), ("application/x-www-form-urlencoded", form)]
    {
        let call = |body| proxy.post(media).header("content-type", media).body(body).send();
        call(same).fresh(201);
        assert!(call(one).is_replay());
        call(other).problem(422, "request_mismatch");
    }
}

#[test]
fn a_duplicate_in_flight_is_told_to_retry() {
    let world = World::new();
    let proxy = world.proxy("");
    let first = proxy.post("k").script(Script::new().held()).start();
    world.upstream.wait_for_runs(1);
    assert!(proxy.post("k").send().problem(409, "in_progress").header("retry-after").is_some());
    proxy.post("k").body("{}").send().problem(422, "request_mismatch");
    world.upstream.release();
    let first = first.finish().fresh(201);
    proxy.post("k").send().replay_of(&first);
}

#[test]
fn waiting_racers_on_two_instances_share_one_run() {
    let world = World::new();
    let proxies = [(); 2].map(|()| world.proxy(r#"on_conflict = "wait""#));
    let racers: Vec<_> =
        (0..50).map(|i| proxies[i % 2].post("k").script(Script::new().held()).start()).collect();
    world.upstream.wait_for_runs(1);
    world.upstream.release();
    let (replays, fresh): (Vec<_>, Vec<_>) =
        racers.into_iter().map(|racer| racer.finish()).partition(|reply| reply.is_replay());
    assert_eq!((fresh.len(), world.upstream.runs()), (1, 1));
    replays.into_iter().for_each(|reply| drop(reply.replay_of(&fresh[0])));
}

#[test]
fn the_upstreams_status_decides_what_a_retry_gets() {
    let world = World::new();
    let proxy = world.proxy("");
    let answered = |status| {
        let key = new_key();
        let first = proxy.post(&key).script(Script::new().status(status)).send().fresh(status);
        (first, proxy.post(&key).send())
    };
    for (first, retry) in [200, 204, 303, 402].map(answered) {
        retry.replay_of(&first);
    }
    for (_, retry) in [307, 400, 401, 429, 501].map(answered) {
        retry.fresh(201);
    }
    for (_, retry) in [408, 500, 502, 503, 504, 520].map(answered) {
        retry.problem(500, "outcome_unknown");
    }
}

#[test]
fn the_upstream_can_overrule_its_status() {
    let world = World::new();
    let proxy = world.proxy("");
    let script = Script::new().status(500).header("idempotency-outcome", "keep");
    let first = proxy.post("k").script(script).send().fresh(500);
    assert_eq!(first.header("idempotency-outcome"), None);
    proxy.post("k").send().replay_of(&first);
}

#[test]
fn a_replay_has_the_headers_in_order_but_no_cookie() {
    let world = World::new();
    let proxy = world.proxy("");
    let fields = [("link", "</a>, </b>"), ("link", "</c>"), ("set-cookie", "sid=1"), ("location", "/pay/1")];
    let script = fields.iter().fold(Script::new().body([0, 255]), |script, (n, v)| script.header(n, v));
    let first = proxy.post("k").script(script).send().fresh(201);
    assert_eq!(first.header("set-cookie"), Some("sid=1"));
    let replay = proxy.post("k").send().replay_of(&first);
    let lines = replay.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
    let scripted: Vec<_> = lines.filter(|line| fields.contains(line)).collect();
    assert_eq!(scripted, [fields[0], fields[1], fields[3]]);
}

#[test]
fn other_credentials_get_neither_a_replay_nor_a_run() {
    let world = World::new();
    let proxy = world.proxy("");
    for name in ["authorization", "x-api-key", "cookie"] {
        let first = proxy.post(name).header(name, "sid=1").send().fresh(201);
        proxy.post(name).header(name, "sid=2").send().problem(422, "caller_mismatch");
        proxy.post(name).send().problem(422, "caller_mismatch");
        proxy.post(name).header(name, "sid=1").send().replay_of(&first);
    }
    assert_eq!(world.upstream.runs(), 3);
}

#[test]
fn each_scope_has_its_own_keys_whatever_its_token() {
    let world = World::new();
    let proxy = world.proxy(r#"scope = { header = "X-Customer" }"#);
    let call = |who, token| proxy.post("k").header("x-customer", who).header("authorization", token).send();
    let first = call("ann", "old").fresh(201);
    call("bob", "old").fresh(201);
    call("ann", "new").replay_of(&first);
    call("", "new").problem(400, "scope_missing");
}

#[test]
fn a_key_is_free_again_after_its_ttl() {
    let world = World::new();
    let proxy = world.proxy(r#"ttl = "1s""#);
    proxy.post("k").send().fresh(201);
    proxy.post("k").body("{}").send_past(&["request_mismatch"]).fresh(201);
}

#[test]
fn a_stream_flows_to_the_first_caller_and_is_replayed_whole() {
    let world = World::new();
    let proxy = world.proxy("");
    let first = proxy.post("k").script(Script::new().body("tick").streamed(Rest::Held)).start();
    first.wait_for_bytes(4);
    world.upstream.release();
    assert_eq!(proxy.post("k").send_past(&["in_progress"]).replay_of(&first.finish()).text(), "ticktick");
}

#[test]
fn what_is_too_large_never_runs_twice() {
    let world = World::new();
    let proxy = world.proxy(r#"limits = { request = "100B", response = "1KiB" }"#);
    proxy.post("k").body(vec![b'1'; 101]).send().problem(413, "request_too_large");
    assert!(proxy.post("k").script(Script::new().padded(300_000)).send().fresh(201).body.len() > 300_000);
    assert_eq!(proxy.post("k").send().problem(410, "response_not_stored").json()["original_status"], 201);
    assert_eq!(world.upstream.runs(), 1);
}
