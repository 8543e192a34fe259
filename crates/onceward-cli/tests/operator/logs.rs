//! What the proxy's log holds, and what it must not.

use onceward::Policy;
use onceward_servers::{PASSWORD, Signal};
use serde_json::Value;

use crate::site::{Site, lose};
use crate::support::{RUNTIME, Script};

const SECRET: &str = "never-in-a-log";

on_every_store!(logs_name_keys_and_hold_no_secrets);

fn logs_name_keys_and_hold_no_secrets(site: Site) {
    for format in ["text", "json"] {
        let launch = site.launch().flag("log-format", format).flag("log-level", "debug");
        let proxy = launch.variable("ONCEWARD_ENCRYPTION_KEYS", format!("a:{}", "ab".repeat(32))).start();
        let call = |key: &str| {
            let call = proxy.post(&format!("{key}-{format}")).path(&format!("/pay?token={SECRET}"));
            let call = call.header("authorization", SECRET).header("cookie", &format!("session={SECRET}"));
            call.body(format!(r#"{{"card": "{SECRET}"}}"#))
        };
        let first =
            call("done").script(Script::new().header("set-cookie", SECRET).body(SECRET)).send().fresh(201);
        call("done").send().replay_of(&first);
        call("done").body(SECRET).send().problem(422, "request_mismatch");
        call("broken").script(Script::new().hang_up()).send().problem(502, "outcome_unknown");
        lose(call("lost"));
        proxy.process.signal(Signal::Term);
        assert!(proxy.process.wait().success());

        let log = proxy.process.log();
        assert!([SECRET, PASSWORD, "abababab"].iter().all(|secret| !log.contains(secret)), "{log}");
        let warning = log.lines().find(|line| line.contains("WARN") && line.contains("lost-")).expect(&log);
        if format == "json" {
            assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
            let warning: Value = serde_json::from_str(warning).unwrap();
            assert!(
                warning["key"].as_str().unwrap().contains("lost-json") && warning["attempt"] == 1,
                "{warning}"
            );
        } else {
            assert!(warning.ends_with(r#"operation="http" key="lost-text" attempt=1"#), "{warning}");
        }
    }
}

#[test]
fn a_request_cannot_put_control_characters_in_the_log() {
    let site = Site::sqlite();
    for format in ["text", "json"] {
        let launch = site.launch().flag("log-format", format).flag("log-level", "debug");
        let proxy = launch.defaults(r#"key = { field = "id" }"#).start();
        proxy.keyless().body(r#"{"id": "a\u001b[2J\nforged"}"#).send().problem(400, "key_invalid");
        let call = proxy.keyless().path("/pay/\u{9b}2J\u{202e}").body(format!(r#"{{"id": "{format}"}}"#));
        call.script(Script::new().hang_up()).send().problem(502, "outcome_unknown");
        proxy.process.wait_for_log("the upstream failed");
        let log = proxy.process.log();
        assert!(log.contains("202e") && !log.contains("\nforged"), "{log}");
        assert!(log.chars().all(|character| matches!(character, ' '..='~' | '\n')), "{log:?}");
    }
}

/// Only the library takes keys that are not printable ASCII.
#[test]
fn control_characters_in_a_key_are_escaped() {
    let site = Site::sqlite();
    let file = site.world.write("log", "");
    let lines = tracing_subscriber::fmt().with_writer(std::fs::File::create(&file).unwrap()).finish();
    tracing::subscriber::set_global_default(lines).unwrap();
    let charge = site.engine().operation("charge", Policy::new()).unwrap();
    let call = charge.call("a\u{1b}[2J\nforged\u{202e}").run(async |_| Err::<(), _>(crate::site::TimedOut));
    RUNTIME.block_on(call).unwrap_err();
    let log = std::fs::read_to_string(file).unwrap();
    assert!(log.contains(r#"key="a\u{1b}[2J\nforged\u{202e}""#), "{log}");
}
