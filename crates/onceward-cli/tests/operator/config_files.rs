//! Config files as people save them.

use crate::site::{Ran, Site};

const TOML: &str = r#"namespace = "shop"
[defaults]
ttl = "24h"
[[routes]]
path = "/pay/{id}"
key = { required = true }
"#;

const YAML: &str = "namespace: shop
defaults:
  ttl: 24h
routes:
  - path: /pay/{id}
    key:
      required: true
";

fn check(site: &Site, name: &str, content: impl AsRef<[u8]>) -> Ran {
    site.world.write(name, content);
    let mut command = site.command(&["check", "--config", name, "--upstream", &site.world.upstream.url()]);
    Ran::of(command.env_remove("ONCEWARD_NAMESPACE"), b"")
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let site = Site::sqlite();
    let expected =
        check(&site, "clean.toml", TOML).exits(0).says("namespace \"shop\"").says("Route /pay/{id}").out;
    for (name, clean) in [("My Config.TOML", TOML), ("config.yaml", YAML), ("config.yml", YAML)] {
        for saved in [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!("\u{feff}# Für die Kasse\r\n\r\n{}", clean.replace('\n', "  # why\r\n")),
            clean.replace('\n', "  \n\n"),
            clean.trim_end().into(),
            clean.replace("24h", "1 day"),
            clean.replace("24h", "24 Hours"),
            clean.replace("24h", "PT24H"),
        ] {
            assert_eq!(check(&site, name, &saved).exits(0).out, expected, "{saved:?}");
        }
    }
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause() {
    let site = Site::sqlite();
    let utf16 = Vec::from_iter(format!("\u{feff}{TOML}").encode_utf16().flat_map(u16::to_le_bytes));
    let cases: [(_, Vec<u8>, &[&str]); 8] = [
        ("a.toml", TOML.replace("ttl", "tll").into(), &["line 3", "tll"]),
        ("a.toml", TOML.replace(r#""24h""#, "86400").into(), &["line 3", "24h"]),
        ("a.toml", TOML.replace("24h", "1 month").into(), &["line 3", "not a length of time"]),
        ("a.toml", utf16, &["UTF-8"]),
        ("a.yaml", YAML.replace("  ttl", "\tttl").into(), &["line 3", "tab"]),
        ("a.yaml", YAML.replace(" shop", "").into(), &["line 1", "has no value"]),
        ("a.yaml", format!("{YAML}encryption_key_file:\n").into(), &["line 8", "has no value"]),
        ("a.conf", TOML.into(), &[".toml, .yaml or .yml"]),
    ];
    for (name, content, causes) in cases {
        causes.iter().fold(check(&site, name, content).exits(1).says(name), |ran, cause| ran.says(cause));
    }
}
