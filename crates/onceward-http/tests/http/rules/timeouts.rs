//! A handler that outlasts `timeout`.

use std::time::Duration;

use http_body_util::BodyExt;
use onceward::Policy;
use onceward::policy::OnUnknown;

use crate::support::{Framework, Server, TIMEOUT, on_both, post};

async fn impatient(framework: Framework) -> Server {
    Server::with(framework, Policy::new().timeout(Duration::from_millis(300))).await
}

async fn its_key_is_unknown_and_its_late_result_counts(framework: Framework) {
    let server = impatient(framework).await;
    assert_eq!(server.send(post("k").with("do-hold", "")).await.problem(), "504 outcome_unknown false");
    assert_eq!(server.send(post("k")).await.problem(), "500 outcome_unknown false");
    server.let_go();
    server.idle().await;
    assert_eq!((server.send(post("k")).await.fate(), server.runs()), ("replayed".into(), 1));
}

async fn its_late_release_counts_and_the_next_attempt_has_a_new_number(framework: Framework) {
    let server = impatient(framework).await;
    assert_eq!(server.send(post("k").with("do-hold", "").with("do-status", "409")).await.status, 504);
    server.let_go();
    server.idle().await;
    assert_eq!(server.send(post("k")).await.header("x-attempt"), Some("2"));
}

async fn a_body_that_stalls_is_unknown_until_it_ends(framework: Framework) {
    let server = impatient(framework).await;
    let feed = server.feed();
    feed.send(Ok("a".into())).unwrap();
    let response = post("k").with("do-stream", "").open(server.address).await.unwrap();
    let becomes_unknown = async { while server.send(post("k")).await.fate() != "outcome_unknown" {} };
    tokio::time::timeout(TIMEOUT, becomes_unknown).await.unwrap();
    feed.send(Ok("b".into())).unwrap();
    drop(feed);
    assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), "ab");
    assert_eq!(server.send(post("k")).await.body, "ab");
}

async fn a_result_that_comes_after_a_rerun_does_not_replace_that_one(framework: Framework) {
    let policy = Policy::new().timeout(Duration::from_millis(300)).on_unknown(OnUnknown::Rerun);
    let server = Server::with(framework, policy).await;
    assert_eq!(server.send(post("k").with("do-hold", "")).await.status, 504);
    assert_eq!(server.send(post("k")).await.body, "run 2");
    server.let_go();
    server.idle().await;
    assert_eq!(server.send(post("k")).await.body, "run 2");
}

on_both!(
    a_result_that_comes_after_a_rerun_does_not_replace_that_one,
    its_key_is_unknown_and_its_late_result_counts,
    its_late_release_counts_and_the_next_attempt_has_a_new_number,
    a_body_that_stalls_is_unknown_until_it_ends,
);
