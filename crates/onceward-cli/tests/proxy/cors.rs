//! What browsers may read.

use crate::support::{Script, World};
use crate::wire::assert_has;

const ALLOW_ORIGIN: &str = "access-control-allow-origin";

#[test]
fn configured_origins_can_read_refusals_and_replays() {
    let world = World::new();
    let proxy = world.launch().flag("cors-origins", "https://A.example:443/, http://b.example:81").start();
    let from = |origin| proxy.post("k").header("origin", origin);
    let script = Script::new().header(ALLOW_ORIGIN, "https://a.example");
    let first = from("https://a.example").script(script).send().fresh(201);
    assert_eq!(first.header("access-control-expose-headers"), None);

    for origin in ["https://a.example", "http://b.example:81"] {
        let refusal = from(origin).body("{}").send().problem(422, "request_mismatch");
        for reply in [from(origin).send().replay_of(&first), refusal] {
            assert_eq!(reply.headers.get_all(ALLOW_ORIGIN).iter().collect::<Vec<_>>(), [origin]);
            assert_eq!(reply.header("access-control-allow-credentials"), Some("true"));
            let exposed = reply.header("access-control-expose-headers").unwrap();
            assert_has(exposed, &["Idempotent-Replayed", "Retry-After"]);
        }
    }
    assert_eq!(from("https://c.example").body("{}").send().header(ALLOW_ORIGIN), None);
}

#[test]
fn any_origin_is_allowed_only_without_credentials() {
    let world = World::new();
    let proxy = world.launch().toml(r#"cors_origins = ["*"]"#).start();
    let lost = proxy.post("k").header("origin", "https://a.example").script(Script::new().hang_up()).send();
    assert_eq!(lost.header(ALLOW_ORIGIN), Some("*"));
    assert_eq!(lost.problem(502, "outcome_unknown").header("access-control-allow-credentials"), None);
}

#[test]
fn by_default_no_origin_is_allowed() {
    let world = World::new();
    let refusal = world.proxy("").post("").header("origin", "https://a.example").send();
    assert_eq!(refusal.problem(400, "key_invalid").header(ALLOW_ORIGIN), None);
}
