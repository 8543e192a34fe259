//! Responses that flow to the first caller while they are recorded.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use onceward::Policy;
use onceward::store::Action;
use onceward_testkit::Fault;
use tokio::sync::mpsc::UnboundedSender;

use crate::support::{Call, Framework, Server, on_both, post, until};

type Feed = UnboundedSender<std::io::Result<Bytes>>;

/// Starts a streamed response, and reads its first chunk.
async fn started(server: &Server, call: Call) -> (Feed, Incoming) {
    let feed = server.feed();
    feed.send(Ok("one ".into())).unwrap();
    let mut body = call.with("do-stream", "").open(server.address).await.unwrap().into_body();
    assert_eq!(next(&mut body).await, "one ");
    (feed, body)
}

async fn next(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

async fn a_stream_flows_as_it_comes_and_is_replayed_whole(framework: Framework) {
    let server = Server::plain(framework).await;
    let (feed, mut body) = started(&server, post("k")).await;
    assert_eq!(server.send(post("k")).await.fate(), "in_progress");
    feed.send(Ok("".into())).unwrap();
    feed.send(Ok("two".into())).unwrap();
    assert_eq!(next(&mut body).await, "two");
    drop(feed);
    assert!(body.frame().await.is_none());
    assert_eq!(server.send(post("k")).await.body, "one two");
}

async fn a_stream_that_breaks_aborts_its_connection_and_is_unknown(framework: Framework) {
    let server = Server::plain(framework).await;
    for (call, fate) in [
        (post("kept"), "outcome_unknown"),
        (post("failed").with("do-status", "500"), "outcome_unknown"),
        (post("released").with("do-verdict", "release"), "ran"),
        (post("declared").with("do-verdict", "keep"), "response_not_stored"),
        (post("by header").with("do-header", "idempotency-outcome: keep"), "response_not_stored"),
    ] {
        let (feed, body) = started(&server, call.clone()).await;
        feed.send(Err(std::io::Error::other("gone"))).unwrap();
        body.collect().await.unwrap_err();
        assert_eq!(server.send(call).await.fate(), fate);
    }
}

async fn a_stream_shorter_than_its_length_is_unknown(framework: Framework) {
    let server = Server::plain(framework).await;
    let (_, body) = started(&server, post("k").with("do-header", "content-length: 9")).await;
    body.collect().await.unwrap_err();
    assert_eq!(server.send(post("k")).await.fate(), "outcome_unknown");
}

async fn a_stream_over_the_limit_arrives_whole_and_is_not_stored(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_response(1000)).await;
    let (feed, body) = started(&server, post("k")).await;
    (0..100).for_each(|_| feed.send(Ok(vec![b'x'; 10_000].into())).unwrap());
    drop(feed);
    assert_eq!(body.collect().await.unwrap().to_bytes().len(), 1_000_000);
    assert_eq!(server.send(post("k")).await.fate(), "response_not_stored");
}

async fn a_stream_is_recorded_whether_its_client_leaves_or_never_reads(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_response(32 << 20)).await;
    for key in ["leaves", "never reads"] {
        let (feed, body) = started(&server, post(key)).await;
        let _body = (key == "never reads").then_some(body);
        (0..16).for_each(|_| feed.send(Ok(vec![b'x'; 1 << 20].into())).unwrap());
        drop(feed);
        server.idle().await;
        assert_eq!(server.send(post(key)).await.body.len(), 4 + (16 << 20));
    }
}

async fn a_silent_stream_whose_client_left_ends_as_unknown(framework: Framework) {
    let server = Server::with(framework, Policy::new().timeout(Duration::from_secs(2))).await;
    let (_feed, _) = started(&server, post("k")).await;
    server.idle().await;
    assert_eq!(server.send(post("k")).await.fate(), "outcome_unknown");
}

async fn no_client_sees_the_end_before_the_record_is_written(framework: Framework) {
    let server = Server::plain(framework).await;
    server.faults.decide(|ops| match ops[0].action {
        Action::Update(_) | Action::Release(_) => Fault::Delay(Duration::from_millis(100)),
        _ => Fault::Pass,
    });
    let stream = ("do-stream", "");
    for (key, wishes, chunks, state) in [
        ("whole", &[][..], 0, Some("done")),
        ("released", &[("do-status", "409")], 0, None),
        ("chunked", &[stream], 2, Some("done")),
        ("chunked and released", &[stream, ("do-status", "409")], 2, None),
        ("sized", &[stream, ("do-header", "content-length: 2")], 2, Some("done")),
        ("no content", &[stream, ("do-status", "204")], 0, Some("done")),
    ] {
        let (feed, runs) = (server.feed(), server.runs());
        let feeding = async {
            until(|| server.runs() > runs).await;
            (0..chunks).for_each(|_| feed.send(Ok("x".into())).unwrap());
            drop(feed);
        };
        tokio::join!(server.send(post(key).with_all(wishes)), feeding);
        assert_eq!(
            server.engine.admin().find(key).await.unwrap().first().map(|info| info.state.name()),
            state,
            "{key}"
        );
    }
}

on_both!(
    a_stream_flows_as_it_comes_and_is_replayed_whole,
    a_stream_that_breaks_aborts_its_connection_and_is_unknown,
    a_stream_shorter_than_its_length_is_unknown,
    a_stream_over_the_limit_arrives_whole_and_is_not_stored,
    a_stream_is_recorded_whether_its_client_leaves_or_never_reads,
    a_silent_stream_whose_client_left_ends_as_unknown,
    no_client_sees_the_end_before_the_record_is_written,
);
