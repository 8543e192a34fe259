//! Encrypted results, in the store and in the cache.

use onceward::store::{Action, Op, Reply};
use onceward_servers::{Redis, wait_until};

use crate::site::{Ran, Site, Watched, info, lose};
use crate::support::{Launch, RUNTIME, Script};

const MARKER: &str = "card-4242-marker";
const KEYS: &str = "ONCEWARD_ENCRYPTION_KEYS";

on_every_store!(
    no_answer_is_in_the_raw_store,
    old_records_replay_after_a_rotation,
    a_wrong_key_never_causes_a_second_run,
);

fn key(id: &str, digit: &str) -> String {
    format!("{id}:{}", digit.repeat(64))
}

fn with_keys<'a>(site: &'a Site, keys: &str) -> Launch<'a> {
    site.launch().variable(KEYS, keys)
}

fn secret() -> Script {
    Script::new().header("x-receipt", MARKER).body(MARKER)
}

fn has_marker(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains(MARKER)
}

fn raw_record(site: &Site, key: &str) -> Vec<u8> {
    let engine = site.engine();
    let read = [Op { id: info(&engine, key).id, action: Action::Read }];
    let replies = RUNTIME.block_on(engine.store().apply(&read)).unwrap();
    let [Reply::Found(record)] = &replies[..] else { panic!("{replies:?}") };
    [&record.head[..], record.result.as_ref().unwrap()].concat()
}

fn no_answer_is_in_the_raw_store(site: Site) {
    let proxy = with_keys(&site, &key("a", "1")).start();
    let first = proxy.post("run").script(secret()).send().fresh(201);
    assert_eq!(proxy.post("run").send().replay_of(&first).header("x-receipt"), Some(MARKER));

    lose(proxy.post("resolved"));
    let resolve = ["keys", "resolve", "resolved", "--status", "200", "--body", MARKER];
    site.run(&resolve).exits(4).says(KEYS);
    Ran::of(site.command(&resolve).env(KEYS, key("a", "1")), b"").exits(0);
    assert_eq!(proxy.post("resolved").send().text(), MARKER);

    for file in site.files() {
        assert!(
            !has_marker(&std::fs::read(site.world.folder.path().join(&file)).unwrap_or_default()),
            "{file}"
        );
    }
    for key in ["run", "resolved"] {
        assert!(!has_marker(&raw_record(&site, key)) && site.record(key)["encrypted"] == true, "{key}");
    }

    lose(proxy.post("clear"));
    site.run(&["keys", "resolve", "clear", "--status", "200", "--body", MARKER, "--unencrypted"]).exits(0);
    assert!(has_marker(&raw_record(&site, "clear")) && site.record("clear")["encrypted"] == false);
}

fn old_records_replay_after_a_rotation(site: Site) {
    let (old, new) = (key("old", "1"), key("new", "2"));
    let clear = site.launch().start().post("clear").send().fresh(201);
    let first = with_keys(&site, &old).start().post("first").send().fresh(201);

    let file = site.world.write("keys.txt", format!("\u{feff}# newest first\r\n{new}\r\n{old}\r\n"));
    let rotated = site.launch().flag("encryption-key-file", file).start();
    rotated.post("clear").send().replay_of(&clear);
    rotated.post("first").send().replay_of(&first);
    let second = rotated.post("second").send().fresh(201);

    with_keys(&site, &format!("{old},{new}")).start().post("second").send().replay_of(&second);
    with_keys(&site, &new).start().post("second").send().replay_of(&second);
    assert_eq!(site.world.upstream.runs(), 3);
}

fn a_wrong_key_never_causes_a_second_run(site: Site) {
    let right = with_keys(&site, &key("a", "1")).start();
    let first = right.post("k").send().fresh(201);
    for launch in [with_keys(&site, &key("a", "2")), with_keys(&site, &key("b", "1")), site.launch()] {
        launch.defaults(r#"on_unknown = "rerun""#).start().post("k").send().problem(500, "record_unreadable");
    }
    right.post("k").send().replay_of(&first);
    assert_eq!(site.world.upstream.runs(), 1);
}

#[test]
#[ignore = "needs Redis"]
fn cached_copies_are_encrypted_too() {
    let (site, server) = (Site::sqlite(), Redis::start());
    let start = |launch: Launch<'_>| Watched::start(launch.flag("cache", server.url()));
    let (engine, cache) =
        (site.engine(), RUNTIME.block_on(onceward_stores::open_cache(&server.url())).unwrap());
    let run_and_read_copy = |watched: Watched, key| {
        let (first, mut copy) = (watched.proxy.post(key).script(secret()).send().fresh(201), None);
        wait_until("the copy is cached", || {
            watched.proxy.post(key).send().replay_of(&first);
            copy = RUNTIME.block_on(cache.get(info(&engine, key).id)).ok().flatten();
            copy.is_some()
        });
        copy.unwrap()
    };
    assert!(has_marker(&run_and_read_copy(start(site.launch()), "clear")));
    assert!(!has_marker(&run_and_read_copy(start(with_keys(&site, &key("old", "1"))), "k")));

    let rotated = format!("{},{}", key("new", "2"), key("old", "1"));
    for (keys, code) in [(rotated, None), (key("old", "3"), Some("record_unreadable"))] {
        let watched = start(with_keys(&site, &keys));
        wait_until("the cache has answered", || {
            let reply = watched.proxy.post("k").send();
            assert_eq!((reply.code().as_deref(), has_marker(&reply.body)), (code, code.is_none()));
            watched.metric(r#"onceward_cache_gets_total{result="hit"}"#) > 0.0
        });
    }
    assert_eq!(site.world.upstream.runs(), 2);
}

#[test]
fn keys_that_cannot_be_read_stop_the_start_and_are_not_shown() {
    let site = Site::sqlite();
    let digits = "5".repeat(64);
    for (keys, cause) in
        [("", "there are none"), (&digits, "has no id"), (&format!("a:{digits}5"), "64 hex digits")]
    {
        let refusal = with_keys(&site, keys).refusal();
        assert!(refusal.contains(cause) && !refusal.contains(&digits), "{refusal}");
    }
    assert!(
        with_keys(&site, &key("a", "1"))
            .flag("encryption-key-file", "keys.txt")
            .refusal()
            .contains("keep one")
    );
    assert!(site.launch().flag("encryption-key-file", "absent.txt").refusal().contains("absent.txt"));
}
