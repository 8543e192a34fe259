//! HTTP/2 on either side.

use bytes::Bytes;
use h2::server::{Connection, SendResponse};
use h2::{Reason, RecvStream};
use http::{Request, Response, Version};
use tokio::net::TcpStream;

use crate::support::{Proxy, RUNTIME, Rest, Script, World};
use crate::wire::BareUpstream;

#[test]
fn a_request_is_the_same_in_either_version() {
    let world = World::new();
    let proxy = world.proxy("");
    let call = proxy.post("k").header("host", "shop.example").script(Script::new().padded(300_000));
    let split = call.clone().http2().header("cookie", "sid=1").another_header("cookie", "theme=dark");
    let first = split.send().fresh(201);
    assert_eq!((first.version, first.body.len() > 300_000), (Version::HTTP_2, true));
    let seen = world.upstream.last();
    assert_eq!((seen.version, seen.header("host")), (Version::HTTP_11, Some("shop.example")));
    assert_eq!(seen.header("cookie"), Some("sid=1; theme=dark"));
    split.header("tracestate", &"x".repeat(20_000)).send().replay_of(&first);
    call.header("cookie", "sid=1; theme=dark").send().replay_of(&first);
}

#[test]
fn an_http2_upstream_gets_the_host_as_its_authority() {
    let world = World::new();
    let proxy = world.launch().flag("upstream-http2", "true").start();
    let call = proxy.post("k").http2().header("host", "shop.example");
    let first = call.clone().script(Script::new().trailer("x-sum", "7")).send();
    assert_eq!(call.send().replay_of(&first).trailers["x-sum"], "7");
    assert_eq!(world.upstream.last().uri, "http://shop.example/pay");
    assert_eq!(world.upstream.last().version, Version::HTTP_2);
}

/// Streams that nobody reads, for as long as the result lives.
pub(crate) fn unread_streams(port: u16, requests: Vec<http::request::Builder>) -> Vec<RecvStream> {
    RUNTIME.block_on(async {
        let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let mut settings = h2::client::Builder::new();
        let handshake = settings.initial_connection_window_size(1 << 30).handshake::<_, Bytes>(socket);
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let mut streams = Vec::new();
        for request in requests {
            sender = sender.ready().await.unwrap();
            let (response, _) = sender.send_request(request.body(()).unwrap(), true).unwrap();
            streams.push(response.await.unwrap().into_body());
        }
        streams
    })
}

#[test]
fn clients_that_read_nothing_stall_no_other_on_a_shared_connection() {
    let world = World::new();
    let proxy = world.launch().flag("upstream-http2", "true").defaults(r#"timeout = "20s""#).start();
    let endless = serde_json::to_string(&Script::new().padded(1 << 20).streamed(Rest::Endless)).unwrap();
    let requests = (0..16).map(|_| Request::get("http://api/").header("baggage", &endless));
    let _streams = unread_streams(proxy.port, requests.collect());
    let reply = proxy.post("k").script(Script::new().padded(4 << 20)).send().fresh(201);
    assert!(reply.body.len() > 4 << 20);
    assert_eq!(world.upstream.last().connection, 0);
}

/// An HTTP/2 upstream's connection, driven by the test.
struct Server(Connection<TcpStream, Bytes>);

impl Server {
    fn accept(upstream: &BareUpstream, most_streams: u32) -> Self {
        let socket = upstream.accept_stream();
        socket.set_nonblocking(true).unwrap();
        Self(RUNTIME.block_on(async {
            let socket = TcpStream::from_std(socket).unwrap();
            h2::server::Builder::new().max_concurrent_streams(most_streams).handshake(socket).await.unwrap()
        }))
    }

    fn request(&mut self) -> SendResponse<Bytes> {
        RUNTIME.block_on(self.0.accept()).unwrap().unwrap().1
    }

    /// Writes what is queued, and waits until the proxy has read it.
    fn flush(&mut self) {
        let mut pings = self.0.ping_pong().unwrap();
        RUNTIME.block_on(async {
            for _ in 0..2 {
                tokio::select! {
                    _ = pings.ping(h2::Ping::opaque()) => {}
                    _ = self.0.accept() => break,
                }
            }
        });
    }
}

fn proxy_of(world: &World, upstream: &BareUpstream) -> Proxy {
    world.launch().flag("upstream", upstream.url()).flag("upstream-http2", "true").start()
}

#[test]
fn a_full_connection_makes_no_request_wait() {
    let (world, upstream) = (World::new(), BareUpstream::new());
    let proxy = proxy_of(&world, &upstream);
    let _endless = proxy.get("/events").start();
    let mut full = Server::accept(&upstream, 1);
    let _open = full.request();
    full.flush();

    let call = proxy.post("k").start();
    let mut second = Server::accept(&upstream, 1);
    second.request().send_response(Response::new(()), true).unwrap();
    second.flush();
    call.finish().fresh(200);
}

#[test]
fn only_a_refused_stream_proves_that_nothing_ran() {
    let cases = [
        (Reason::REFUSED_STREAM, "upstream_unreachable"),
        (Reason::NO_ERROR, "outcome_unknown"),
        (Reason::CANCEL, "outcome_unknown"),
    ];
    for (reason, code) in cases {
        let (world, upstream) = (World::new(), BareUpstream::new());
        let proxy = proxy_of(&world, &upstream);
        let call = proxy.post("k").start();
        let mut server = Server::accept(&upstream, 10);
        server.request().send_reset(reason);
        server.flush();
        call.finish().problem(502, code);
    }
}

#[test]
fn a_request_accepted_before_a_goaway_and_then_lost_is_unknown() {
    for is_graceful in [true, false] {
        let (world, upstream) = (World::new(), BareUpstream::new());
        let proxy = proxy_of(&world, &upstream);
        let call = proxy.post("k").start();
        let mut server = Server::accept(&upstream, 10);
        let _accepted = server.request();
        if is_graceful {
            server.0.graceful_shutdown()
        } else {
            server.0.abrupt_shutdown(Reason::NO_ERROR)
        }
        server.flush();
        drop(server);
        call.finish().problem(502, "outcome_unknown");
    }
}
