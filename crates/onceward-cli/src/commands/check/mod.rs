//! `onceward check`: what the proxy would do with this config, and whether all that it needs is there.

mod probes;
mod routes;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::Output;
use super::output::Table;
use crate::config::{Config, ProxyFlags};
use crate::proxy::Plan;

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
        let text = routes::render(&routes) + &Table::default().render(findings.iter().map(Finding::row));
        let json = json!({ "ok": failures.is_empty(), "checks": findings, "routes": routes });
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
    let summary = |plan: Plan| {
        let admin = plan.admin.map_or("off".into(), |address| address.to_string());
        let encryption = if crate::setup::encrypts(config) { "on" } else { "off" };
        let (listen, namespace) = (plan.listen, config.namespace());
        (
            Status::Ok,
            format!("listen {listen}, admin {admin}, namespace {namespace:?}, encryption {encryption}"),
        )
    };
    vec![
        Finding::new("config", plan.map(summary)),
        Finding::new("store", store),
        Finding::new("durability", durability),
        Finding::new("cache", cache),
        Finding::new("upstream", upstream),
    ]
}
