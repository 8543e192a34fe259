//! `onceward check`: what the proxy would do with this config, and whether all that it needs is there.

mod names;
mod probes;
mod routes;

use anyhow::ensure;
use clap::Args;
use onceward_proxy::{Config, ProxyFlags, ValidatedConfig};
use serde_json::json;

use self::probes::{Finding, Outcome, Status};
use crate::output::{Output, Table};

#[derive(Args)]
pub(crate) struct Check {
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ProxyFlags,
}

impl Check {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (routes, findings) = match self.flags.load() {
            Ok(config) => (routes::explain(&config), examine(&config).await),
            // Without the file, the probes would test a store and an upstream that nobody named.
            Err(error) => (Vec::new(), vec![Finding::new("config", Err(error))]),
        };
        let failures = findings.iter().filter(|finding| finding.status == Status::Failed);
        let failures = Vec::from_iter(failures.map(|finding| finding.name));
        let text = routes::render(&routes)
            + &names::render()
            + &Table::default().render(findings.iter().map(Finding::row));
        let json = json!({ "ok": failures.is_empty(), "checks": findings, "routes": routes, "built_in": names::json() });
        Output::new(self.json).report(json, text)?;
        ensure!(failures.is_empty(), "these checks failed: {}", failures.join(", "));
        Ok(())
    }
}

async fn examine(config: &Config) -> Vec<Finding> {
    let (validated, (store, durability), cache, upstream) = tokio::join!(
        ValidatedConfig::new(config),
        probes::store(config),
        probes::cache(config),
        probes::upstream(config)
    );
    let mut further = Vec::new();
    if let Ok(validated) = &validated {
        if store.as_ref().is_ok_and(|(status, _)| *status == Status::Ok) {
            further.push(Finding::new("key spaces", key_spaces(validated, config).await));
        }
        let keys = validated.probe_issuers().await;
        if !matches!(keys, Ok(0)) {
            further
                .push(Finding::new("jwks", keys.map(|keys| (Status::Ok, format!("signing keys: {keys}")))));
        }
    }
    let summary = |validated: ValidatedConfig| {
        let admin = validated.admin.map_or("off".into(), |address| address.to_string());
        let encryption = if config.encrypts() { "on" } else { "off" };
        let (listen, namespace) = (validated.listen, config.namespace());
        format!("listen {listen}, admin {admin}, namespace {namespace:?}, encryption {encryption}")
    };
    let findings = [
        Finding::new("config", validated.map(|validated| (Status::Ok, summary(validated)))),
        Finding::new("store", store),
        Finding::new("durability", durability),
        Finding::new("cache", cache),
        Finding::new("upstream", upstream),
    ];
    findings.into_iter().chain(further).collect()
}

async fn key_spaces(validated: &ValidatedConfig, config: &Config) -> Outcome {
    let engine = config.open_engine().await?.sweeps(false).build()?;
    Ok(match onceward_http::proxy::check_key_spaces(&validated.layer(&engine)?, true).await?? {
        0 => (Status::Ok, "the store knows of no others".into()),
        _ => (Status::Ok, "keys that were made under other routes or scopes are still found".into()),
    })
}
