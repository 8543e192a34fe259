//! Changes of key space between deployments.

use crate::support::{Script, Upstream, World};

#[test]
fn a_new_scope_and_a_new_route_roll_out_with_no_setting() {
    let world = World::new();
    let old = world.proxy("");
    let first = old.post("k").header("x-user", "ann").send().fresh(201);
    let new = world.proxy("scope.header = 'X-User'\n[[routes]]\npath = '/pay'\noperation = 'billing'");
    new.post("k").header("x-user", "ann").send().replay_of(&first);
    new.post("later").header("x-user", "ann").send().fresh(201);
    old.post("later").header("x-user", "ann").send().problem(409, "in_progress");
    new.post("later").header("x-user", "bob").send().fresh(201);
    assert_eq!(world.upstream.runs(), 3);
}

#[test]
fn leaving_a_scope_that_only_the_application_knows_needs_previous_scope() {
    let world = World::new();
    let authority = Upstream::answering(|_| Script::new().status(204).header("idempotency-scope", "ann"));
    let source = format!("{{ auth_url = '{}' }}", authority.url());
    let first = world
        .proxy(&format!("[[routes]]\npath = '/pay/{{id}}'\nscope = {source}"))
        .post("k")
        .path("/pay/1")
        .send();
    let refusal = world.launch().defaults("previous_scope.header = 'X-Other'").refusal();
    assert!(refusal.contains("/pay/{id}") && refusal.contains("previous_scope"), "{refusal}");
    world.proxy(&format!("previous_scope = {source}")).post("k").path("/pay/1").send().replay_of(&first);
}

#[test]
fn a_store_in_format_1_gets_a_new_key_space_together_with_the_upgrade() {
    let world = World::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testing/e2e/fixtures/v1/records.sqlite");
    world.write("keys.db", std::fs::read(fixture).unwrap());
    let proxy = world.launch().flag("namespace", "shop").defaults("operation = 'orders'").start();
    let retry = proxy.post("bound").path("/orders?currency=EUR").header("authorization", "Bearer alice");
    assert!(retry.body(r#"{"item": "thé", "cents": 1990}"#).send().is_replay());
    assert_eq!(world.upstream.runs(), 0);
}
