//! What the upstream gets, and what the client gets back, over HTTP/1.

use crate::support::{Script, World};
use crate::wire::{BareUpstream, Wire, assert_has};

#[test]
fn the_upstream_gets_the_target_host_and_key_as_they_were_sent() {
    let world = World::new();
    let proxy = world.proxy("");
    let target = "/a%2Fb//c?y=%FF&x=1+2";
    proxy.post("\"k\"").path(target).header("host", "shop.example").send().fresh(201);
    let seen = world.upstream.last();
    assert_eq!(seen.uri, target);
    assert_eq!(seen.header("host"), Some("shop.example"));
    assert_eq!(seen.header("idempotency-key"), Some("\"k\""));
}

#[test]
fn the_upstreams_own_path_is_a_prefix() {
    let world = World::new();
    let proxy = world.launch().flag("upstream", format!("{}/v2/", world.upstream.url())).start();
    proxy.get("/pay?x=1").send().fresh(201);
    assert_eq!(world.upstream.last().uri, "/v2/pay?x=1");
}

#[test]
fn forwarded_headers_are_set_and_those_of_an_ingress_survive() {
    let world = World::new();
    let proxy = world.proxy("");
    let names = ["x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"];
    let direct = proxy.keyless().header("host", "inner");
    direct.send();
    assert_eq!(names.map(|name| world.upstream.last().headers[name].clone()), ["127.0.0.1", "inner", "http"]);

    let ingress = names.into_iter().zip(["192.0.2.1", "shop.example", "https"]);
    let call = ingress.fold(direct, |call, (name, value)| call.header(name, value));
    call.another_header(names[0], "192.0.2.2").send();
    let expected = ["192.0.2.1, 192.0.2.2, 127.0.0.1", "shop.example", "https"];
    assert_eq!(names.map(|name| world.upstream.last().headers[name].clone()), expected);
}

#[test]
fn the_proxys_own_headers_are_never_the_clients() {
    let world = World::new();
    let proxy = world.proxy("");
    let names =
        ["idempotency-attempt", "idempotency_attempt", "idempotency-recovery", "idempotency_recovery"];
    for (call, attempt) in [(proxy.post("k"), Some("1")), (proxy.keyless(), None)] {
        names.into_iter().fold(call, |call, name| call.header(name, "7")).send();
        let seen = world.upstream.last();
        assert_eq!(names.map(|name| seen.header(name)), [attempt, None, None, None]);
    }
}

#[test]
fn hop_by_hop_headers_stop_at_the_proxy() {
    let world = World::new();
    let proxy = world.proxy("");
    let script =
        Script::new().header("connection", "x-hop").header("x-hop", "1").header("keep-alive", "max=5");
    let reply = proxy.keyless().header("connection", "x-hop").header("x-hop", "1").script(script).send();
    for headers in [reply.headers, world.upstream.last().headers] {
        assert!(["connection", "x-hop", "keep-alive"].iter().all(|name| !headers.contains_key(*name)));
    }
}

#[test]
fn a_guarded_body_is_sent_with_its_length() {
    let world = World::new();
    let proxy = world.proxy("");
    let mut client = Wire::to(proxy.port);
    client.post("chunked", &["Transfer-Encoding: chunked"]).send("2\r\nab\r\n1\r\nc\r\n0\r\n\r\n").head();
    client.post("empty", &[]).head();
    let seen = world.upstream.seen();
    assert_eq!((seen[0].header("content-length"), seen[0].header("transfer-encoding")), (Some("3"), None));
    assert_eq!(seen[0].body, "abc");
    assert_eq!(seen[1].header("content-length"), Some("0"));
}

#[test]
fn expect_is_answered_by_the_proxy_unless_it_refuses() {
    let world = World::new();
    let proxy = world.proxy("");
    let mut client = Wire::to(proxy.port);
    assert_has(&client.post("k", &["Expect: 100-continue", "Content-Length: 2"]).head(), &["100 continue"]);
    assert_has(&client.send("{}").head(), &["201 created"]);
    assert_eq!(world.upstream.last().header("expect"), None);
    let too_large = ["Expect: 100-continue", "Content-Length: 99999999999"];
    assert_has(&Wire::to(proxy.port).post("k", &too_large).head(), &["http/1.1 413"]);
}

#[test]
fn head_gets_the_length_and_no_body() {
    let world = World::new();
    let proxy = world.proxy("");
    let head = proxy.get("/").method("HEAD").script(Script::new().body("12345"));
    for call in [head.clone(), head.clone().http2()] {
        let reply = call.send().fresh(201);
        assert_eq!((reply.header("content-length"), reply.body.len()), (Some("5"), 0));
    }
    let lost = head.http2().script(Script::new().hang_up()).send();
    assert_eq!((lost.status, lost.body.len()), (502, 0));
}

#[test]
fn http_1_0_works_on_both_sides() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    let request = "POST /pay HTTP/1.0\r\nIdempotency-Key: k\r\nContent-Length: 2\r\n\r\n{}";
    let mut client = Wire::to(proxy.port);
    client.send(request);
    let mut server = upstream.accept();
    assert_has(&server.until("{}"), &["post /pay http/1.1", "\r\nhost: 127.0.0.1:"]);
    server.send("HTTP/1.0 200 OK\r\nX-Spaced : a\r\nX-Folded: b\r\n c\r\n\r\nuntil the close");
    drop(server);
    let answer = ["200 ok", "x-spaced: a", "x-folded: b c", "\r\n\r\nuntil the close"];
    assert_has(&client.rest(), &answer);
    assert_has(&Wire::to(proxy.port).send(request).rest(), &[&answer[..], &["replayed: true"]].concat());
}

#[test]
fn trailers_reach_the_first_caller_and_each_retry() {
    let world = World::new();
    let proxy = world.proxy("");
    let script = Script::new().header("trailer", "x-sum").trailer("x-sum", "7");
    let call = proxy.post("k").header("te", "trailers").script(script);
    let first = call.send().fresh(201);
    let replays = [call.send().replay_of(&first), call.http2().send().replay_of(&first)];
    assert!(replays.iter().chain([&first]).all(|reply| reply.trailers["x-sum"] == "7"));
}

#[test]
fn an_offer_of_h2c_does_not_unguard_a_request() {
    let world = World::new();
    let proxy = world.proxy("");
    let offer = proxy.post("k").header("connection", "Upgrade, HTTP2-Settings").header("upgrade", "h2c");
    let call = offer.header("http2-settings", "AAMAAABk");
    let first = call.send().fresh(201);
    call.send().replay_of(&first);
    assert_eq!(world.upstream.last().header("upgrade"), None);
}

#[test]
fn a_websocket_carries_bytes_both_ways_until_both_close() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket";
    let mut client = Wire::to(proxy.port);
    client
        .send(format!("GET /ws HTTP/1.1\r\nHost: api\r\n{upgrade}\r\nSec-WebSocket-Key: abc\r\n\r\nearly;"));
    let mut server = upstream.accept();
    assert_has(&server.head(), &["connection: upgrade", "upgrade: websocket", "sec-websocket-key: abc"]);
    server.send(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n\r\nhello;"));
    assert_has(&client.head(), &["101 switching", "connection: upgrade", "upgrade: websocket"]);
    assert_eq!(client.until(";"), "hello;");
    client.send("ping").socket().shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(server.rest(), "early;ping");
    server.send("pong");
    drop(server);
    assert_eq!(client.rest(), "pong");
}

#[test]
fn unguarded_bodies_stream_both_ways_at_once() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).defaults("limits.request = 1").start();
    let mut client = Wire::to(proxy.port);
    client.send("POST /echo HTTP/1.1\r\nHost: api\r\nTransfer-Encoding: chunked\r\n\r\n");
    let mut server = upstream.accept();
    server.head();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    for (sent, awaited) in [("3\r\none\r\n", "one"), ("3\r\ntwo\r\n", "two"), ("0\r\n\r\n", "0\r\n\r\n")] {
        client.send(sent);
        server.until(awaited);
        server.send(sent);
        client.until(awaited);
    }
}

#[test]
fn connect_opens_no_tunnel() {
    let world = World::new();
    let proxy = world.proxy("");
    let request = format!("CONNECT 127.0.0.1:{} HTTP/1.1\r\nHost: api\r\n\r\n", world.upstream.port);
    assert_has(&Wire::to(proxy.port).send(request).head(), &["http/1.1 501"]);
    assert_eq!(world.upstream.runs(), 0);
}

#[test]
fn a_clients_deadline_is_forwarded_only_with_an_unguarded_request() {
    let world = World::new();
    let proxy = world.proxy("");
    for name in ["grpc-timeout", "connect-timeout-ms"] {
        for (method, is_forwarded) in [("POST", false), ("GET", true)] {
            proxy.post(name).method(method).header(name, "1").send().fresh(201);
            assert_eq!(world.upstream.last().headers.contains_key(name), is_forwarded, "{method} {name}");
        }
    }
}
