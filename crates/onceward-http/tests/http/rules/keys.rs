//! Which requests are guarded, and where their keys come from.

use onceward::Policy;
use onceward::policy::{EmptyBody, KeyFormat};

use crate::support::{Framework, Server, keyless, on_both, post};

async fn writes_are_guarded_and_other_methods_pass(framework: Framework) {
    let server = Server::plain(framework).await;
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(
            server.fates([post(method).by(method), post(method).by(method)]).await,
            ["ran", "replayed"]
        );
    }
    for method in ["GET", "HEAD", "OPTIONS", "QUERY"] {
        assert_eq!(
            server.fates([post("k").by(method), post("k").by(method), keyless().by(method)]).await,
            ["ran"; 3]
        );
    }
}

async fn a_key_is_required_unless_the_policy_says_otherwise(framework: Framework) {
    let refusal = Server::plain(framework).await.send(keyless()).await;
    assert_eq!(refusal.problem(), "400 key_missing false");
    assert!(refusal.json()["detail"].as_str().unwrap().contains("Idempotency-Key"));
    let server = Server::start(framework, |layer| {
        layer
            .keys_optional()
            .route("/must/{id}", Policy::new().key_required(true))
            .route("/must/not", Policy::new().enabled(false))
    })
    .await;
    let calls =
        [keyless(), keyless(), keyless().to("/must/1"), post("k").to("/must/not"), post("k").to("/must/not")];
    assert_eq!(server.fates(calls).await, ["ran", "ran", "key_missing", "ran", "ran"]);
}

async fn the_most_specific_pattern_wins_also_among_catch_alls(framework: Framework) {
    let routes = [
        ("/{*all}", "/other"),
        ("/payments/{*rest}", "/payments/7/refund"),
        ("/payments/{id}/capture", "/payments/7/capture"),
        ("/payments/{id}", "/payments/7"),
        ("/payments/{id}/notes/{*rest}", "/payments/7/notes/1/2"),
        ("/payments/batch/{*rest}", "/payments/batch/capture"),
        ("/{tenant}/7/refund", "/shop/7/refund"),
    ];
    let answering = |status: u16| Policy::new().status(onceward_http::Code::KeyMissing, status);
    let server = Server::start(framework, |layer| {
        routes.iter().zip(460..).fold(layer, |layer, (route, status)| layer.route(route.0, answering(status)))
    })
    .await;
    for ((pattern, path), status) in routes.into_iter().zip(460..) {
        assert_eq!(server.send(keyless().to(path)).await.status.as_u16(), status, "{pattern}");
    }
    let twins = onceward_http::IdempotencyLayer::builder(&server.engine)
        .route("/a/{x}/{*one}", Policy::new())
        .route("/a/{y}/{*other}", Policy::new());
    assert!(twins.build().is_err_and(|error| error.to_string().contains("conflict")));
}

async fn a_keyless_request_passes_unchecked(framework: Framework) {
    let policy = Policy::new().key_required(false).scope_header("x-user").limits_request(1);
    let call = keyless().json("[1, 2]").with("do-echo", "").with("do-header", "idempotency-outcome: keep");
    let reply = Server::with(framework, policy).await.send(call).await;
    assert_eq!((&reply.body[..], reply.header("idempotency-outcome")), (&b"[1, 2]"[..], None));
}

async fn bare_and_quoted_keys_are_one_key_and_case_counts(framework: Framework) {
    let server = Server::plain(framework).await;
    let both = post("k").with("idempotency-key", "\"k\"");
    let keys = ["k", "\"k\"", "K", r#"a "b\c"#, r#""a \"b\\c""#, &"x".repeat(255)].map(post);
    assert_eq!(server.fates(keys).await, ["ran", "replayed", "ran", "ran", "replayed", "ran"]);
    assert_eq!(server.send(both).await.fate(), "replayed");
}

async fn a_malformed_key_is_refused(framework: Framework) {
    let server = Server::with(framework, Policy::new().key_required(false)).await;
    let malformed = ["", "\"\"", "\"open", "\"a\"b", r#""\n""#, "é", "a\tb", &"x".repeat(256)].map(post);
    for call in malformed.into_iter().chain([post("a").with("idempotency-key", "b")]) {
        assert_eq!(server.send(call).await.problem(), "400 key_invalid false");
    }
    assert_eq!(server.runs(), 0);
}

async fn the_keys_header_and_format_are_settings(framework: Framework) {
    let server =
        Server::with(framework, Policy::new().key_header("Client-Token").key_format(KeyFormat::Uuid)).await;
    let uuid = "8e03978e-40d5-43e8-bc93-6894a57f9324";
    let with = |key: &str| keyless().with("client-token", key);
    let calls = [post(uuid), with("k"), with(uuid), with(&format!("\"{uuid}\""))];
    assert_eq!(server.fates(calls).await, ["key_missing", "key_invalid", "ran", "replayed"]);
}

async fn a_key_field_is_a_string_or_a_numbers_text(framework: Framework) {
    let server = Server::with(framework, Policy::new().key_field("meta.id")).await;
    let large = format!(r#"{{"pad": "{}", "meta": {{"id": "late"}}}}"#, "x".repeat(100_000));
    for (call, key) in [
        (keyless().json(r#"{"id": "no", "meta": {"\u0069d": "a\u0062"}}"#), "ab"),
        (keyless().json(r#"{"meta": {"id": 9007199254740993}}"#), "9007199254740993"),
        (keyless().json("\u{feff}{\"meta\": {\"id\": \"bom\"}}"), "bom"),
        (keyless().json(large), "late"),
        (keyless().form("a=1&meta.id=f+%31"), "f 1"),
        (keyless().multipart("b", &[("name=\"meta.id\"", "part")]), "part"),
    ] {
        let reply = server.send(call.clone().with("do-echo", "")).await;
        assert_eq!((reply.header("x-key"), &reply.body), (Some(key), call.0.body()));
        assert_eq!(server.send(call).await.fate(), "replayed");
    }
    for body in ["{}", r#"{"meta": null}"#, r#"{"meta": {"id": null}}"#, "[]", "nonsense", ""] {
        assert_eq!(server.send(post("k").json(body)).await.fate(), "key_missing", "{body}");
    }
    for id in ["\"\"", "true", "[true]", "{}", r#""a", "id": "b""#] {
        assert_eq!(
            server.send(keyless().json(format!(r#"{{"meta": {{"id": {id}}}}}"#))).await.fate(),
            "key_invalid"
        );
    }
}

async fn requests_without_the_key_field_share_no_record(framework: Framework) {
    let server = Server::with(framework, Policy::new().key_field("id").key_required(false)).await;
    for call in [keyless().json("[7]"), keyless().json("[7]"), keyless().typed("text/plain", "[7]")] {
        let reply = server.send(call.with("do-echo", "")).await;
        assert_eq!((reply.fate(), &reply.body[..]), ("ran".into(), &b"[7]"[..]));
    }
}

async fn a_body_that_could_hide_its_key_field_never_runs_unguarded(framework: Framework) {
    let server = Server::with(framework, Policy::new().key_field("id").key_required(false)).await;
    let deep = format!(r#"{{"a": {}{}, "id": "k"}}"#, "[".repeat(500), "]".repeat(500));
    let calls = [
        keyless().json(deep),
        keyless().json(b"\x1f\x8b").with("content-encoding", "gzip"),
        keyless().json("{\"note\": \"a raw\nbreak\", \"id\": \"k\"}"),
        keyless().typed(
            "multipart/form-data; boundary=b",
            "--b\nContent-Disposition: form-data; name=id\n\nk\n--b--",
        ),
    ];
    assert_eq!(server.fates(calls).await, ["body_invalid"; 4]);
    // JavaScript writes half an emoji this way.
    server.send(keyless().json(r#"{"note": "\ud83d", "id": "half"}"#)).await;
    assert_ne!(server.send(keyless().json(r#"{"note": "\ud83d", "id": "half"}"#)).await.fate(), "ran");
    let flawed_later = || keyless().json(r#"{"id": "k", oops}"#);
    assert_eq!(
        server.fates([flawed_later(), flawed_later(), keyless().json("{oops")]).await,
        ["ran", "replayed", "ran"]
    );
}

async fn a_closure_can_give_the_key(framework: Framework) {
    let key =
        |head: &http::request::Parts, body: &[u8]| Some(format!("{}/{}", head.uri.query()?, body.len()));
    let server = Server::start(framework, |layer| layer.key(key)).await;
    assert_eq!(server.send(keyless().to("/pay?q")).await.header("x-key"), Some("q/2"));
    assert_eq!(server.fates([keyless().to("/pay?q"), post("k")]).await, ["replayed", "key_missing"]);
}

async fn checks_go_key_scope_size_empty_body(framework: Framework) {
    let policy =
        Policy::new().scope_header("x-user").limits_request(4).fingerprint_empty_body(EmptyBody::Reject);
    let server = Server::with(framework, policy).await;
    let named = || post("k").with("x-user", "u");
    for (call, problem) in [
        (post("").json("12345"), "400 key_invalid false"),
        (post("k").json("12345"), "400 scope_missing false"),
        (named().json("12345"), "413 request_too_large false"),
        (named().json(""), "400 body_empty false"),
    ] {
        assert_eq!(server.send(call).await.problem(), problem);
    }
    assert_eq!(server.send(named().json("1234")).await.fate(), "ran");
}

on_both!(
    writes_are_guarded_and_other_methods_pass,
    a_key_is_required_unless_the_policy_says_otherwise,
    the_most_specific_pattern_wins_also_among_catch_alls,
    a_keyless_request_passes_unchecked,
    bare_and_quoted_keys_are_one_key_and_case_counts,
    a_malformed_key_is_refused,
    the_keys_header_and_format_are_settings,
    a_key_field_is_a_string_or_a_numbers_text,
    requests_without_the_key_field_share_no_record,
    a_body_that_could_hide_its_key_field_never_runs_unguarded,
    a_closure_can_give_the_key,
    checks_go_key_scope_size_empty_body,
);
