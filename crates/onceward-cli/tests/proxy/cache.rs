//! The response cache, and namespaces.

use onceward_servers::{Redis, free_port, wait_until};

use crate::support::World;

#[test]
fn a_cached_replay_needs_no_store_and_is_checked_all_the_same() {
    let world = World::new();
    let config = "cache = 'memory://'\n[[routes]]\npath = '/uncached'\nuse_cache = false";
    let proxy = world.launch().toml(config).start();
    let (cached, uncached) = (proxy.post("a"), proxy.post("b").path("/uncached"));
    let first = cached.send().fresh(201);
    cached.send().replay_of(&first);
    cached.clone().body("{}").send().problem(422, "request_mismatch");
    cached.clone().header("authorization", "other").send().problem(422, "caller_mismatch");
    uncached.send().fresh(201);

    let database = rusqlite::Connection::open(world.folder.path().join("keys.db")).unwrap();
    assert_eq!(
        database
            .execute("DELETE FROM onceward_records WHERE instr(head, CAST('POST /' AS BLOB))", [])
            .unwrap(),
        2
    );
    cached.send().replay_of(&first);
    uncached.send().fresh(201);
}

#[test]
fn a_cache_that_is_down_changes_no_answer() {
    let world = World::new();
    let launch = world.launch().flag("cache", format!("redis://127.0.0.1:{}", free_port()));
    let proxy = launch.flag("namespace", "shop").start();
    let first = proxy.post("k").send().fresh(201);
    proxy.post("k").send().replay_of(&first);
}

#[test]
fn namespaces_keep_applications_apart() {
    let world = World::new();
    for namespace in ["shop", "bank"] {
        world.launch().flag("namespace", namespace).start().post("k").send().fresh(201);
    }
}

#[test]
#[ignore = "needs Redis"]
fn instances_share_a_redis_cache() {
    let (world, redis) = (World::on("memory://"), Redis::start());
    let [one, other] =
        [(); 2].map(|()| world.launch().flag("cache", redis.url()).flag("namespace", "shop").start());
    let first = one.post("k").send().fresh(201);
    wait_until("the copy is cached", || {
        one.post("k").send().replay_of(&first);
        redis.cli(&["DBSIZE"]).trim() == "1"
    });
    other.post("k").send().replay_of(&first);
}
