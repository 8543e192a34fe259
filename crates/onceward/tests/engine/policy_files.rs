//! Settings from TOML and YAML files.

use onceward::policy::{Code, OnConflict, Origin, Span};
use onceward::{Policies, Policy};

use crate::support::*;

const TOML: &str = r#"# Payments
[defaults]
ttl = "1 day"   # as people say it
on_conflict = "wait"
keep = ["2xx", 402]
wait = { multiplier = 2, max_attempts = 3 }
limits = { request = 4096, response = "1.5 KiB" }
statuses = { in_progress = 425 }

[profiles.payments]
ttl = "48h"
fingerprint = { exclude = ["meta.traceId"] }
"#;

const YAML: &str = "# Payments
defaults:
  ttl: 1 day   # as people say it
  on_conflict: wait
  keep: [2xx, 402]
  wait: { multiplier: 2, max_attempts: 3 }
  limits:
    request: 4096
    response: 1.5 KiB
  statuses: { in_progress: 425 }
profiles:
  payments:
    ttl: 48h
    fingerprint:
      exclude:
        - meta.traceId
";

fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<Policies, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    Policies::from_file(folder.path().join(name)).map_err(|error| error.to_string())
}

fn effective(policies: &Policies) -> [Vec<Origin>; 2] {
    [Policy::new(), Policy::new().profile("payments")].map(|site| policies.explain("site", &site).unwrap())
}

#[test]
fn a_file_as_people_save_it_means_the_same_as_code() {
    let defaults = Policy::new().ttl(DAY).on_conflict(OnConflict::Wait).keep(["2xx", "402"]);
    let defaults = defaults.wait_multiplier(2.0).wait_max_attempts(3).status(Code::InProgress, 425);
    let in_code = Policies::new()
        .defaults(defaults.limits_request(4096usize).limits_response(1536usize))
        .profile("payments", Policy::new().ttl(DAY * 2).fingerprint_exclude(["meta.traceId"]));
    for (name, text) in [("a.toml", TOML), ("A.TOML", TOML), ("a.yaml", YAML), ("a.yml", YAML)] {
        for saved in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            assert_eq!(effective(&read(name, saved).unwrap()), effective(&in_code), "{name}");
        }
    }
}

#[test]
fn a_file_that_sets_nothing_gives_the_defaults() {
    let all = |policies: Policies| policies.explain("site", &Policy::new()).unwrap();
    for (name, text) in [
        ("a.toml", ""),
        ("a.toml", "[defaults]\n# ttl = \"1h\"\n"),
        ("a.yaml", ""),
        ("a.yaml", "# nothing yet\n"),
        ("a.yaml", "defaults:\n  # ttl: 1h\nprofiles:\n"),
        ("a.yaml", "defaults:\n  wait:\n    # delay: 1s\n"),
    ] {
        assert_eq!(all(read(name, text).unwrap()), all(Policies::new()), "{text}");
    }
}

#[test]
fn an_error_names_the_file_the_line_and_the_cause() {
    for (name, text, cause) in [
        ("a.toml", "[defaults]\ntll = \"1h\"", "tll"),
        ("a.toml", "[defaults]\nwait = { dealy = \"1s\" }", "dealy"),
        ("a.toml", "[defaults]\nttl = 30", "use a unit"),
        ("a.toml", "[defaults]\nttl = \"1 month\"", "1 month"),
        ("a.toml", "[defaults]\non_unknown = \"retry\"", "rerun"),
        ("a.toml", "[defaults]\nstatuses = { busy = 425 }", "busy"),
        ("a.toml", "\n[default]", "defaults"),
        ("a.yaml", "defaults:\n  tll: 1h", "tll"),
        ("a.yaml", "defaults:\n  lease: 30", "use a unit"),
        ("a.yaml", "defaults:\n  limits: { request: big }", "not a size"),
        ("a.yaml", "defaults: {}\ndefaults: {}", "defaults"),
    ] {
        let error = read(name, text).unwrap_err();
        assert!(error.contains(name) && error.contains("line 2") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_setting_that_is_left_blank_is_not_taken_for_the_default() {
    for text in ["defaults:\n  ttl:\n", "defaults:\n  scope:\n    header:\n"] {
        let error = read("a.yaml", text).unwrap_err();
        assert!(error.contains("line") && error.contains("has no value"), "{error}");
    }
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause() {
    assert!(read("a.json", "{}").unwrap_err().contains(".toml, .yaml or .yml"));
    assert!(read("a.toml", b"\xff\xfe[\0").unwrap_err().contains("UTF-8"));
    assert!(Policies::from_file("absent.toml").unwrap_err().to_string().starts_with("absent.toml: "));
}

#[test]
fn contradictions_that_only_a_file_can_hold_are_refused() {
    for (line, cause) in [
        (
            r#"scope = { header = "X-User", auth_url = "http://127.0.0.1/auth" }"#,
            "scope.header and scope.auth_url",
        ),
        (r#"scope = { auth_url = "/auth" }"#, "scope.auth_url"),
        (r#"recover_url = "localhost:3000/recover""#, "recover_url"),
        (r#"credentials = { cookies = ["a b"] }"#, "cookie name"),
    ] {
        let policies = read("a.toml", format!("[profiles.p]\n{line}")).unwrap();
        let error = policies.resolve("site", &Policy::new()).unwrap_err().to_string();
        assert!(error.starts_with("profile \"p\": ") && error.contains(cause), "{error}");
    }
}

#[test]
fn spans_are_read_as_people_write_them() {
    for text in ["24h", "1 day", "1d", " 24 Hours ", "PT24H", "P1D", "23h 60m", "1440min", "86400000ms"] {
        assert_eq!(text.parse(), Ok(Span(DAY)), "{text}");
    }
    assert_eq!(("1.5s".parse(), "Forever".parse()), (Ok(Span(MS * 1500)), Ok(Span::FOREVER)));
    for text in ["", "24", "-1s", "1 day ago", "soon"] {
        assert!(text.parse::<Span>().is_err(), "{text}");
    }
}
