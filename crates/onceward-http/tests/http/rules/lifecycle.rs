//! Races, hang-ups, recovery, steps and shutdown.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use onceward::policy::{OnConflict, OnUnknown};
use onceward::{ConflictAction, Policy, Recovery};
use onceward_http::stored_response;

use crate::support::{Framework, Server, TIMEOUT, exchange, on_both, post, until};

async fn of_many_racers_one_runs(framework: Framework) {
    let server = Server::plain(framework).await;
    let racers = Vec::from_iter(
        (0..30).map(|_| tokio::spawn(exchange(server.address, post("k").with("do-hold", "")))),
    );
    until(|| racers.iter().filter(|racer| racer.is_finished()).count() == 29).await;
    server.let_go();
    let fates = Vec::from_iter(join_all(racers).await.into_iter().map(|reply| reply.unwrap().fate()));
    assert_eq!((fates.iter().filter(|fate| *fate == "in_progress").count(), server.runs()), (29, 1));
}

async fn waiting_duplicates_get_the_replay_or_one_of_them_runs(framework: Framework) {
    for (status, body) in [("201", "run 1"), ("409", "run 2")] {
        let server = Server::with(framework, Policy::new().on_conflict(OnConflict::Wait)).await;
        let _first = server.hold(post("k").with("do-status", status)).await;
        let waiters = [0; 5].map(|_| tokio::spawn(exchange(server.address, post("k"))));
        until(|| server.engine.in_flight() == 6).await;
        server.let_go();
        for waiter in waiters {
            assert_eq!(waiter.await.unwrap().body, body);
        }
    }
}

async fn a_wait_that_runs_out_is_in_progress(framework: Framework) {
    let waiting = Policy::new().on_conflict(OnConflict::Wait);
    let by_limit =
        Server::with(framework, waiting.clone().wait_max_duration(Duration::from_millis(30))).await;
    let waiting = waiting.wait_max_duration(TIMEOUT * 2);
    let by_handler =
        Server::start(framework, |layer| layer.policy(waiting).on_conflict(async |_| ConflictAction::Reject))
            .await;
    for server in [by_limit, by_handler] {
        let _first = server.hold(post("k")).await;
        assert_eq!(server.send(post("k")).await.problem(), "409 in_progress true");
    }
}

async fn work_goes_on_when_the_client_hangs_up(framework: Framework) {
    let server = Server::plain(framework).await;
    server.abandon(post("k")).await;
    assert_eq!(server.send(post("k")).await.fate(), "in_progress");
    server.let_go();
    server.idle().await;
    let retry = server.send(post("k")).await;
    assert_eq!((retry.fate(), retry.body), ("replayed".into(), "run 1".into()));
}

async fn a_drain_refuses_new_work_and_waits_for_work_whose_client_left(framework: Framework) {
    let server = Server::plain(framework).await;
    server.abandon(post("k")).await;
    let mut drain = std::pin::pin!(server.engine.drain(TIMEOUT));
    assert!(futures_util::poll!(&mut drain).is_pending());
    assert_eq!(server.send(post("new")).await.problem(), "503 overloaded true");
    server.let_go();
    assert!(drain.await);
    assert_eq!(server.engine.admin().find("k").await.unwrap()[0].state.name(), "done");
}

async fn a_rerun_is_the_next_attempt_with_the_same_downstream_key(framework: Framework) {
    let server = Server::with(framework, Policy::new().on_unknown(OnUnknown::Rerun)).await;
    let (first, second) =
        (server.send(post("k").with("do-status", "504")).await, server.send(post("k")).await);
    assert_eq!((first.header("x-attempt"), second.header("x-attempt")), (Some("1"), Some("2")));
    assert_eq!(first.header("x-downstream"), second.header("x-downstream"));
    assert_ne!(first.header("x-downstream"), server.send(post("other")).await.header("x-downstream"));
}

async fn a_recover_hook_settles_an_unknown_key(framework: Framework) {
    let server = Server::start(framework, |layer| {
        layer.recover(async |question| match question.attempt.key.as_str() {
            "done" => Ok(Recovery::Done(http::Response::new(question.request.into_body()))),
            "not done" => Ok(Recovery::NotDone),
            "unsure" => Ok(Recovery::CantTell),
            "failing" => Err("the bank is down".into()),
            _ => panic!("as the test asked"),
        })
    })
    .await;
    for key in ["done", "not done", "unsure", "failing", "panicking"] {
        server.send(post(key).with("do-status", "502")).await;
    }
    assert_eq!(server.send(post("done")).await.body, "{}");
    assert_eq!(
        server.fates(["done", "not done", "not done"].map(post)).await,
        ["replayed", "ran", "replayed"]
    );
    for key in ["unsure", "failing", "panicking"] {
        assert_eq!(server.send(post(key)).await.problem(), "500 outcome_unknown true");
    }
    assert_eq!(server.runs(), 6);
}

async fn an_operator_settles_an_unknown_key_with_a_response(framework: Framework) {
    let server = Server::plain(framework).await;
    let response =
        http::Response::builder().status(202).header("content-length", "999").body(Bytes::from("found"));
    server.plant("k", stored_response(&response.unwrap())).await;
    let retry = server.send(post("k")).await;
    assert_eq!((retry.status.as_u16(), retry.is_replay(), retry.body), (202, true, "found".into()));
}

async fn a_finished_step_is_skipped_after_a_failure_and_binds_the_key(framework: Framework) {
    let server = Server::plain(framework).await;
    server.send(post("k").with("do-step", "").with("do-status", "409")).await;
    assert_eq!(server.send(post("k").json("1")).await.fate(), "request_mismatch");
    let retry = server.send(post("k").with("do-step", "")).await;
    assert_eq!((retry.header("x-step"), retry.header("x-attempt")), (Some("1"), Some("2")));
}

async fn a_resumable_layer_resumes_after_an_unknown_outcome(framework: Framework) {
    let server = Server::start(framework, |layer| layer.resumable()).await;
    server.send(post("k").with("do-step", "").with("do-status", "504")).await;
    let retry = server.send(post("k").with("do-step", "")).await;
    assert_eq!((retry.header("x-step"), server.runs()), (Some("1"), 2));
}

on_both!(
    of_many_racers_one_runs,
    waiting_duplicates_get_the_replay_or_one_of_them_runs,
    a_wait_that_runs_out_is_in_progress,
    work_goes_on_when_the_client_hangs_up,
    a_drain_refuses_new_work_and_waits_for_work_whose_client_left,
    a_rerun_is_the_next_attempt_with_the_same_downstream_key,
    a_recover_hook_settles_an_unknown_key,
    an_operator_settles_an_unknown_key_with_a_response,
    a_finished_step_is_skipped_after_a_failure_and_binds_the_key,
    a_resumable_layer_resumes_after_an_unknown_outcome,
);
