//! `recover_url`.

use serde_json::{Value, json};

use crate::support::{Call, Proxy, Script, Upstream, World};

/// Its recover endpoint follows the script of the retry that it is asked about.
struct Scene {
    proxy: Proxy,
    endpoint: Upstream,
    world: World,
}

impl Scene {
    fn new(settings: &str) -> Self {
        let (world, endpoint) = (World::new(), Upstream::start());
        let proxy = world.proxy(&format!("recover_url = \"{}/recover\"\n{settings}", endpoint.url()));
        Self { proxy, endpoint, world }
    }

    /// Makes this call's key unknown.
    fn lose(&self, call: Call) -> Call {
        let runs = self.world.upstream.runs();
        call.clone().script(Script::new().hang_up()).send();
        assert_eq!(self.world.upstream.runs(), runs + 1);
        call
    }
}

fn says(answer: Value) -> Script {
    Script::new().status(200).body(answer.to_string())
}

#[test]
fn done_settles_the_key_with_that_response() {
    let scene = Scene::new("");
    let cases = [
        (json!({"body": {"id": 7}}), &br#"{"id":7}"#[..], Some("application/json")),
        (json!({"body": "paid", "headers": {"Content-Type": "text/plain"}}), b"paid", Some("text/plain")),
        (json!({"body_base64": "AP8=", "headers": {"content-length": "9"}}), b"\0\xff", None),
        (json!({"headers": {"link": ["</a>", "</b>"]}}), b"", None),
    ];
    for (key, (mut answer, body, media)) in cases.into_iter().enumerate() {
        (answer["outcome"], answer["status"]) = (json!("done"), json!(202));
        let call = scene.lose(scene.proxy.post(&key.to_string()));
        let settled = call.clone().script(says(answer)).send();
        assert_eq!((settled.status, &settled.body[..], settled.header("content-type")), (202, body, media));
        call.send().replay_of(&settled);
    }
    assert_eq!((scene.world.upstream.runs(), scene.endpoint.runs()), (4, 4));
}

#[test]
fn the_question_describes_the_lost_attempt() {
    let scene = Scene::new(r#"scope = { header = "X-Customer" }"#);
    let call = scene.proxy.post("k").path("/pay?a=1").header("x-customer", "ann").header("cookie", "sid=1");
    let held = scene.lose(call).script(says(json!({"outcome": "unknown"}))).send();
    assert_eq!(held.problem(500, "outcome_unknown").json()["retryable"], true);

    let seen = scene.endpoint.last();
    assert_eq!((seen.method.as_str(), seen.uri.path()), ("POST", "/recover"));
    assert_eq!((seen.header("idempotency-recovery"), seen.header("cookie")), (Some("true"), Some("sid=1")));
    let mut question = seen.json();
    question["claimed_at"].take().as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let expected = json!({
        "key": "k", "attempt": 1, "claimed_at": null, "scope": "ann", "method": "POST", "path": "/pay",
        "query": "a=1", "content_type": "application/json", "content_encoding": null, "body": r#"{"sum":1}"#,
    });
    assert_eq!(question, expected);
}

#[test]
fn after_not_done_one_of_many_retries_runs() {
    let world = World::new();
    let endpoint = Upstream::answering(|_| says(json!({"outcome": "not_done"})).held());
    let settings = format!("recover_url = \"{}\"\non_conflict = \"wait\"", endpoint.url());
    let proxies = [(); 2].map(|()| world.proxy(&settings));
    proxies[0].post("k").script(Script::new().hang_up()).send().problem(502, "outcome_unknown");
    let retries: Vec<_> = (0..40).map(|i| proxies[i % 2].post("k").start()).collect();
    endpoint.wait_for_runs(2);
    endpoint.release();
    let replies: Vec<_> = retries.into_iter().map(|retry| retry.finish()).collect();
    assert!(replies.iter().all(|reply| reply.text() == r#"{"run":2}"#), "{replies:?}");
    assert_eq!(world.upstream.runs(), 2);
    assert_eq!(world.upstream.last().header("idempotency-attempt"), Some("2"));
}

#[test]
fn an_endpoint_that_fails_cannot_tell() {
    let scene = Scene::new(r#"recover_timeout = "1s""#);
    let not_done = || says(json!({"outcome": "not_done"}));
    let call = scene.lose(scene.proxy.post("k"));
    for failure in [
        not_done().status(404),
        not_done().hang_up(),
        not_done().held(),
        not_done().body("not_done"),
        not_done().padded(17 << 20),
        says(json!({"outcome": "maybe"})),
        says(json!({"outcome": "done"})),
        says(json!({"outcome": "done", "status": 101})),
        says(json!({"outcome": "done", "status": 200, "bdoy": "x"})),
        says(json!({"outcome": "done", "status": 200, "headers": {"a": "b\r\nc: d"}})),
    ] {
        call.clone().script(failure).send().problem(500, "outcome_unknown");
    }
    assert_eq!(scene.world.upstream.runs(), 1);
}

#[test]
fn only_the_same_request_from_the_same_caller_is_asked_about() {
    let scene = Scene::new("");
    let call = scene.lose(scene.proxy.post("k"));
    call.clone().body("{}").send().problem(422, "request_mismatch");
    call.header("authorization", "other").send().problem(422, "caller_mismatch");
    assert_eq!(scene.endpoint.runs(), 0);
}

#[test]
fn a_grpc_call_is_asked_about_and_settled_by_bare_messages() {
    let scene = Scene::new("");
    let call = |key| scene.proxy.post(key).http2().header("content-type", "application/grpc");
    let lost = |key| scene.lose(call(key).body(&b"\0\0\0\0\x02\x08\x05"[..]));

    let reply = lost("paid").script(says(json!({"outcome": "done", "body_base64": "CAc="}))).send();
    assert_eq!(scene.endpoint.last().json()["body_base64"], "CAU=");
    assert_eq!((reply.status, reply.header("content-type")), (200, Some("application/grpc")));
    assert_eq!(reply.body, b"\0\0\0\0\x02\x08\x07");
    assert_eq!(reply.trailers["grpc-status"], "0");

    let declined = lost("declined");
    let in_http = declined.clone().script(says(json!({"outcome": "done", "status": 402, "body": {}}))).send();
    assert_eq!(in_http.header("idempotency-code"), Some("outcome_unknown"));
    let reply = declined.script(says(json!({"outcome": "done", "headers": {"grpc-status": "9"}}))).send();
    assert!(reply.body.is_empty() && reply.trailers["grpc-status"] == "9", "{reply:?}");
}
