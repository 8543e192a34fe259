//! What only one framework has, and what goes wrong at start-up.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::StreamExt;
use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::{IdempotencyLayer, LayerBuilder};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::Framework::{Actix, Axum, Hyper};
use crate::support::{Server, keyless, post};

#[tokio::test]
async fn a_plain_hyper_service_is_guarded_and_its_error_is_unknown() {
    let server = Server::plain(Hyper).await;
    let calls = [post("k"), post("k").over_http2(), post("k").json("1"), keyless()];
    assert_eq!(server.fates(calls).await, ["ran", "replayed", "request_mismatch", "key_missing"]);
    post("e").with("do-error", "").open(server.address).await.unwrap_err();
    assert_eq!(server.send(post("e")).await.fate(), "outcome_unknown");
}

#[tokio::test]
async fn a_replay_keeps_the_order_of_headers_and_its_trailers() {
    let server = Server::plain(Axum).await;
    for (key, call) in [("1", keyless()), ("2", keyless().over_http2())] {
        let headers = ["set-cookie: s=1", "x-z: 1", "x-a: 2", "trailer: x-sum", "x-m: 3"];
        let call = headers.iter().fold(call, |call, line| call.with("do-header", line));
        let call = call.with("idempotency-key", key).with("do-trailer", "x-sum: 7");
        for is_replay in [false, true] {
            let reply = server.send(call.clone()).await;
            let names = reply.headers.keys().map(|name| name.as_str()).filter(|name| name.len() == 3);
            assert_eq!((Vec::from_iter(names), reply.is_replay()), (vec!["x-z", "x-a", "x-m"], is_replay));
            assert_eq!(reply.trailers.unwrap()["x-sum"], "7");
        }
    }
}

#[tokio::test]
async fn an_outcome_in_trailers_overrides_the_status() {
    let server = Server::plain(Axum).await;
    let call = post("k").over_http2().with("do-trailer", "idempotency-outcome: release");
    assert!(server.send(call).await.trailers.is_none_or(|trailers| trailers.is_empty()));
    assert_eq!(server.send(post("k")).await.fate(), "ran");
}

#[tokio::test]
async fn routes_match_the_whole_path_inside_a_nested_router() {
    let server = Server::start(Axum, |layer| layer.route("/a/pay", Policy::new().key_required(false))).await;
    assert_eq!(server.fates([keyless().to("/a/pay"), keyless().to("/b/pay")]).await, ["ran", "key_missing"]);
}

#[tokio::test]
async fn a_client_that_expects_continue_is_refused_before_it_sends() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let server = Server::plain(Axum).await;
    let mut socket = tokio::net::TcpStream::connect(server.address).await.unwrap();
    socket
        .write_all(b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n")
        .await
        .unwrap();
    let mut start = [0; 12];
    socket.read_exact(&mut start).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 400");
}

#[tokio::test]
async fn an_actix_handlers_error_goes_by_its_status() {
    let server = Server::plain(Actix).await;
    for (status, fate) in
        [("402", "replayed"), ("400", "ran"), ("500", "outcome_unknown"), ("504", "outcome_unknown")]
    {
        let first = server.send(post(status).with("do-status", status).with("do-error", "")).await;
        assert_eq!((first.status.as_str(), &first.body[..]), (status, &b"the handler failed"[..]));
        assert_eq!(server.send(post(status)).await.fate(), fate);
    }
}

#[tokio::test]
async fn an_actix_middlewares_server_error_is_unknown_and_its_client_error_goes_by_status() {
    let server = Server::plain(Actix).await;
    for (status, fate) in [("401", "ran"), ("402", "replayed"), ("503", "outcome_unknown")] {
        let first = server.send(post(status).with("do-middleware-error", status)).await;
        assert_eq!((first.status.as_str(), &first.body[..]), (status, &b"no"[..]));
        assert_eq!(server.send(post(status)).await.fate(), fate);
    }
}

fn ticks(every: Duration) -> Body {
    Body::from_stream(futures_util::stream::repeat(()).then(move |()| async move {
        tokio::time::sleep(every).await;
        Ok::<_, Infallible>(Bytes::from("."))
    }))
}

#[tokio::test(start_paused = true)]
async fn an_endless_stream_whose_client_left_is_given_up() {
    let engine = Engine::new(MemoryStore::new());
    let handler =
        service_fn(async |_| Ok::<_, Infallible>(http::Response::new(ticks(Duration::from_secs(15)))));
    drop(IdempotencyLayer::new(&engine).unwrap().layer(handler).oneshot(post("k").0.map(Body::from)).await);
    assert!(engine.drain(Duration::from_secs(11 * 60)).await);
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_trickles_times_out() {
    let handler = service_fn(async |_| Ok::<_, Infallible>(http::Response::new(Body::empty())));
    let service = IdempotencyLayer::new(&Engine::new(MemoryStore::new())).unwrap().layer(handler);
    let response = service.oneshot(post("k").0.map(|_| ticks(Duration::from_secs(1)))).await.unwrap();
    assert_eq!(response.status(), 408);
}

#[test]
fn a_layer_that_cant_work_fails_at_start_up_with_the_place() {
    let fails = |set_up: fn(LayerBuilder) -> LayerBuilder, words: &str| {
        let error = set_up(IdempotencyLayer::builder(&Engine::new(MemoryStore::new()))).build().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    };
    fails(|layer| layer.route("/pay/:id", Policy::new()), "/payments/{id}");
    fails(|layer| layer.route("pay", Policy::new()), "starts with /");
    fails(|layer| layer.route("/{a}", Policy::new()).route("/{b}", Policy::new()), "route \"/{b}\"");
    fails(|layer| layer.route("/pay", Policy::new().profile("nope")), "no profile \"nope\"");
    fails(|layer| layer.policy(Policy::new().scope_header("x")).scope(|_| None), "keep one");
    fails(|layer| layer.max_buffered(1000), "max_buffered");
}

#[tokio::test]
async fn a_nested_refusal_that_is_passed_on_never_says_that_nothing_ran() {
    use tower::ServiceExt;

    let layer =
        onceward_http::IdempotencyLayer::new(&onceward::Engine::new(onceward::store::MemoryStore::new()))
            .unwrap();
    let inner = layer.clone();
    let handler = async move |head: http::request::Parts| {
        inner.answer(&head, onceward::Refusal::RequestMismatch.into()).map(axum::body::Body::from)
    };
    let app = axum::Router::new().fallback(handler).layer(layer);
    for _ in 0..2 {
        let response = app.clone().oneshot(post("k").0.map(axum::body::Body::from)).await.unwrap();
        let problem = response.extensions().get::<onceward_http::Problem>().unwrap();
        assert_eq!(problem.code(), onceward_http::Code::OutcomeUnknown);
    }
}
