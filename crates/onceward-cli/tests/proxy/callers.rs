//! Who is asking, and for which host.

use super::wire::Wire;
use crate::support::World;

#[test]
fn one_log_line_names_what_differed_and_neither_it_nor_the_answer_has_a_value() {
    let world = World::new();
    let proxy = world.proxy("");
    let call = |value: &str| {
        let call = proxy.post("k").header("x-merchant", value).header("x-same", "1").header("api_key", value);
        call.header("cookie", &format!("me={value}; _ga={value}")).send()
    };
    call("s3cret-a").fresh(201);
    let refusal = call("s3cret-b").problem(422, "caller_mismatch").text();
    assert!(!refusal.contains("merchant"), "{refusal}");
    let log = proxy.process.log();
    let [line] = Vec::from_iter(log.lines().filter(|line| line.contains("refused")))[..] else {
        panic!("{log}")
    };
    for part in ["POST /pay", "x-merchant", "api_key", "ignore_headers = [", r#"ignore_cookies = ["me"]"#] {
        assert!(line.contains(part), "{part}: {line}");
    }
    assert!(!["s3cret", "x-same", "_ga"].iter().any(|part| log.contains(part)), "{log}");
    for file in std::fs::read_dir(world.folder.path()).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains("s3cret"));
    }
}

#[test]
fn a_request_in_http_1_1_needs_exactly_one_host() {
    let world = World::new();
    let proxy = world.proxy("");
    for (request, status) in [
        ("POST /pay HTTP/1.1\r\nIdempotency-Key: k\r\n", " 400 "),
        ("POST /pay HTTP/1.1\r\nIdempotency-Key: k\r\nHost: a\r\nHost: a\r\n", " 400 "),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n", " 400 "),
        ("GET / HTTP/1.1\r\n", " 400 "),
        ("POST /pay HTTP/1.0\r\nIdempotency-Key: k\r\n", " 201 "),
    ] {
        let line = Wire::to(proxy.port).send(format!("{request}\r\n")).until("\r\n");
        assert!(line.contains(status), "{request}: {line}");
    }
    assert_eq!(world.upstream.runs(), 1);
}

#[test]
fn a_keyed_request_that_asks_for_an_upgrade_is_guarded_and_gets_no_tunnel() {
    let world = World::new();
    let proxy = world.proxy("");
    let call = proxy.post("k").header("connection", "upgrade").header("upgrade", "websocket");
    let first = call.send().fresh(201);
    call.send().replay_of(&first);
    assert_eq!((world.upstream.runs(), world.upstream.last().header("upgrade")), (1, None));
}

#[test]
fn a_header_that_the_application_never_sees_does_not_count() {
    let world = World::new();
    let proxy = world.proxy("");
    let call = |value| proxy.post("k").header("connection", "x-hop").header("x-hop", value).send();
    let first = call("1").fresh(201);
    call("2").replay_of(&first);
}
