//! What a response does to its key, and what its replay looks like.

use onceward::Policy;
use onceward::policy::{OnError, OnUnknown};

use crate::support::{Framework, Server, keyless, on_both, post};

/// The fate of a retry after a first response that was made with these wishes.
async fn after(server: &Server, status: &str, wishes: &[(&'static str, &str)]) -> String {
    let key = format!("k{}", server.runs());
    let first = server.send(post(&key).with("do-status", status).with_all(wishes)).await;
    assert_eq!(
        (first.status.as_str(), first.fate(), first.header("idempotency-outcome")),
        (status, "ran".into(), None)
    );
    let retry = server.send(post(&key)).await;
    assert!(!retry.is_replay() || (retry.status, &retry.body) == (first.status, &first.body), "{retry:?}");
    assert_eq!(retry.header("idempotency-outcome"), None);
    retry.fate()
}

async fn check_table(server: Server, table: [(&str, &str); 3]) {
    for (statuses, fate) in table {
        for status in statuses.split(' ') {
            assert_eq!(after(&server, status, &[]).await, fate, "{status}");
        }
    }
}

async fn a_status_keeps_releases_or_leaves_unknown(framework: Framework) {
    let table = [
        ("200 201 202 301 303 402", "replayed"),
        ("408 500 502 503 504 505 507 520 524 527 599", "outcome_unknown"),
        ("307 308 400 401 403 404 409 422 425 429 501", "ran"),
    ];
    check_table(Server::plain(framework).await, table).await;
}

async fn on_error_release_frees_only_what_is_undeclared(framework: Framework) {
    let table = [("200 402", "replayed"), ("408 502 504", "outcome_unknown"), ("400 500 503 520", "ran")];
    check_table(Server::with(framework, Policy::new().on_error(OnError::Release)).await, table).await;
}

async fn retry_after_makes_a_refusal_of_a_503_alone(framework: Framework) {
    let (server, later) = (Server::plain(framework).await, [("do-header", "retry-after: 1")]);
    assert_eq!(after(&server, "503", &later).await, "ran");
    assert_eq!(after(&server, "500", &later).await, "outcome_unknown");
}

async fn a_retry_is_told_the_status_that_left_its_key_unknown(framework: Framework) {
    let server = Server::plain(framework).await;
    for (status, is_undeclared) in [(500, true), (504, false)] {
        let call = post(&status.to_string());
        server.send(call.clone().with("do-status", status.to_string())).await;
        let retry = server.send(call).await.json();
        let names = |remedy| retry["detail"].as_str().unwrap().contains(remedy);
        assert_eq!(retry["original_status"], status);
        assert_eq!(["Idempotency-Outcome: release", "on_error = \"release\""].map(names), [is_undeclared; 2]);
    }
}

async fn a_failed_rerun_keeps_the_doubt_and_the_count(framework: Framework) {
    let server = Server::with(framework, Policy::new().on_unknown(OnUnknown::Rerun)).await;
    for (status, attempt) in [("500", "1"), ("429", "2"), ("400", "3"), ("201", "4")] {
        let reply = server.send(post("k").with("do-status", status)).await;
        assert_eq!((reply.status.as_str(), reply.header("x-attempt")), (status, Some(attempt)));
        assert_eq!(server.send(post("k").json("[2]")).await.fate(), "request_mismatch");
    }
}

async fn a_class_leaves_out_what_invites_a_retry_unless_it_is_named(framework: Framework) {
    let policy = Policy::new().keep(["2xx", "4xx", "5xx", "429", "504"]);
    let table =
        [("400 404 429 500 503 504", "replayed"), ("408 502", "outcome_unknown"), ("303 401 403 425", "ran")];
    check_table(Server::with(framework, policy).await, table).await;
}

async fn a_header_or_an_extension_overrides_the_status(framework: Framework) {
    let server = Server::plain(framework).await;
    for (status, word, fate) in
        [("500", "keep", "replayed"), ("200", "release", "ran"), ("400", "unknown", "outcome_unknown")]
    {
        let header = format!("idempotency-outcome: {}", word.to_uppercase());
        assert_eq!(after(&server, status, &[("do-header", &header)]).await, fate);
        assert_eq!(after(&server, status, &[("do-verdict", word)]).await, fate);
    }
}

async fn a_garbled_override_never_releases(framework: Framework) {
    let server = Server::with(framework, Policy::new().on_error(OnError::Release)).await;
    for header in ["idempotency-outcome: kep", "idempotency-outcome: keep, release"] {
        assert_eq!(after(&server, "500", &[("do-header", header)]).await, "outcome_unknown");
        assert_eq!(after(&server, "200", &[("do-header", header)]).await, "replayed");
    }
}

async fn a_replay_has_the_same_headers_and_bytes_less_those_for_one_caller(framework: Framework) {
    let server = Server::plain(framework).await;
    let kept = ["location: /p/1", "link: <b>, <c>", "x-z: ", "link: <a>", "x-a: 1"];
    let dropped = [
        "set-cookie: s=1",
        "www-authenticate: Basic",
        "proxy-authenticate: Basic",
        "keep-alive: timeout=5",
        "x-hop: 1",
    ];
    let others = ["connection: x-hop", "date: Mon, 01 Jan 2001 00:00:00 GMT"];
    let call = post("k").typed("application/octet-stream", b"\0\xff\r\n").with("do-echo", "");
    let call =
        kept.iter().chain(&dropped).chain(&others).fold(call, |call, line| call.with("do-header", line));
    let (first, retry) = (server.send(call.clone()).await, server.send(call).await);
    assert_eq!((first.is_replay(), retry.is_replay(), &retry.body[..]), (false, true, &b"\0\xff\r\n"[..]));
    for name in kept.map(|line| line.split_once(':').unwrap().0).into_iter().chain(["content-length"]) {
        assert!(
            first.headers.contains_key(name) && retry.headers.get_all(name) == first.headers.get_all(name),
            "{name}"
        );
    }
    assert_eq!(Vec::from_iter(retry.headers.get_all("link")), ["<b>, <c>", "<a>"]);
    for name in dropped.map(|line| line.split_once(':').unwrap().0) {
        assert!(first.headers.contains_key(name) && !retry.headers.contains_key(name), "{name}");
    }
    assert_ne!(retry.header("date"), first.header("date"));
}

async fn a_response_with_no_body_is_replayed(framework: Framework) {
    let server = Server::plain(framework).await;
    for status in ["204", "200", "304"] {
        assert_eq!(after(&server, status, &[("do-size", "0")]).await, "replayed");
    }
}

async fn a_response_over_the_limit_arrives_whole_and_is_not_stored(framework: Framework) {
    let server = Server::with(framework, Policy::new().limits_response(100_000)).await;
    assert_eq!(after(&server, "200", &[("do-size", "100000")]).await, "replayed");
    assert_eq!(server.send(post("big").with("do-size", "100001")).await.body.len(), 100_001);
    let retry = server.send(post("big")).await;
    assert_eq!(
        (retry.problem(), &retry.json()["original_status"]),
        ("410 response_not_stored false".into(), &201.into())
    );
}

async fn store_body_false_keeps_only_the_fact(framework: Framework) {
    let server = Server::with(framework, Policy::new().store_body(false)).await;
    assert_eq!(after(&server, "200", &[]).await, "response_not_stored");
}

on_both!(
    a_status_keeps_releases_or_leaves_unknown,
    on_error_release_frees_only_what_is_undeclared,
    retry_after_makes_a_refusal_of_a_503_alone,
    a_retry_is_told_the_status_that_left_its_key_unknown,
    a_failed_rerun_keeps_the_doubt_and_the_count,
    a_class_leaves_out_what_invites_a_retry_unless_it_is_named,
    a_header_or_an_extension_overrides_the_status,
    a_garbled_override_never_releases,
    a_replay_has_the_same_headers_and_bytes_less_those_for_one_caller,
    a_response_with_no_body_is_replayed,
    a_response_over_the_limit_arrives_whole_and_is_not_stored,
    store_body_false_keeps_only_the_fact,
);

/// actix-web keeps no order among headers.
#[tokio::test]
async fn taking_the_outcome_header_out_keeps_the_order_of_the_rest() {
    let server = Server::with(Framework::Axum, Policy::new().key_required(false)).await;
    let lines = ["idempotency-outcome: keep", "n-1: a", "n-2: b", "n-3: c"].map(|line| ("do-header", line));
    for call in [post("k"), post("k"), keyless()] {
        let headers = server.send(call.with_all(&lines)).await.headers;
        let names = headers
            .keys()
            .map(|name| name.as_str())
            .filter(|name| name.starts_with("n-") || name.starts_with("x-"));
        assert_eq!(Vec::from_iter(names.take(3)), ["n-1", "n-2", "n-3"]);
    }
}
