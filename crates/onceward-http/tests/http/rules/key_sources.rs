//! A key is found wherever clients put it, so that a keyed request never runs unguarded.

use onceward::Policy;

use super::compression::gzip;
use crate::support::{Framework, Server, keyless, on_both, post};

async fn optional(framework: Framework, policy: Policy) -> Server {
    Server::with(framework, policy.key_required(false)).await
}

async fn each_usual_spelling_of_the_header_is_the_same_key(framework: Framework) {
    let server = optional(framework, Policy::new()).await;
    for (line, key) in [
        ("k, k", "k"),
        ("k,k , k", "k"),
        (r#""k";a=1"#, "k"),
        (r#""k", "k""#, "k"),
        ("a, b", "a, b"),
        ("a,b, a,b", "a,b"),
        ("k, kk", "k, kk"),
        (r#""q, q""#, "q, q"),
        ("k;a=1", "k;a=1"),
        (&["x".repeat(255), "x".repeat(255)].join(", "), &"x".repeat(255)),
    ] {
        assert_eq!(server.send(post(line)).await.header("x-key"), Some(key), "{line}");
    }
    let other = |key| keyless().with("x-idempotency-key", key);
    let calls =
        [other("k"), other("k").with("idempotency-key", "k"), other("k").with("idempotency-key", "j")];
    assert_eq!(server.fates(calls).await, ["replayed", "replayed", "key_invalid"]);
}

async fn the_key_may_be_in_one_of_several_headers_or_in_the_query(framework: Framework) {
    let server = optional(framework, Policy::new().key_headers(["X-A", "X-B"])).await;
    assert_eq!(
        server.fates([keyless().with("x-a", "k"), keyless().with("x-b", "k")]).await,
        ["ran", "replayed"]
    );

    let server = optional(framework, Policy::new().key_query("token")).await;
    let calls =
        ["/pay?token=a+b", "/pay?t%6Fken=a%20b", "/pay?token=a&token=b", "/pay?token=", "/pay?other=a"];
    let fates = server.fates(calls.map(|target| keyless().to(target))).await;
    assert_eq!(fates, ["ran", "replayed", "key_invalid", "key_invalid", "ran"]);
}

async fn several_fields_make_one_key(framework: Framework) {
    let server = optional(framework, Policy::new().key_fields(["items.id", "items.kind"])).await;
    let with = |items: &str| keyless().json(format!(r#"{{"items": [{items}]}}"#));
    assert_eq!(server.send(with(r#"{"id": 7, "kind": "a"}"#)).await.header("x-key"), Some(r#"["7","a"]"#));
    for (items, fate) in [
        (r#"{"kind": "a", "id": 7}"#, "replayed"),
        (r#"{"id": "a", "kind": "b\",\"c"}"#, "ran"),
        (r#"{"id": "a\",\"b", "kind": "c"}"#, "ran"),
        (r#"{"id": 7}"#, "key_invalid"),
        (r#"{"id": 7, "kind": "a"}, {"id": 8, "kind": "a"}"#, "body_invalid"),
        (&format!(r#"{}{{"id": 7, "kind": "a"}}"#, "[".repeat(100_000)), "body_invalid"),
    ] {
        assert_eq!(server.send(with(items)).await.fate(), fate);
    }
    assert_eq!(server.send(with("")).await.header("x-key"), None);
}

async fn a_field_is_found_whatever_the_type_says(framework: Framework) {
    let server = optional(framework, Policy::new().key_field("meta.id")).await;
    let body = |key: &str| format!(r#"{}{{"meta": {{"id": "{key}"}}}}"#, " ".repeat(300));
    for media in
        ["text/plain", "application/x-www-form-urlencoded", "application/octet-stream", "multipart/form-data"]
    {
        let call = keyless().typed(media, body(media)).with("do-echo", "");
        let first = server.send(call.clone()).await;
        assert_eq!((first.header("x-key"), &first.body[..]), (Some(media), body(media).as_bytes()));
        assert_eq!(server.send(call).await.fate(), "replayed");
    }
    let mut untyped = keyless().json(body("k"));
    untyped.0.headers_mut().remove("content-type");
    for call in [
        untyped,
        keyless().typed("text/plain", "é$=1&meta.id=k"),
        keyless().form("meta%5Bid%5D=k"),
        keyless().json(gzip(body("k").as_bytes(), 0)).with("content-encoding", "gzip"),
    ] {
        let reply = server.beside_with(Policy::new().key_field("meta.id")).send(call).await;
        assert!(reply.header("x-key") == Some("k") || reply.fate() == "request_mismatch", "{reply:?}");
    }
    let utf16 =
        Vec::from_iter(format!("\u{feff}{}", body("k").trim()).encode_utf16().flat_map(u16::to_le_bytes));
    let parts = keyless().multipart("a=b", &[("name=\"meta.id\"", "k")]);
    let lines = keyless().typed("application/x-ndjson", format!("{{}}\n{}", body("k")));
    let calls = [keyless().json(&utf16), keyless().typed("text/plain", &utf16), parts, lines];
    assert_eq!(server.fates(calls).await, ["body_invalid"; 4]);
}

async fn a_body_with_no_fields_streams_past_the_limit(framework: Framework) {
    let server = optional(framework, Policy::new().key_field("id").limits_request(1000)).await;
    let picture = [&b"\x89PNG"[..], &[7; 100_000]].concat();
    assert_eq!(server.send(keyless().typed("image/png", &picture).with("do-echo", "")).await.body, picture);
}

async fn an_upgrade_header_does_not_lift_the_guard(framework: Framework) {
    let server = Server::plain(framework).await;
    let upgrade = [("connection", "upgrade"), ("upgrade", "other/1")];
    let calls = [post("k"), post("k"), keyless()].map(|call| call.with_all(&upgrade));
    assert_eq!(server.fates(calls).await, ["ran", "replayed", "key_missing"]);
}

on_both!(
    each_usual_spelling_of_the_header_is_the_same_key,
    the_key_may_be_in_one_of_several_headers_or_in_the_query,
    several_fields_make_one_key,
    a_field_is_found_whatever_the_type_says,
    a_body_with_no_fields_streams_past_the_limit,
    an_upgrade_header_does_not_lift_the_guard,
);
