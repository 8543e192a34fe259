//! The layer's own answers, in both dialects.

use onceward::Policy;
use onceward::policy::{Dialect, OnUnknown};
use onceward::raw::Stored;
use onceward_http::Code;
use serde_json::json;

use crate::support::{Framework, Server, keyless, on_both, post};

async fn an_answer_is_a_problem_with_a_code_and_retryable(framework: Framework) {
    let server = Server::plain(framework).await;
    let _first = server.hold(post("k")).await;
    let duplicate = server.send(post("k")).await;
    let mut problem = duplicate.json();
    assert!(problem["detail"].take().as_str().unwrap().contains("retry with the same key"));
    let expected = json!({"type": "about:blank", "title": "Conflict", "status": 409, "detail": null, "code": "in_progress", "retryable": true});
    assert_eq!(
        (duplicate.status.as_u16(), problem, duplicate.header("retry-after")),
        (409, expected, Some("1"))
    );
    assert_eq!(server.send(post("k").json("1")).await.problem(), "422 request_mismatch false");
}

async fn statuses_can_be_changed(framework: Framework) {
    let policy = Policy::new().status(Code::InProgress, 425).status(Code::RequestMismatch, 409);
    let server = Server::with(framework, policy).await;
    let _first = server.hold(post("k")).await;
    assert_eq!(server.send(post("k")).await.problem(), "425 in_progress true");
    assert_eq!(server.send(post("k").json("1")).await.problem(), "409 request_mismatch false");
}

async fn the_stripe_dialect_has_stripes_errors(framework: Framework) {
    let server = Server::with(framework, Policy::new().dialect(Dialect::Stripe)).await;
    server.send(post("lost").with("do-status", "504")).await;
    let _first = server.hold(post("k")).await;
    for (call, status, kind, code, retry) in [
        (post("k"), 409, "invalid_request_error", "idempotency_key_in_use", "true"),
        (post("k").json("1"), 400, "idempotency_error", "request_mismatch", "false"),
        (post("k").with("authorization", "b"), 400, "idempotency_error", "caller_mismatch", "false"),
        (keyless(), 400, "invalid_request_error", "key_missing", "false"),
        (post("lost"), 500, "api_error", "outcome_unknown", "false"),
    ] {
        let reply = server.send(call).await;
        let error = &reply.json()["error"];
        assert_eq!(
            (reply.status.as_u16(), &error["type"], &error["code"]),
            (status, &kind.into(), &code.into())
        );
        assert_eq!((reply.header("stripe-should-retry"), error["message"].is_string()), (Some(retry), true));
    }
}

async fn an_unknown_outcome_is_retryable_only_if_a_retry_can_settle_it(framework: Framework) {
    for (on_unknown, problem, retry) in [
        (OnUnknown::Hold, "500 outcome_unknown false", "outcome_unknown"),
        (OnUnknown::Rerun, "500 outcome_unknown true", "ran"),
    ] {
        let server = Server::with(framework, Policy::new().on_unknown(on_unknown)).await;
        assert_eq!(server.send(post("k").with("do-panic", "")).await.problem(), problem);
        assert_eq!(server.send(post("k")).await.fate(), retry);
    }
}

async fn nothing_runs_while_the_store_is_down(framework: Framework) {
    let server = Server::plain(framework).await;
    server.faults.down();
    let refusal = server.send(post("k")).await;
    assert_eq!(
        (refusal.problem(), refusal.header("retry-after")),
        ("503 store_unavailable true".into(), Some("1"))
    );
    assert!(!refusal.json()["detail"].as_str().unwrap().contains("injected"));
    server.faults.up();
    assert_eq!(server.send(post("k")).await.body, "run 1");
}

async fn an_unreadable_record_never_causes_a_second_run(framework: Framework) {
    let server = Server::plain(framework).await;
    server.plant("k", Stored::Value("not a response".into())).await;
    assert_eq!(
        (server.send(post("k")).await.problem(), server.runs()),
        ("500 record_unreadable false".into(), 1)
    );
}

async fn two_layers_on_one_route_are_reported(framework: Framework) {
    let server = Server::plain(framework).await;
    for _ in 0..2 {
        assert_eq!(server.send(post("k").to("/twice/pay")).await.problem(), "500 misconfigured false");
    }
    assert_eq!(server.runs(), 0);
}

async fn taking_an_attempt_where_there_is_none_names_the_layer(framework: Framework) {
    let server = Server::plain(framework).await;
    assert_eq!(server.send(post("k").to("/needs-attempt")).await.status, 200);
    let reply = server.send(keyless().by("GET").to("/needs-attempt")).await;
    assert!(
        reply.status == 500 && String::from_utf8_lossy(&reply.body).contains("IdempotencyLayer"),
        "{reply:?}"
    );
}

on_both!(
    an_answer_is_a_problem_with_a_code_and_retryable,
    statuses_can_be_changed,
    the_stripe_dialect_has_stripes_errors,
    an_unknown_outcome_is_retryable_only_if_a_retry_can_settle_it,
    nothing_runs_while_the_store_is_down,
    an_unreadable_record_never_causes_a_second_run,
    two_layers_on_one_route_are_reported,
    taking_an_attempt_where_there_is_none_names_the_layer,
);
