//! Where settings come from, and what stops the proxy before it listens.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::support::World;
use crate::wire::assert_has;

#[test]
fn a_route_beats_its_profile_which_beats_the_defaults() {
    let world = World::new();
    let config = r#"
        [defaults]
        statuses = { request_mismatch = 412 }
        [profiles.orders]
        key = { header = "Order-Key", required = false }
        fingerprint = { exclude = ["sent_at"] }
        [[routes]]
        path = "/orders/{id}"
        profile = "orders"
        key = { required = true }
    "#;
    let proxy = world.launch().toml(config).start();
    proxy.keyless().send().fresh(201);
    proxy.post("k").path("/orders/1").send().problem(400, "key_missing");
    let call = |body| proxy.keyless().path("/orders/1").header("order-key", "k").body(body).send();
    let first = call(r#"{"sum":1,"sent_at":1}"#).fresh(201);
    call(r#"{"sum":1,"sent_at":2}"#).replay_of(&first);
    call(r#"{"sum":2,"sent_at":1}"#).problem(412, "request_mismatch");
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let world = World::new();
    let under = |source| format!("{}/{source}", world.upstream.url());
    let file = || world.launch().without("upstream").toml(&format!("upstream = {:?}", under("file")));
    let variable = || file().variable("ONCEWARD_UPSTREAM", under("variable"));
    let flag = variable().flag("upstream", under("flag"));
    for (launch, path) in [(file(), "/file/pay"), (variable(), "/variable/pay"), (flag, "/flag/pay")] {
        launch.start().keyless().send();
        assert_eq!(world.upstream.last().uri, path);
    }
}

#[test]
fn unknown_and_empty_variables_are_ignored() {
    let world = World::new();
    let launch = world.launch().variable("ONCEWARD_PORT", "tcp://127.0.0.1:1").variable("ONCEWARD_TTL", "?");
    let empty = ["ONCEWARD_CONFIG", "ONCEWARD_CACHE", "ONCEWARD_DRAIN", "ONCEWARD_LOG_LEVEL"];
    empty
        .into_iter()
        .fold(launch, |launch, name| launch.variable(name, ""))
        .start()
        .post("k")
        .send()
        .fresh(201);
}

#[test]
fn an_empty_secret_does_not_turn_encryption_off() {
    let world = World::new();
    for name in ["ONCEWARD_ENCRYPTION_KEYS", "ONCEWARD_ENCRYPTION_KEY_FILE"] {
        assert_has(&world.launch().variable(name, "").refusal().to_lowercase(), &["encryption"]);
    }
}

#[test]
fn files_work_as_editors_save_them() {
    let world = World::new();
    let toml = "\u{feff}# ours\r\ndrain = \"1 day\"\r\n[defaults]\r\nkey.required = true\r\n";
    let yaml =
        "\u{feff}# ours\r\ndrain: 24h\r\ndefaults:\r\n  keep: [2xx, 402]\r\n  key: {required: true}\r\n";
    for (name, text) in [("a.toml", toml), ("a.yaml", yaml), ("a.yml", yaml)] {
        let proxy = world.launch().variable("ONCEWARD_CONFIG", world.write(name, text)).start();
        proxy.keyless().send().problem(400, "key_missing");
    }
}

#[test]
fn an_empty_file_leaves_all_to_the_flags() {
    World::new().launch().toml("").start().post("k").send().fresh(201);
}

#[test]
fn it_says_what_it_serves_and_stores_in_a_private_file_by_default() {
    let world = World::new();
    let proxy = world.launch().without("store").start();
    proxy.process.wait_for_log("ready");
    let listen = format!("127.0.0.1:{}", proxy.port);
    assert_has(&proxy.process.log(), &[&listen, &world.upstream.url(), "onceward.db"]);
    assert_eq!(world.folder.path().join("onceward.db").metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_bad_flag_is_named_before_a_store_is_made() {
    let world = World::new();
    let cases = [
        ("listen", "8080", "is not an address"),
        ("admin", "127.0.0.1:99999", "is not an address"),
        ("upstream", "127.0.0.1:3000", "whole URL"),
        ("upstream", "ftp://127.0.0.1", "neither http nor https"),
        ("upstream", "http://127.0.0.1:99999", "port"),
        ("upstream", "http://app:s3cret@127.0.0.1:1", "password"),
        ("upstream", "http://127.0.0.1:1/?a", "query"),
        ("store", "oracle://app:s3cret@127.0.0.1:1", "oracle"),
        ("store", "", "no scheme"),
        ("cache", "sqlite://cache.db", "memory://"),
        ("drain", "25", "length of time"),
        ("cors-origins", "shop.example", "is not an origin"),
        ("descriptors", "absent.binpb", "absent.binpb"),
    ];
    for (flag, value, cause) in cases {
        let refusal = world.launch().flag(flag, value).refusal();
        assert_has(&refusal, &[&flag.replace('-', "_"), cause]);
        assert!(!refusal.contains("s3cret"), "{refusal}");
    }
    assert_has(&world.launch().without("upstream").refusal(), &["--upstream"]);
    assert_eq!(world.folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_bad_config_is_named_with_its_place() {
    let world = World::new();
    let cases = [
        ("upstraem = 1", ["upstraem", "upstream"]),
        ("[defaults]\nleese = '1s'", ["leese", "lease"]),
        ("[[routes]]\npath = '/a'\nprofile = 'absent'", ["/a", "absent"]),
        ("[profiles.both]\nkey = { header = 'a', field = 'b' }", ["both", "field"]),
        ("[[routes]]\npath = '/a'\nrecover_url = 'http://127.0.0.1:99999'", ["/a", "recover_url"]),
        ("max_buffered = '1MiB'", ["max_buffered", "limits"]),
    ];
    for (config, words) in cases {
        assert_has(&world.launch().toml(config).refusal(), &words);
    }
    let not_a_set = world.write("service.proto", "syntax = \"proto3\";");
    assert_has(&world.launch().flag("descriptors", not_a_set).refusal(), &["descriptors"]);
}

#[test]
fn a_port_that_is_taken_or_its_own_upstream_is_refused() {
    let world = World::new();
    let listen = |port| world.launch().flag("listen", format!("127.0.0.1:{port}"));
    assert_has(&listen(world.upstream.port).refusal(), &["own address"]);
    let rival = world.proxy("");
    assert_has(&listen(rival.port).refusal(), &["can't listen"]);
}

#[test]
fn listening_beyond_loopback_needs_a_store() {
    let world = World::new();
    let launch = world.launch().without("store").flag("listen", "0.0.0.0:0");
    assert_has(&launch.refusal(), &["needs `store`"]);
}

#[test]
fn a_store_file_that_cannot_be_used_is_named_and_left_alone() {
    let world = World::new();
    let foreign = world.write("keys.db", "an important letter, and no database at all");
    assert_has(&world.launch().refusal(), &["keys.db", "not a"]);
    assert!(std::fs::read(&foreign).unwrap().starts_with(b"an important letter"));

    std::fs::remove_file(&foreign).unwrap();
    let first = world.proxy("").post("k").send().fresh(201);
    let set_mode = |mode| std::fs::set_permissions(&foreign, PermissionsExt::from_mode(mode)).unwrap();
    set_mode(0o400);
    // Root obeys a file's mode only once it has given up its right not to.
    let is_root = foreign.metadata().unwrap().uid() == 0;
    let wrapper: &[&str] = if is_root { &["setpriv", "--bounding-set=-dac_override"] } else { &[] };
    assert_has(&world.launch().under(wrapper).refusal(), &["keys.db", "read"]);
    set_mode(0o600);
    world.proxy("").post("k").send().replay_of(&first);
}

#[test]
fn a_store_of_a_newer_version_is_refused() {
    let world = World::new();
    drop(world.proxy(""));
    let database = rusqlite::Connection::open(world.folder.path().join("keys.db")).unwrap();
    database.execute("INSERT INTO onceward_records_schema VALUES (999)", []).unwrap();
    assert_has(&world.launch().refusal(), &["newer"]);
}

#[test]
fn a_profile_that_contradicts_itself_is_refused_though_no_route_selects_it() {
    let config = "[profiles.unused]\nfingerprint = { body = \"raw\", exclude = [\"a\"] }";
    let refusal = World::new().launch().toml(config).refusal();
    assert!(refusal.contains("unused") && refusal.contains("need fingerprint.body"), "{refusal}");
}
