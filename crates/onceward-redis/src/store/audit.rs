//! Asks every primary whether it is fit to be a store, and what it keeps through a crash.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use onceward::store::{Durability, RecordId, StoreError};
use redis::cmd;

use crate::key::Key;
use crate::net::{Lane, Link, Servers, unexpected};
use crate::report::Report;

/// The checks at start-up, beyond those that each new connection makes.
pub(super) async fn admit(servers: &Arc<Servers>) -> Result<(), StoreError> {
    let layout = servers.current_layout().await?;
    try_join_all(layout.primaries.iter().map(|link| admit_primary(servers, link))).await.map(drop)
}

async fn admit_primary(servers: &Servers, link: &Link) -> Result<(), StoreError> {
    // A user who may claim but not complete would run operations and record none of them.
    let mut rights = cmd("EVAL");
    rights.arg(include_str!("rights.lua")).arg(0);
    rights.arg(Key::record(RecordId([0; 32])).as_bytes()).arg(servers.clustered());
    let [info, denied] = link.ask(Lane::Quick, [cmd("INFO"), rights]).await?;
    if !servers.options().volatile {
        Report::new(link.name(), info)?.outlives_a_crash()?;
    }
    let refusal = |cause| StoreError::setup(format!("Redis at {} {cause}", link.name()));
    let denied =
        denied.as_sequence().ok_or_else(|| refusal(format!("runs no script: {}", unexpected(&denied))))?;
    if denied.is_empty() {
        return Ok(());
    }
    let names: Vec<String> =
        denied.iter().filter_map(|name| redis::from_redis_value_ref(name).ok()).collect();
    Err(refusal(format!("denies this user what a store needs: grant ~onceward:* {}", names.join(" "))))
}

pub(super) async fn durability(servers: &Arc<Servers>) -> Result<Durability, StoreError> {
    let layout = servers.current_layout().await?;
    let each = try_join_all(layout.primaries.iter().map(|link| primary_durability(link))).await?;
    let details: Vec<_> = each.iter().map(|primary| primary.detail.as_str()).collect();
    Ok(Durability { durable: each.iter().all(|primary| primary.durable), detail: details.join("; ") })
}

async fn primary_durability(link: &Link) -> Result<Durability, StoreError> {
    let config = cmd("CONFIG").arg("GET").arg("appendfsync").arg("no-appendfsync-on-rewrite").take();
    let [info, config] = link.ask(Lane::Bulk, [cmd("INFO"), config]).await?;
    let report = Report::new(link.name(), info)?;
    let config: HashMap<String, String> = redis::from_redis_value(config).unwrap_or_default();
    let setting = |name| config.get(name).map(String::as_str);

    let mut risks = Vec::new();
    match setting("appendfsync") {
        _ if !report.appends() => risks.push("appendonly no, so a restart loses records".to_owned()),
        Some("always") if setting("no-appendfsync-on-rewrite") == Some("yes") => {
            risks.push("no-appendfsync-on-rewrite yes, so a power loss can lose the last writes".to_owned());
        }
        Some("always") => {}
        Some(policy) => risks.push(format!("appendfsync {policy}, so a crash can lose the last writes")),
        None => risks.push("an appendfsync setting that CONFIG GET does not show".to_owned()),
    }
    if report.replicas() > 0 {
        risks.push("asynchronous replication, so a failover can lose the last writes".to_owned());
    }
    if let Some(policy) = report.eviction() {
        risks.push(format!("maxmemory-policy {policy}, so it may evict records"));
    }
    let durable = risks.is_empty();
    let settings =
        if durable { "appendonly yes and appendfsync always".to_owned() } else { risks.join(", and ") };
    Ok(Durability { durable, detail: format!("{} has {settings}", link.name()) })
}
