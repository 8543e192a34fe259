//! What statuses do to keys, and the layer's own statuses.

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward::policy::OnError;
use onceward::{Policy, Recovery};
use prost::Message;
use tonic::Code;
use tonic::codec::CompressionEncoding::Gzip;

use super::server::{Shop, order, refusal};
use super::{KEY, framed, refused};
use crate::support::{Framework, Server, post, until};

#[tokio::test]
async fn a_replay_has_the_same_message_metadata_and_trailers() {
    let shop = Shop::plain().await;
    let first = shop.buy(&[KEY, ("end", "0")], order(1)).await.unwrap();
    let retry = shop.buy(&[KEY], order(1)).await.unwrap();
    assert_eq!((first.get_ref().as_str(), retry.get_ref().as_str(), shop.runs()), ("run 1", "run 1", 1));
    assert_eq!(Vec::from_iter(retry.metadata().get_all("x-shop")), ["a", "b"]);
    assert_eq!(retry.metadata().get("x-last").unwrap(), "word");
    assert_eq!(retry.metadata().get("x-key").unwrap(), "k");
    assert_eq!(retry.metadata().get("idempotent-replayed").unwrap(), "true");
    assert!(!first.metadata().contains_key("idempotent-replayed"));
}

#[tokio::test]
async fn another_message_method_or_caller_is_an_invalid_argument() {
    let shop = Shop::plain().await;
    shop.buy(&[KEY], order(1)).await.unwrap();
    let mismatch = refused(Code::InvalidArgument, "request_mismatch", false);
    assert_eq!(refusal(shop.buy(&[KEY], order(2)).await), mismatch);
    assert_eq!(refusal(shop.unary("/shop.Shop/Set", &[KEY], order(1)).await), mismatch);
    let other = shop.buy(&[KEY, ("authorization", "Bearer b")], order(1)).await;
    assert_eq!(refusal(other), refused(Code::InvalidArgument, "caller_mismatch", false));
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn of_fifty_racers_one_runs_and_the_rest_are_unavailable() {
    let shop = Shop::plain().await;
    let mut racers = FuturesUnordered::from_iter((0..50).map(|_| shop.buy(&[KEY, ("hold", "")], order(1))));
    for _ in 1..50 {
        assert_eq!(refusal(racers.next().await.unwrap()), refused(Code::Unavailable, "in_progress", true));
    }
    shop.state.gate.add_permits(1);
    assert_eq!((racers.next().await.unwrap().unwrap().get_ref().as_str(), shop.runs()), ("run 1", 1));
}

#[tokio::test]
async fn only_a_status_that_refuses_the_call_releases_its_key() {
    check_statuses(Shop::plain().await, &[1, 2, 4, 8, 13, 14, 15]).await;
}

#[tokio::test]
async fn on_error_release_leaves_cancelled_and_deadline_exceeded_unknown() {
    let policy = Policy::new().on_error(OnError::Release);
    check_statuses(Shop::start(|layer| layer.policy(policy)).await, &[1, 4]).await;
}

async fn check_statuses(shop: Shop, unknown: &[i32]) {
    for (place, code) in ["fail", "end"].into_iter().flat_map(|place| (1..=16).map(move |code| (place, code)))
    {
        let (key, number) = (format!("{place}{code}"), code.to_string());
        let key = ("idempotency-key", key.as_str());
        let failure = shop.buy(&[key, (place, &number), ("replies", "0")], order(1)).await.unwrap_err();
        assert_eq!(failure.code(), Code::from(code));
        let retry = shop.buy(&[key], order(1)).await;
        if unknown.contains(&code) {
            let original = retry.as_ref().unwrap_err().metadata().get("idempotency-original-status");
            assert_eq!(original.unwrap(), &number);
            assert_eq!(refusal(retry), refused(Code::Unknown, "outcome_unknown", false));
        } else {
            assert_eq!(retry.unwrap().into_inner(), format!("run {}", shop.runs()), "{key:?}");
        }
    }
}

#[tokio::test]
async fn an_outcome_in_a_status_overrides_it_and_is_not_passed_on() {
    for place in ["fail", "end"] {
        let shop = Shop::plain().await;
        let call = async |key: &[_], outcome| {
            let metadata = [key, &[(place, "9"), ("replies", "0"), ("outcome", outcome)]].concat();
            let status = shop.buy(&metadata, order(1)).await.unwrap_err();
            assert!(!status.metadata().contains_key("idempotency-outcome"), "{status:?}");
            (status.code(), status.message().to_owned())
        };
        for _ in 0..2 {
            assert_eq!(call(&[KEY], "keep").await, (Code::FailedPrecondition, "run 1".into()));
        }
        assert_eq!(call(&[("idempotency-key", "u")], "unknown").await.0, Code::FailedPrecondition);
        assert_eq!(call(&[("idempotency-key", "u")], "unknown").await.0, Code::Unknown);
        assert_eq!(call(&[], "keep").await.1, "run 3");
    }
}

#[tokio::test]
async fn a_verdict_among_a_replys_extensions_overrides_ok() {
    let shop = Shop::plain().await;
    shop.buy(&[KEY, ("release", "")], order(1)).await.unwrap();
    assert_eq!(shop.buy(&[KEY], order(1)).await.unwrap().into_inner(), "run 2");
}

#[tokio::test]
async fn a_call_that_its_client_cancels_goes_on_and_is_replayed() {
    let shop = Shop::plain().await;
    tokio::select! {
        reply = shop.buy(&[KEY, ("hold", "")], order(1)) => panic!("{reply:?}"),
        () = until(|| shop.runs() == 1) => {}
    }
    assert_eq!(refusal(shop.buy(&[KEY], order(1)).await).1, "in_progress");
    shop.state.gate.add_permits(1);
    until(|| shop.engine.is_idle()).await;
    assert_eq!(shop.buy(&[KEY], order(1)).await.unwrap().into_inner(), "run 1");
}

#[tokio::test]
async fn answers_made_inside_the_layer_are_statuses_and_settle_the_key_by_their_code() {
    let shop = Shop::plain().await;
    let unreachable = shop.buy(&[KEY, ("answer", "\"upstream_unreachable\"")], order(1)).await;
    assert_eq!(unreachable.as_ref().unwrap_err().message(), "100% lost");
    assert_eq!(refusal(unreachable), refused(Code::Unavailable, "upstream_unreachable", true));
    for _ in 0..2 {
        let lost = shop.buy(&[KEY, ("answer", "\"outcome_unknown\"")], order(1)).await;
        assert_eq!((refusal(lost), shop.runs()), (refused(Code::Unknown, "outcome_unknown", false), 2));
    }
}

#[tokio::test]
async fn a_compressed_reply_is_replayed_in_an_encoding_that_the_retry_accepts() {
    let mut shop = Shop::plain().await;
    let plain = shop.client.clone();
    shop.client = plain.clone().accept_compressed(Gzip);
    for _ in 0..2 {
        assert_eq!(
            shop.buy(&[KEY], order(1)).await.unwrap().metadata().get("grpc-encoding").unwrap(),
            "gzip"
        );
    }
    shop.client = plain;
    let retry = shop.buy(&[KEY], order(1)).await.unwrap();
    assert_eq!((retry.get_ref().as_str(), retry.metadata().get("grpc-encoding")), ("run 1", None));
}

#[tokio::test]
async fn a_recover_hooks_reply_gets_its_status_in_trailers() {
    let shop = Shop::start(|layer| {
        layer.recover(async |_| {
            let body = Bytes::from(framed(&String::from("found").encode_to_vec()));
            Ok(Recovery::Done(
                http::Response::builder().header("content-type", "application/grpc").body(body)?,
            ))
        })
    })
    .await;
    shop.buy(&[KEY, ("fail", "4")], order(1)).await.unwrap_err();
    let mut replies =
        shop.stream("/shop.Shop/Buy", &[KEY], futures_util::stream::iter([order(1)])).await.unwrap();
    assert_eq!(replies.message().await.unwrap().unwrap(), "found");
    assert_eq!(replies.trailers().await.unwrap().unwrap().get("grpc-status").unwrap(), "0");
}

#[tokio::test]
async fn an_answer_with_no_grpc_status_is_never_kept() {
    let server = Server::plain(Framework::Axum).await;
    for (status, retry_runs) in
        [("200", false), ("201", false), ("302", false), ("502", false), ("404", true)]
    {
        let call = || post(status).typed("application/grpc", framed(b"")).with("do-status", status);
        assert_eq!(server.send(call()).await.status.as_str(), status);
        let code = server.send(call()).await.header("idempotency-code").map(String::from);
        assert_eq!(code.as_deref(), (!retry_runs).then_some("outcome_unknown"), "{status}");
    }
}

#[tokio::test]
async fn a_reply_in_an_encoding_that_cant_be_undone_says_what_to_accept() {
    let server = Server::plain(Framework::Axum).await;
    let call = || {
        post("k")
            .typed("application/grpc", framed(b""))
            .with_all(&[("do-trailer", "grpc-status: 0"), ("do-status", "200")])
    };
    server.send(call().with("do-header", "grpc-encoding: zstd").with("do-hex", "0100000001ff")).await;
    let refusal = server.send(call()).await;
    assert!(refusal.header("grpc-message").unwrap().contains("compressed with zstd"), "{refusal:?}");
    assert!(server.send(call().with("grpc-accept-encoding", "gzip, zstd")).await.is_replay());
    assert_eq!(server.runs(), 1);
}

#[tokio::test]
async fn grpc_web_is_refused_with_a_key_and_passes_without() {
    let by_field = Server::with(Framework::Axum, Policy::new().key_field("request_id")).await;
    let server = Server::plain(Framework::Axum).await;
    for media in ["application/grpc-web", "application/grpc-web+proto", "application/grpc-web-text"] {
        for server in [&server, &by_field] {
            let refusal = server.send(post("k").typed(media, framed(b""))).await;
            assert_eq!((refusal.status.as_u16(), refusal.header("grpc-status")), (200, Some("13")));
            assert!(refusal.header("grpc-message").unwrap().contains("gRPC-Web"));
        }
        assert_eq!(server.send(crate::support::keyless().typed(media, framed(b""))).await.status, 201);
    }
    assert_eq!((server.runs(), by_field.runs()), (3, 0));
}

#[test]
fn a_kept_error_is_stored_as_a_failure() {
    for (status, is_failure) in [("0", false), ("9", true)] {
        let reply = http::Response::builder()
            .header("content-type", "application/grpc")
            .header("grpc-status", status);
        let stored = onceward_http::stored_response(&reply.body(Bytes::new()).unwrap());
        assert_eq!(matches!(stored, onceward::raw::Stored::Failure(_)), is_failure);
    }
}

#[tokio::test]
async fn a_handler_that_outlasts_the_timeout_is_unknown_until_it_replies() {
    let shop =
        Shop::start(|layer| layer.policy(Policy::new().timeout(std::time::Duration::from_millis(500)))).await;
    let late = shop.buy(&[KEY, ("hold", "")], order(1)).await;
    assert_eq!(refusal(late), refused(Code::Unknown, "outcome_unknown", false));
    shop.state.gate.add_permits(1);
    until(|| shop.engine.is_idle()).await;
    assert_eq!((shop.buy(&[KEY], order(1)).await.unwrap().get_ref().as_str(), shop.runs()), ("run 1", 1));
}
