//! Streaming calls, and which calls need a key.

use futures_util::stream::{self, iter, pending};
use futures_util::{StreamExt, TryStreamExt};
use onceward::Policy;
use tonic::Code;

use super::server::{Order, Shop, order, refusal};
use super::{KEY, refused};

const CHAT: &str = "/shop.Shop/Chat";
const WATCH: &str = "/shop.Shop/Watch";

#[tokio::test]
async fn a_keyless_stream_flows_both_ways() {
    for shop in [Shop::plain().await, Shop::described(Policy::new().key_required(true)).await] {
        let (send, mut orders) = tokio::sync::mpsc::unbounded_channel();
        let mut replies =
            shop.stream(CHAT, &[], stream::poll_fn(move |cx| orders.poll_recv(cx))).await.unwrap();
        for cents in 1..4 {
            send.send(order(cents)).unwrap();
            assert_eq!(replies.message().await.unwrap().unwrap(), cents.to_string());
        }
    }
}

#[tokio::test]
async fn by_default_only_described_unary_writes_need_a_key() {
    let (plain, described) = (Shop::plain().await, Shop::described(Policy::new()).await);
    for path in ["/shop.Shop/Look", "/shop.Shop/Set", WATCH, "/other.Service/Get"] {
        plain.unary(path, &[], order(1)).await.unwrap();
        described.unary(path, &[], order(1)).await.unwrap();
    }
    plain.buy(&[], order(1)).await.unwrap();
    assert_eq!(refusal(described.buy(&[], order(1)).await).1, "key_missing");
}

#[tokio::test]
async fn health_checks_and_reflection_pass_whatever_is_required() {
    for policy in [Policy::new(), Policy::new().key_field("request_id")] {
        let shop = Shop::start(|layer| layer.policy(policy.key_required(true))).await;
        for path in
            ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]
        {
            shop.unary(path, &[], order(1)).await.unwrap();
        }
        shop.buy(&[], order(1)).await.unwrap_err();
        assert_eq!(shop.runs(), 2);
    }
}

#[tokio::test]
async fn a_method_with_no_side_effects_is_never_replayed() {
    let shop = Shop::described(Policy::new()).await;
    for run in ["run 1", "run 2"] {
        assert_eq!(shop.unary("/shop.Shop/Look", &[KEY], order(1)).await.unwrap().into_inner(), run);
    }
}

#[tokio::test]
async fn a_key_on_a_described_stream_is_refused() {
    let shop = Shop::described(Policy::new()).await;
    for path in [CHAT, WATCH] {
        let call = shop.stream(path, &[KEY], pending()).await;
        assert!(call.as_ref().unwrap_err().message().contains("this method streams"));
        assert_eq!(refusal(call), refused(Code::InvalidArgument, "key_invalid", false));
    }
    assert_eq!(shop.runs(), 0);
}

#[tokio::test]
async fn a_key_field_on_a_stream_is_refused_and_not_ignored() {
    let shop = Shop::described(Policy::new().key_field("request_id")).await;
    let keyed = || iter([Order { request_id: "r".into(), ..order(1) }]);
    assert_eq!(refusal(shop.stream(WATCH, &[], keyed()).await).1, "key_invalid");
    assert_eq!(refusal(shop.stream(CHAT, &[], keyed()).await).1, "misconfigured");
    assert_eq!(shop.runs(), 0);
    shop.unary(WATCH, &[], order(1)).await.unwrap();
}

#[tokio::test]
async fn without_descriptors_a_keyed_request_stream_is_refused_and_does_not_hang() {
    let shop = Shop::plain().await;
    let sending = |count| shop.stream(CHAT, &[KEY], iter(vec![order(1); count]).chain(pending()));
    for call in futures_util::future::join_all([0, 1, 2].map(sending)).await {
        assert_eq!(refusal(call), refused(Code::InvalidArgument, "key_invalid", false));
    }
    assert_eq!(shop.runs(), 0);
}

#[tokio::test]
async fn without_descriptors_a_keyed_stream_of_replies_is_replayed_whole() {
    let shop = Shop::plain().await;
    for _ in 0..2 {
        let replies = shop.stream(WATCH, &[KEY, ("replies", "30000")], iter([order(1)])).await.unwrap();
        assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap(), vec!["run 1"; 30_000]);
    }
}

#[tokio::test]
async fn an_error_after_some_replies_is_unknown() {
    let shop = Shop::plain().await;
    let replies =
        shop.stream(WATCH, &[KEY, ("replies", "2"), ("end", "14")], iter([order(1)])).await.unwrap();
    assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(refusal(shop.stream(WATCH, &[KEY], iter([order(1)])).await).1, "outcome_unknown");
}
