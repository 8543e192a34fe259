//! Routes with key spaces of their own, and changes of key space while old and new instances serve.

use futures_util::future::join_all;
use onceward::Policy;
use onceward::admin::Filter;
use onceward_http::LayerBuilder;

use crate::support::{Call, Framework, Server, User, on_both, post};

fn by(name: &str, key: &str) -> Call {
    post(key).with("x-name", name)
}

fn by_closure(layer: LayerBuilder) -> LayerBuilder {
    layer.scope(name_of)
}

fn name_of(head: &http::request::Parts) -> Option<String> {
    Some(head.extensions.get::<User>()?.0.clone())
}

/// Key spaces that any instance can compute.
fn spaces() -> [Policy; 4] {
    let (plain, scoped) = (Policy::new(), Policy::new().scope_header("X-Name"));
    [plain.clone(), scoped.clone(), plain.operation("billing"), scoped.operation("billing")]
}

async fn routes_with_an_operation_have_keys_of_their_own(framework: Framework) {
    let server = Server::start(framework, |layer| {
        let named = |name| Policy::new().operation(name);
        layer.route("/one", named("one")).route("/also-one", named("one")).route("/two", named("two"))
    })
    .await;
    let calls = ["/one", "/two", "/pay", "/one", "/two", "/also-one"].map(|path| post("k").to(path));
    assert_eq!(server.fates(calls).await, ["ran", "ran", "ran", "replayed", "replayed", "request_mismatch"]);
}

async fn no_key_runs_twice_through_a_change_and_its_rollback(framework: Framework) {
    for (index, before) in spaces().into_iter().enumerate() {
        for (_, after) in spaces().into_iter().enumerate().filter(|(other, _)| *other != index) {
            let old = Server::with(framework, before.clone()).await;
            old.fates([by("a", "done"), by("a", "unknown").with("do-status", "500")]).await;
            let running = old.hold(by("a", "running")).await;

            let new = old.beside_with(after);
            let calls = ["done", "unknown", "running", "new", "new"].map(|key| by("a", key));
            assert_eq!(
                new.fates(calls).await,
                ["replayed", "outcome_unknown", "in_progress", "ran", "replayed"]
            );
            assert_eq!(old.fates([by("a", "new"), by("a", "late")]).await, ["in_progress", "ran"]);
            assert_eq!(new.send(by("a", "late")).await.fate(), "replayed");
            old.let_go();
            running.await.unwrap();

            // This leaves a marker and no record.
            new.send(by("a", "released").with("do-status", "400")).await;
            let rolled_back = old.beside_with(before.clone());
            let calls = ["done", "new", "released"].map(|key| by("a", key));
            assert_eq!(rolled_back.fates(calls).await, ["replayed", "replayed", "ran"]);
            assert_eq!(new.send(by("a", "released")).await.fate(), "replayed");
            assert_eq!(old.engine.admin().list(&Filter::default(), None, 100).await.unwrap().keys.len(), 6);
        }
    }
}

async fn duplicates_that_race_on_old_and_new_instances_run_once(framework: Framework) {
    let first = Server::plain(framework).await;
    first.send(by("a", "k")).await;
    let mut servers = Vec::from_iter(spaces().map(|policy| first.beside_with(policy)));
    servers.push(first);
    // Each learns of those before it, and of none after.
    for server in &servers {
        server.send(by("a", "k")).await;
    }
    servers.push(servers[0].beside_with(Policy::new()));
    for key in (0..30).map(|n| n.to_string()) {
        servers.rotate_left(1);
        join_all(servers.iter().map(|server| server.send(by("a", &key)))).await;
    }
    let latest = servers[0].beside_with(Policy::new());
    for key in (0..30).map(|n| n.to_string()) {
        assert_eq!(latest.send(by("a", &key)).await.status, 201);
    }
    assert_eq!(latest.runs(), 31);
}

async fn a_record_from_before_a_change_is_for_its_own_caller_only(framework: Framework) {
    for [before, after, ..] in [spaces(), spaces().map(|_| Policy::new().scope_header("X-Name"))] {
        let old = Server::with(framework, before.clone()).await;
        old.send(by("a", "k").with("authorization", "a")).await;
        // Once the scope is off, nothing may keep a client from sending its header.
        let new = old.beside_with(if before == after { Policy::new() } else { after });
        let calls = ["b", "a"].map(|token| by("a", "k").with("authorization", token));
        assert_eq!(new.fates(calls).await, ["caller_mismatch", "replayed"]);
    }
}

async fn a_scope_that_can_not_be_computed_is_refused_until_it_is_named(framework: Framework) {
    let old = Server::start(framework, by_closure).await;
    old.send(by("a", "k")).await;
    assert_eq!(old.beside_with(Policy::new()).send(by("a", "k")).await.fate(), "misconfigured");
    let named = old.beside(|layer| layer.previous_scope(name_of));
    assert_eq!(
        named.fates([by("a", "k"), by("a", "new"), post("nameless")]).await,
        ["replayed", "ran", "ran"]
    );
    assert_eq!(old.send(by("a", "new")).await.fate(), "in_progress");
}

async fn an_old_instance_that_restarts_goes_on_beside_a_new_scope(framework: Framework) {
    let old = Server::plain(framework).await;
    old.send(by("a", "old")).await;
    old.beside(by_closure).send(by("a", "new")).await;
    let calls = ["old", "new", "other"].map(|key| by("a", key));
    assert_eq!(old.beside_with(Policy::new()).fates(calls).await, ["replayed", "in_progress", "ran"]);
}

async fn layers_on_other_paths_are_no_change(framework: Framework) {
    let scoped = Server::start(framework, by_closure).await;
    scoped.send(by("a", "k").to("/v2/pay")).await;
    let calls = [by("a", "k").to("/v1/pay"), by("a", "j").to("/v2/pay").by("DELETE")];
    assert_eq!(scoped.beside_with(Policy::new()).fates(calls).await, ["ran", "ran"]);
}

async fn a_name_from_another_source_is_another_caller(framework: Framework) {
    let old = Server::with(framework, Policy::new().scope_header("X-Shop")).await;
    let call = |shop, user| post("k").with("x-shop", shop).with("x-user", user);
    old.send(call("7", "1")).await;
    let new = old.beside_with(Policy::new().scope_header("X-User"));
    assert_eq!(new.fates([call("3", "7"), call("7", "1")]).await, ["caller_mismatch", "replayed"]);
}

on_both!(
    a_name_from_another_source_is_another_caller,
    routes_with_an_operation_have_keys_of_their_own,
    no_key_runs_twice_through_a_change_and_its_rollback,
    duplicates_that_race_on_old_and_new_instances_run_once,
    a_record_from_before_a_change_is_for_its_own_caller_only,
    a_scope_that_can_not_be_computed_is_refused_until_it_is_named,
    an_old_instance_that_restarts_goes_on_beside_a_new_scope,
    layers_on_other_paths_are_no_change,
);
