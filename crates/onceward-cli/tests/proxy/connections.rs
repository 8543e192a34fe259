//! Connections to the upstream: reuse, early closes and TLS.

use std::sync::Arc;
use std::time::Duration;

use http::Version;
use onceward_servers::wait_until;
use rustls::pki_types::PrivateKeyDer;

use crate::support::{Seen, Upstream, World, new_key};
use crate::wire::{BareUpstream, Wire, assert_has};

const CREATED: &str = "HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n";

#[test]
fn requests_share_a_connection() {
    let world = World::new();
    let proxy = world.proxy("");
    wait_until("a connection is used again", || {
        proxy.post(&new_key()).send().fresh(201);
        world.upstream.last().connection + 1 < world.upstream.runs()
    });
}

#[test]
fn the_proxy_closes_an_idle_connection_itself() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    let first = proxy.post("k").start();
    let mut server = upstream.accept();
    server.until("}");
    server.send(CREATED);
    first.finish().fresh(201);
    assert_eq!(server.rest(), "");
}

#[test]
fn a_connection_that_the_upstream_has_closed_is_not_used() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    for _ in 0..10 {
        let call = proxy.post(&new_key()).start();
        let mut server = upstream.accept();
        server.until("}");
        server.send(CREATED);
        call.finish().fresh(201);
    }
}

#[test]
fn a_response_with_a_thousand_header_lines_is_passed_on_and_replayed() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    let mut client = Wire::to(proxy.port);
    client.post("k", &[]);
    let mut server = upstream.accept();
    server.head();
    let lines: String = (1..=1000).map(|number| format!("link: <{number}>\r\n")).collect();
    server.send(format!("HTTP/1.1 201 Created\r\n{lines}Content-Length: 0\r\n\r\n"));
    assert_has(&client.head(), &["201 created", &lines]);
    assert_has(&client.post("k", &[]).head(), &["idempotent-replayed", &lines]);
}

#[test]
fn interim_responses_and_parts_of_a_head_are_no_silence() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).defaults(r#"timeout = "2s""#).start();
    let call = proxy.post("k").start();
    let mut server = upstream.accept();
    server.until("}");
    let interim = ["HTTP/1.1 102 Processing\r\n\r\n".as_bytes(); 12];
    for piece in interim.into_iter().chain(CREATED.as_bytes().chunks(4)) {
        std::thread::sleep(Duration::from_millis(200));
        server.send(piece);
    }
    call.finish().fresh(201);
}

#[test]
fn a_refusal_before_the_end_of_an_upload_is_the_upstreams_word() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    let upload = proxy.post("k").header("content-type", "image/png").body(vec![0; 5 << 20]);
    for _ in 0..10 {
        let call = upload.start();
        let mut server = upstream.accept();
        server.head();
        server.send("HTTP/1.1 401 Unauthorized\r\nContent-Length: 2\r\n\r\nno");
        drop(server);
        assert_eq!(call.finish().fresh(401).text(), "no");
    }
}

#[test]
fn an_upload_that_timed_out_is_not_sent_on() {
    const SIZE: usize = 30 << 20;
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).defaults(r#"timeout = "1s""#).start();
    let call = proxy.post("k").header("content-type", "image/png").body(vec![0; SIZE]).start();
    let mut server = upstream.accept();
    server.head();
    assert_eq!(call.finish().status, 504);
    // The key may be settled from now on, so the request must not arrive after all.
    assert!(server.rest().len() < SIZE);
}

#[test]
fn an_upload_that_is_cut_off_with_no_whole_answer_is_unknown() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    for answer in ["", "HTTP/1.1 200 OK\r\n\r\nthe start of a body that only a close would end"] {
        let upload = proxy.post(&new_key()).header("content-type", "image/png").body(vec![0; 16 << 20]);
        let call = upload.start();
        let mut server = upstream.accept();
        server.head();
        server.send(answer);
        drop(server);
        assert!(call.try_finish().ok().is_none_or(|reply| reply.status == 502));
        upload.send().problem(500, "outcome_unknown");
    }
}

#[test]
fn what_came_before_a_body_broke_reaches_the_client() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = world.launch().flag("upstream", upstream.url()).start();
    for method in ["GET", "POST"].repeat(5) {
        let mut client = Wire::to(proxy.port);
        client.send(format!("{method} / HTTP/1.1\r\nHost: api\r\nIdempotency-Key: {}\r\n\r\n", new_key()));
        let mut server = upstream.accept();
        server.head();
        server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n");
        drop(server);
        let received = client.rest();
        assert!(received.starts_with("http/1.1 200") && received.ends_with("part\r\n"), "{received}");
    }
}

/// An upstream with a new certificate for this name, and that certificate.
fn tls_upstream(name: &str) -> (Upstream, String) {
    let made = rcgen::generate_simple_self_signed([name.into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the one provider here")]
    let builder = rustls::ServerConfig::builder().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
    (Upstream::listen(0, Some(Arc::new(config).into()), Seen::script), made.cert.pem())
}

#[test]
fn an_https_upstream_is_reached_in_either_version() {
    let (world, (upstream, certificate)) = (World::new(), tls_upstream("localhost"));
    for (http2, version) in [("false", Version::HTTP_11), ("true", Version::HTTP_2)] {
        let launch = world.launch().flag("upstream", format!("https://localhost:{}", upstream.port));
        let launch = launch.variable("SSL_CERT_FILE", world.write("ca.pem", &certificate));
        let proxy = launch.flag("upstream-http2", http2).start();
        let call = proxy.post(http2).body(vec![b'1'; 300_000]);
        let first = call.send().fresh(201);
        call.send().replay_of(&first);
        assert_eq!((upstream.last().version, upstream.last().body.len()), (version, 300_000));
    }
}

#[test]
fn an_upstream_with_a_wrong_certificate_gets_nothing() {
    let (world, (upstream, certificate)) = (World::new(), tls_upstream("localhost"));
    for (host, trusted) in [("127.0.0.1", certificate), ("localhost", tls_upstream("localhost").1)] {
        let launch = world.launch().flag("upstream", format!("https://{host}:{}", upstream.port));
        let proxy = launch.variable("SSL_CERT_FILE", world.write("ca.pem", trusted)).start();
        proxy.post("k").send().problem(502, "upstream_unreachable");
        assert_has(&proxy.process.log(), &["certificate"]);
    }
    assert_eq!(upstream.runs(), 0);
}
