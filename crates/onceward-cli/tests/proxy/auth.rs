//! `scope.auth_url`.

use onceward_servers::free_port;

use crate::support::{Proxy, Script, Upstream, World};

/// Knows tokens of the form `NAME.anything`.
fn authority() -> Upstream {
    Upstream::answering(|seen| match seen.header("authorization").and_then(|token| token.split_once('.')) {
        Some((_, "revoked")) => Script::new().status(403).body("revoked"),
        Some((name, _)) => Script::new().status(204).header("idempotency-scope", name),
        None => Script::new().status(401).header("www-authenticate", "Bearer"),
    })
}

fn proxy_asking(world: &World, url: &str) -> Proxy {
    world.proxy(&format!(r#"scope = {{ auth_url = "{url}/whoami?v=1" }}"#))
}

#[test]
fn a_refreshed_token_replays_and_a_revoked_one_gets_nothing() {
    let (world, authority) = (World::new(), authority());
    let proxy = proxy_asking(&world, &authority.url());
    let call = |token| proxy.post("k").header("authorization", token).send();
    let first = call("ann.old").fresh(201);
    call("ann.new").replay_of(&first);
    call("bob.old").fresh(201);
    assert_eq!(call("ann.revoked").fresh(403).text(), "revoked");
    assert_eq!(proxy.post("k").send().fresh(401).header("www-authenticate"), Some("Bearer"));
    assert_eq!(world.upstream.runs(), 2);
}

#[test]
fn the_question_tells_of_the_request_and_has_no_body() {
    let (world, authority) = (World::new(), authority());
    let proxy = proxy_asking(&world, &authority.url());
    proxy.keyless().send().fresh(201);
    assert_eq!(authority.runs(), 0);

    let call = proxy.post("k").path("/pay?a=1").header("host", "shop.example").header("cookie", "sid=1");
    let forged = [("x-original-uri", "/"), ("idempotency-scope", "root"), ("x-forwarded-for", "192.0.2.1")];
    forged.into_iter().fold(call, |call, (name, value)| call.header(name, value)).send();
    let question = authority.last();
    assert_eq!((question.method.as_str(), question.uri.to_string()), ("GET", "/whoami?v=1".into()));
    for (name, value) in [
        ("cookie", Some("sid=1")),
        ("x-original-method", Some("POST")),
        ("x-original-uri", Some("/pay?a=1")),
        ("x-forwarded-host", Some("shop.example")),
        ("x-forwarded-for", Some("192.0.2.1, 127.0.0.1")),
        ("idempotency-scope", None),
        ("content-length", None),
    ] {
        assert_eq!(question.header(name), value, "{name}");
    }
}

#[test]
fn any_other_answer_runs_nothing() {
    let (world, authority) = (World::new(), Upstream::start());
    let proxy = proxy_asking(&world, &authority.url());
    let named = |name| Script::new().header("idempotency-scope", name);
    let answers = [
        Script::new(),
        named(""),
        named("ann").header("idempotency-scope", "bob"),
        named("ann").status(302),
        named("ann").status(500),
        named("ann").hang_up(),
        named("ann").held(),
    ];
    for answer in answers {
        assert_eq!(
            proxy.post("k").script(answer).send().problem(503, "auth_unavailable").json()["retryable"],
            true
        );
    }
    let absent = format!("http://127.0.0.1:{}", free_port());
    proxy_asking(&world, &absent).post("k").send().problem(503, "auth_unavailable");
    assert_eq!(world.upstream.runs(), 0);
}

#[test]
fn a_refused_grpc_call_gets_a_grpc_status() {
    let (world, authority) = (World::new(), authority());
    let proxy = proxy_asking(&world, &authority.url());
    let call = proxy.post("k").http2().header("content-type", "application/grpc").body(vec![0; 5]);
    for (token, status) in [("ann.revoked", "7"), ("garbage", "16")] {
        let refusal = call.clone().header("authorization", token).send().fresh(200);
        assert_eq!(refusal.header("content-type"), Some("application/grpc"));
        assert_eq!((refusal.header("grpc-status"), refusal.body.len()), (Some(status), 0));
    }
}
