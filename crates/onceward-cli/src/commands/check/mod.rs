//! `onceward check`: what the proxy would do with this config, and whether all that it needs is there.

mod names;
mod probes;
mod routes;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::Output;
use super::output::Table;
use onceward_proxy::Plan;
use onceward_proxy::config::{Config, ProxyFlags};

#[derive(Args)]
pub(crate) struct Check {
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ProxyFlags,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    status: Status,
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// The proxy accepts it, and its operator should know.
    Warning,
    Skipped,
    Failed,
}

impl Finding {
    fn new(name: &'static str, outcome: anyhow::Result<(Status, String)>) -> Self {
        let (status, detail) = outcome.unwrap_or_else(|error| (Status::Failed, format!("{error:#}")));
        Self { name, status, detail }
    }

    fn row(&self) -> Vec<String> {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Skipped => "skipped",
            Status::Failed => "FAILED",
        };
        vec![status.into(), self.name.into(), self.detail.clone()]
    }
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
    let (plan, (store, durability), cache, upstream) = tokio::join!(
        Plan::check(config),
        probes::store(config),
        probes::cache(config),
        probes::upstream(config)
    );
    let mut further = Vec::new();
    if let Ok(plan) = &plan {
        if store.as_ref().is_ok_and(|(status, _)| *status == Status::Ok) {
            further.push(Finding::new("key spaces", key_spaces(plan, config).await));
        }
        let keys = plan
            .probe_issuers()
            .await
            .map(|counts| (!counts.is_empty()).then(|| counts.iter().sum::<usize>()));
        let summary = |count| (Status::Ok, format!("signing keys: {count}"));
        further.extend(keys.transpose().map(|keys| Finding::new("jwks", keys.map(summary))));
    }
    let summary = |plan: Plan| {
        let admin = plan.admin.map_or("off".into(), |address| address.to_string());
        let encryption = if onceward_proxy::setup::encrypts(config) { "on" } else { "off" };
        let (listen, namespace) = (plan.listen, config.namespace());
        (
            Status::Ok,
            format!("listen {listen}, admin {admin}, namespace {namespace:?}, encryption {encryption}"),
        )
    };
    let findings = [
        Finding::new("config", plan.map(summary)),
        Finding::new("store", store),
        Finding::new("durability", durability),
        Finding::new("cache", cache),
        Finding::new("upstream", upstream),
    ];
    findings.into_iter().chain(further).collect()
}

async fn key_spaces(plan: &Plan, config: &Config) -> anyhow::Result<(Status, String)> {
    let engine = onceward_proxy::setup::open_engine(config).await?.sweeps(false).build()?;
    Ok(match onceward_http::proxy::check_key_spaces(&plan.layer(&engine, config)?, true).await?? {
        0 => (Status::Ok, "the store knows of no others".into()),
        _ => (Status::Ok, "keys that were made under other routes or scopes are still found".into()),
    })
}
