//! Keys in messages, and which messages are the same.

use onceward::store::MemoryStore;
use onceward::{Engine, Policy};
use onceward_http::IdempotencyLayer;
use prost::Message;
use tonic::Code;
use tonic::codec::CompressionEncoding::{Deflate, Gzip};

use super::server::{Order, Pair, Shop, labelled, order, refusal};
use super::{KEY, framed, refused};
use crate::support::{exchange, post};

async fn is_same(shop: Shop, first: Order, retry: Order) -> bool {
    shop.buy(&[KEY], first).await.unwrap();
    let retry = shop.buy(&[KEY], retry).await;
    assert_eq!(shop.runs(), 1);
    retry.is_ok() || refusal(retry).1 != "request_mismatch"
}

fn around(inner: Order) -> Order {
    Order { inner: Some(inner.encode_to_vec()), ..order(1) }
}

#[tokio::test]
async fn a_maps_order_counts_only_without_descriptors() {
    let in_any = |inner: Order| Order {
        extra: Some(Pair { name: "type.googleapis.com/shop.Order".into(), value: inner.encode_to_vec() }),
        ..order(1)
    };
    for wrap in [std::convert::identity, around, in_any] {
        let [first, reordered, other] =
            [["a", "b"], ["b", "a"], ["a", "c"]].map(|names| wrap(labelled(&names)));
        assert!(is_same(Shop::described(Policy::new()).await, first.clone(), reordered.clone()).await);
        assert!(!is_same(Shop::described(Policy::new()).await, first.clone(), other).await);
        assert!(!is_same(Shop::plain().await, first, reordered).await);
    }
}

#[tokio::test]
async fn field_order_packing_and_written_defaults_do_not_count() {
    let shop = Shop::described(Policy::new()).await;
    // cents = 5, trace = "t" and sizes = [1, 2]; then backwards, unpacked, and with an empty request_id.
    for (encoding, is_replay) in [("10052a017442020102", false), ("400140022a017410050a00", true)] {
        let call =
            post("k").to("/shop.Shop/Buy").typed("application/grpc", framed(&hex::decode(encoding).unwrap()));
        assert_eq!(exchange(shop.address, call.over_http2()).await.is_replay(), is_replay);
    }
}

#[tokio::test]
async fn unknown_fields_count() {
    let with = |text: &str| Order { undescribed: text.into(), ..order(1) };
    assert!(!is_same(Shop::described(Policy::new()).await, with("a"), with("b")).await);
    assert!(!is_same(Shop::described(Policy::new()).await, around(with("a")), around(order(1))).await);
    assert!(is_same(Shop::described(Policy::new()).await, with("a"), with("a")).await);
}

#[tokio::test]
async fn compression_does_not_count() {
    for mut shop in [Shop::plain().await, Shop::described(Policy::new()).await] {
        shop.buy(&[KEY], order(1)).await.unwrap();
        for encoding in [Gzip, Deflate] {
            shop.client = shop.client.clone().send_compressed(encoding);
            assert_eq!(shop.buy(&[KEY], order(1)).await.unwrap().into_inner(), "run 1");
            assert_eq!(refusal(shop.buy(&[KEY], order(2)).await).1, "request_mismatch");
        }
    }
}

#[tokio::test]
async fn decompression_stops_at_the_request_limit() {
    let mut shop = Shop::described(Policy::new().limits_request(10_000)).await;
    shop.client = shop.client.clone().send_compressed(Gzip);
    let bomb = shop.buy(&[KEY], Order { token: vec![0; 1 << 20], ..order(1) }).await;
    assert_eq!(
        (refusal(bomb), shop.runs()),
        (refused(Code::ResourceExhausted, "request_too_large", false), 0)
    );
}

#[tokio::test]
async fn include_and_exclude_select_fields() {
    let traced = |trace: &str, cents| around(Order { trace: trace.into(), ..order(cents) });
    for policy in [
        Policy::new().fingerprint_exclude(["inner.trace"]),
        Policy::new().fingerprint_include(["inner.cents"]),
    ] {
        assert!(is_same(Shop::described(policy.clone()).await, traced("a", 1), traced("b", 1)).await);
        assert!(!is_same(Shop::described(policy).await, traced("a", 1), traced("a", 2)).await);
    }
}

#[tokio::test]
async fn a_key_comes_from_a_field_of_the_message() {
    let named = Order { request_id: "r-1".into(), token: vec![0xab, 1], ..order(7) };
    for (path, message, key) in [
        ("request_id", named.clone(), "r-1"),
        ("requestId", named.clone(), "r-1"),
        ("inner.request_id", around(named.clone()), "r-1"),
        ("cents", named.clone(), "7"),
        ("token", named.clone(), "ab01"),
    ] {
        let shop = Shop::described(Policy::new().key_field(path)).await;
        for _ in 0..2 {
            assert_eq!(shop.buy(&[], message.clone()).await.unwrap().metadata().get("x-key").unwrap(), key);
        }
        assert_eq!(
            refusal(shop.buy(&[KEY], order(0)).await),
            refused(Code::InvalidArgument, "key_missing", false)
        );
        assert_eq!(shop.runs(), 1);
    }
}

#[tokio::test]
async fn a_key_field_without_descriptors_refuses_the_call() {
    let shop =
        Shop::start(|layer| layer.policy(Policy::new().key_field("request_id").key_required(false))).await;
    let call = shop.buy(&[], Order { request_id: "r".into(), ..order(1) }).await;
    assert!(call.as_ref().unwrap_err().message().contains("descriptors"));
    assert_eq!((refusal(call), shop.runs()), (refused(Code::Internal, "misconfigured", false), 0));
}

#[tokio::test]
async fn a_key_closure_sees_the_decompressed_message() {
    let mut shop =
        Shop::start(|layer| layer.key(|_, message| Some(Order::decode(message).ok()?.request_id))).await;
    shop.client = shop.client.clone().send_compressed(Gzip);
    let reply = shop.buy(&[], Order { request_id: "r".into(), ..order(1) }).await.unwrap();
    assert_eq!(reply.metadata().get("x-key").unwrap(), "r");
}

#[tokio::test]
async fn a_message_too_deep_or_large_to_decode_counts_by_its_bytes_and_never_hides_a_key() {
    let nested =
        |depth| Order { request_id: "r".into(), ..(0..depth).fold(order(1), |inner, _| around(inner)) };
    let large = Order { request_id: "r".into(), token: vec![1; 5 << 20], ..order(1) };
    let optional = || Shop::described(Policy::new().key_field("request_id").key_required(false));
    for (message, code) in [(nested(2_000), "body_invalid"), (large, "request_too_large")] {
        assert!(is_same(Shop::described(Policy::new()).await, message.clone(), message.clone()).await);
        assert_eq!(refusal(optional().await.buy(&[], message).await).1, code);
    }
    assert_eq!(optional().await.buy(&[], nested(99)).await.unwrap().metadata().get("x-key").unwrap(), "r");
}

#[tokio::test]
async fn the_deepest_nesting_of_any_fits_the_stack() {
    let message = (0..5).fold(order(1), |inner, _| {
        let extra = Some(Pair { name: "/shop.Order".into(), value: inner.encode_to_vec() });
        (0..98).fold(Order { extra, ..order(1) }, |inner, _| around(inner))
    });
    assert!(is_same(Shop::described(Policy::new()).await, message.clone(), message).await);
}

#[tokio::test]
async fn a_bad_descriptor_set_fails_the_build() {
    for set in [&b"not protobuf"[..], b""] {
        let built = IdempotencyLayer::builder(&Engine::new(MemoryStore::new())).descriptors(set).build();
        assert!(built.unwrap_err().to_string().contains("--include_imports"));
    }
}
