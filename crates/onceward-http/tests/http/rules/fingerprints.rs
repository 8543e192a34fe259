//! Which requests under one key are the same request.

use bytes::Bytes;
use http::request::Parts;
use onceward::policy::BodyStrategy;
use onceward::{Fingerprint, Policy};
use onceward_http::Recipe;

use crate::support::{Call, Framework, Server, keyless, on_both, post};

async fn is_same(server: &Server, first: Call, retry: Call) -> bool {
    let key = format!("k{}", server.runs());
    let fates = server.fates([first, retry].map(|call| call.with("idempotency-key", &key))).await;
    assert!(fates == ["ran", "replayed"] || fates == ["ran", "request_mismatch"], "{fates:?}");
    fates[1] == "replayed"
}

async fn compare(server: &Server, make: impl Fn(&str) -> Call, pairs: &[(&str, &str, bool)]) {
    for (first, retry, same) in pairs {
        assert_eq!(is_same(server, make(first), make(retry)).await, *same, "{first:.80} and {retry:.80}");
    }
}

fn json(body: &str) -> Call {
    keyless().json(body)
}

async fn method_path_and_query_count_but_not_the_host(framework: Framework) {
    let server = Server::plain(framework).await;
    assert!(!is_same(&server, keyless(), keyless().by("PUT")).await);
    assert!(is_same(&server, keyless(), keyless().to("http://localhost:1/pay")).await);
    let pairs = [
        ("/pay", "/refund", false),
        ("/pay?dry_run=1", "/pay", false),
        ("/a/pay", "/b/pay", false),
        ("/pay?", "/pay", true),
    ];
    compare(&server, |target| keyless().to(target), &pairs).await;
}

async fn fields_are_compared_decoded_and_stably_sorted(framework: Framework) {
    let server = Server::plain(framework).await;
    let pairs = [
        ("a=1&b=2", "b=2&a=1", true),
        ("a=x+y", "%61=x%20y", true),
        ("a=1&b=0&a=2", "a=1&a=2&b=0", true),
        ("a=1&a=2", "a=2&a=1", false),
        ("a=%FF", "a=%FE", false),
        ("a=%2B", "a=+", false),
        ("a=1%26b%3D2", "a=1&b=2", false),
    ];
    compare(&server, |query| keyless().to(&format!("/pay?{query}")), &pairs).await;
    compare(&server, |form| keyless().form(form), &pairs).await;
    assert!(!is_same(&server, keyless().to("/pay?a=1").form(""), keyless().form("a=1")).await);
}

async fn json_is_compared_by_its_meaning(framework: Framework) {
    let server = Server::plain(framework).await;
    let nested = |depth, space| format!("{}{space}{}", "[".repeat(depth), "]".repeat(depth));
    let pairs = [
        (r#"{"a":100,"b":"é"}"#, r#" { "b": "\u00e9", "a": 1e2 } "#, true),
        ("100", "100.0", true),
        ("1e999999999", "10e999999998", true),
        ("9007199254740993", "9007199254740992", false),
        ("[1,2]", "[2,1]", false),
        ("1", "\"1\"", false),
        ("{broken", "{broken", true),
        ("{broken", "{ broken", false),
        (r#"{"a":1,"a":2}"#, r#"{"a":1, "a":2}"#, false),
        (&nested(128, ""), &nested(128, " "), true),
        (&nested(129, ""), &nested(129, " "), false),
    ];
    compare(&server, json, &pairs).await;
    assert!(
        is_same(&server, json("[1]"), keyless().typed("Application/vnd.api+JSON; charset=utf-8", "[ 1 ]"))
            .await
    );
    compare(&server, |body| keyless().typed("text/plain", body), &[("[1]", "[ 1 ]", false)]).await;
}

async fn the_whole_of_a_large_body_counts(framework: Framework) {
    let [one, spaced, two] = ["1", " 1", "2"].map(|end| format!("[\"{}\",{end}]", "x".repeat(1 << 20)));
    compare(&Server::plain(framework).await, json, &[(&one, &spaced, true), (&one, &two, false)]).await;
}

async fn multipart_is_compared_by_its_parts(framework: Framework) {
    let server = Server::plain(framework).await;
    let (field, file) =
        (("name=\"a\"", "1"), ("name=\"f\"; filename=\"x\"\r\nContent-Type: text/plain", "hi"));
    let first = || keyless().multipart("one", &[field, file]);
    assert!(is_same(&server, first(), keyless().multipart("two", &[field, file])).await);
    for other in [
        [file, field],
        [("name=\"b\"", "1"), file],
        [field, (file.0, "ho")],
        [field, (&file.0.replace("\"x\"", "\"y\""), "hi")],
        [field, (&file.0.replace("plain", "html"), "hi")],
        [field, (&file.0.replace("\"x\"", "\"x\"; filename*=UTF-8''z"), "hi")],
    ] {
        assert!(!is_same(&server, first(), keyless().multipart("one", &other)).await, "{other:?}");
    }
    let malformed = |body: &str| keyless().typed("multipart/form-data; boundary=b", body);
    compare(&server, malformed, &[("--b\r\nx", "--b\r\nx", true), ("--b\r\nx", "--b\r\ny", false)]).await;
}

async fn normalized_drops_white_space_and_raw_drops_nothing(framework: Framework) {
    let normalized = Server::with(framework, Policy::new().fingerprint_body(BodyStrategy::Normalized)).await;
    compare(
        &normalized,
        json,
        &[("[1, 2]", "[1,2]", true), ("\"a b\"", "\"ab\"", false), ("1", "1.0", false)],
    )
    .await;
    let raw = Server::with(framework, Policy::new().fingerprint_body(BodyStrategy::Raw)).await;
    compare(&raw, json, &[("[1, 2]", "[1,2]", false), ("[1]", "[1]", true)]).await;
}

async fn include_and_exclude_pass_through_arrays_and_match_form_fields(framework: Framework) {
    for policy in
        [Policy::new().fingerprint_exclude(["items.trace"]), Policy::new().fingerprint_include(["items.sku"])]
    {
        let server = Server::with(framework, policy).await;
        let items = |values: &str| {
            json(&format!(r#"{{"items": [{{"sku": {}, "trace": {}}}]}}"#, &values[..1], &values[1..]))
        };
        let form =
            |values: &str| keyless().form(format!("items.sku={}&items.trace={}", &values[..1], &values[1..]));
        let parts = |values: &str| {
            keyless().multipart(
                "b",
                &[("name=\"items.sku\"", &values[..1]), ("name=\"items.trace\"", &values[1..])],
            )
        };
        for make in [items as fn(&str) -> Call, form, parts] {
            compare(&server, make, &[("11", "12", true), ("11", "21", false)]).await;
        }
        compare(&server, items, &[("1x", "1y", false)]).await;
    }
}

async fn without_a_fingerprint_only_the_route_counts(framework: Framework) {
    let server = Server::with(framework, Policy::new().fingerprint_enabled(false)).await;
    assert!(is_same(&server, json("1"), json("2").to("/pay?q")).await);
    assert!(!is_same(&server, json("1"), json("1").to("/refund")).await);
}

async fn a_canonicalizer_reads_another_format(framework: Framework) {
    let lower = |body: &[u8]| (!body.starts_with(b"!")).then(|| body.to_ascii_lowercase());
    let server = Server::start(framework, |layer| layer.canonicalizer("text/csv", lower)).await;
    let pairs = [("A", "a", true), ("a", "b", false), ("!A", "!a", false)];
    compare(&server, |body| keyless().typed("Text/CSV; header=absent", body), &pairs).await;
}

/// A retry may be shorter than the first request.
struct Prefix;

impl Recipe for Prefix {
    fn fingerprint(&self, _: &Parts, body: &[u8]) -> Fingerprint {
        Fingerprint::custom(body)
    }

    fn matches(&self, first: &Fingerprint, retry: &Fingerprint) -> bool {
        first.as_bytes().starts_with(retry.as_bytes())
    }

    fn mismatch(&self, _: &Parts) -> Option<http::Response<Bytes>> {
        http::Response::builder().status(418).body("not that".into()).ok()
    }
}

async fn a_recipe_replaces_fingerprint_comparison_and_answer(framework: Framework) {
    let server = Server::start(framework, |layer| layer.recipe(Prefix)).await;
    assert_eq!(server.fates([post("k").json("123"), post("k").json("12")]).await, ["ran", "replayed"]);
    let refusal = server.send(post("k").json("1234")).await;
    assert_eq!((refusal.status.as_u16(), &refusal.body[..], server.runs()), (418, &b"not that"[..], 1));
}

async fn include_and_exclude_reach_the_query(framework: Framework) {
    for policy in [Policy::new().fingerprint_exclude(["sig"]), Policy::new().fingerprint_include(["sum"])] {
        let server = Server::with(framework, policy).await;
        let call = |target| post("k").to(target).with("x-original-uri", format!("/api{target}"));
        let calls = ["/pay?sum=1&sig=a", "/pay?sig=b&sum=1", "/pay?sum=2&sig=a"].map(call);
        assert_eq!(server.fates(calls).await, ["ran", "replayed", "request_mismatch"]);
    }
}

async fn an_identical_retry_replays_across_any_change_of_settings(framework: Framework) {
    let policies = [
        Policy::new(),
        Policy::new().fingerprint_enabled(false),
        Policy::new().fingerprint_body(onceward::policy::BodyStrategy::Raw),
        Policy::new().fingerprint_exclude(["a"]),
        Policy::new().fingerprint_include(["a"]),
        Policy::new().fingerprint_headers(["X-Org", "Accept", "Origin"]),
    ];
    let first = Server::with(framework, Policy::new().scope_header("X-Name")).await;
    let servers = policies.map(|policy| first.beside_with(policy.scope_header("X-Name")));
    for (index, server) in servers.iter().enumerate() {
        let call = post(&index.to_string()).to("/pay?a=1").json(r#"{"b": 2, "a": 1}"#);
        let call = call.with_all(&[("x-name", "u"), ("x-org", "o"), ("accept", "*/*")]);
        assert_eq!(server.send(call.clone()).await.fate(), "ran");
        for other in &servers {
            assert_eq!(other.send(call.clone()).await.fate(), "replayed");
        }
    }
}

on_both!(
    include_and_exclude_reach_the_query,
    an_identical_retry_replays_across_any_change_of_settings,
    method_path_and_query_count_but_not_the_host,
    fields_are_compared_decoded_and_stably_sorted,
    json_is_compared_by_its_meaning,
    the_whole_of_a_large_body_counts,
    multipart_is_compared_by_its_parts,
    normalized_drops_white_space_and_raw_drops_nothing,
    include_and_exclude_pass_through_arrays_and_match_form_fields,
    without_a_fingerprint_only_the_route_counts,
    a_canonicalizer_reads_another_format,
    a_recipe_replaces_fingerprint_comparison_and_answer,
);
