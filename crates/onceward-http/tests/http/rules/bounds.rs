//! Bounds on requests' size and pace, and on all buffered bytes together.

use std::time::Duration;

use onceward::Policy;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::{Framework, Server, on_both, post};

/// Writes all of a request before it reads anything, as many clients do.
async fn write(server: &Server, headers: &str, body: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    let head = format!("POST /pay HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: k\r\n{headers}\r\n\r\n");
    socket.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
    socket
}

async fn status(socket: TcpStream) -> String {
    BufReader::new(socket).lines().next_line().await.unwrap().unwrap()[9..12].into()
}

async fn a_body_over_the_limit_is_refused_however_it_is_sent(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_request(4)).await;
    for (headers, body) in [
        ("Transfer-Encoding: chunked", "3\r\nabc\r\n2\r\nde\r\n0\r\n\r\n"),
        ("Content-Length: 999999999999", ""),
    ] {
        assert_eq!(status(write(&server, headers, body.as_bytes()).await).await, "413");
    }
    assert_eq!(server.runs(), 0);
}

async fn a_client_that_sends_all_before_it_reads_gets_its_refusal(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_request(4)).await;
    assert_eq!(status(write(&server, "Content-Length: 16000000", &vec![0; 16_000_000]).await).await, "413");
}

async fn a_sender_that_stalls_times_out_and_holds_no_key(framework: Framework) {
    let server = Server::with(framework, Policy::new().timeout(Duration::from_secs(1))).await;
    assert_eq!(status(write(&server, "Content-Length: 9", b"half").await).await, "408");
    assert_eq!(server.send(post("k")).await.body, "run 1");
}

async fn a_body_that_breaks_off_never_runs(framework: Framework) {
    let server = Server::plain(framework).await;
    for (headers, body) in [("Content-Length: 9", "half"), ("Transfer-Encoding: chunked", "4\r\nhalf\r\n")] {
        let mut socket = write(&server, headers, body.as_bytes()).await;
        socket.shutdown().await.unwrap();
        let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    }
    assert_eq!(server.send(post("k")).await.body, "run 1");
}

async fn large_bodies_over_the_budget_are_overloaded_and_small_ones_pass(framework: Framework) {
    let limits = Policy::new().limits_request(500_000).limits_response(1000);
    let server = Server::start(framework, |layer| layer.policy(limits).max_buffered(1_000_000)).await;
    let upload = |key| post(key).typed("image/png", vec![0; 500_000]);
    let first = server.hold(upload("first")).await;
    let refusal = server.send(upload("second")).await;
    assert_eq!((refusal.problem(), refusal.header("retry-after")), ("503 overloaded true".into(), Some("1")));
    assert_eq!(server.send(post("small")).await.fate(), "ran");
    server.let_go();
    first.await.unwrap();
    assert_eq!(server.fates(["second", "third", "third"].map(upload)).await, ["ran", "ran", "replayed"]);
}

on_both!(
    a_body_over_the_limit_is_refused_however_it_is_sent,
    a_client_that_sends_all_before_it_reads_gets_its_refusal,
    a_sender_that_stalls_times_out_and_holds_no_key,
    a_body_that_breaks_off_never_runs,
    large_bodies_over_the_budget_are_overloaded_and_small_ones_pass,
);
