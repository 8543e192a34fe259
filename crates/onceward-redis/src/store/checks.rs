//! Checks at start-up that every primary can be a store, and reports what each keeps through a crash.

use std::sync::Arc;

use futures_util::future::try_join_all;
use onceward::store::{Durability, RecordId, StoreError};
use redis::{Value, cmd};

use crate::error::{USE_CLUSTER_URL, parse_reply, unexpected};
use crate::key::Key;
use crate::net::{Channel, Primary, Servers, is_whole_cluster};
use crate::report::Report;

/// The checks at start-up. Gives the largest argument that every primary takes, if one tells.
pub(super) async fn at_open(servers: &Arc<Servers>) -> Result<Option<usize>, StoreError> {
    let layout = servers.current_layout().await?;
    let limits = try_join_all(layout.primaries.iter().map(|primary| check_primary(servers, primary))).await?;
    Ok(limits.into_iter().flatten().min())
}

async fn check_primary(servers: &Servers, primary: &Primary) -> Result<Option<usize>, StoreError> {
    // Replicas that are away are an outage, which a process may start in.
    let status = primary.status(servers.options()).await?;
    let (node, report) = (&primary.node, &status.report);
    if report.is_cluster_node() && !servers.clustered() && !is_whole_cluster(node).await {
        return Err(report.refusal(USE_CLUSTER_URL));
    }

    // A user who may claim but not complete would run operations and record none of them.
    let [one, other] = [0, 1].map(|byte| Key::record(RecordId([byte; 32])));
    let mut rights = cmd("EVAL");
    rights.arg(include_str!("rights.lua")).arg(0).arg(one.as_bytes());
    rights.arg(servers.clustered()).arg(status.needed > 0);
    let mut two_slots = cmd("EVAL");
    two_slots.arg("#!lua flags=no-writes\nreturn 1").arg(2).arg(one.as_bytes()).arg(other.as_bytes());
    let [denied, two_slots] = node.ask(Channel::Normal, [rights, two_slots]).await?;
    if two_slots != Value::Int(1) {
        servers.require_single_slot();
    }
    let names: Vec<String> = match &denied {
        Value::Array(_) => parse_reply(&denied)?,
        _ => return Err(report.refusal(&format!("runs no script: {}", unexpected(&denied)))),
    };
    if !names.is_empty() {
        let names = names.join(" ");
        return Err(
            report.refusal(&format!("denies this user what a store needs: grant ~onceward:* {names}"))
        );
    }
    Ok(report.max_argument_bytes())
}

pub(super) async fn durability(servers: &Arc<Servers>) -> Result<Durability, StoreError> {
    let layout = servers.current_layout().await?;
    let each = layout.primaries.iter().map(|primary| primary_durability(servers, primary));
    let each = try_join_all(each).await?;
    let details: Vec<_> = each.iter().map(|primary| primary.detail.as_str()).collect();
    Ok(Durability { durable: each.iter().all(|primary| primary.durable), detail: details.join("; ") })
}

async fn primary_durability(servers: &Servers, primary: &Primary) -> Result<Durability, StoreError> {
    let (options, name) = (servers.options(), primary.node.name());
    let report = Report::with_settings(name, primary.node.ask(Channel::Bulk, Report::commands()).await?)?;
    let replicas = report.live_replicas().len();

    let mut risks = Vec::from_iter(report.crash_risk(options.assume_fsync).map(|(risk, _)| risk));
    if replicas > 0 && options.volatile {
        risks.push(
            "replicas that volatile=true does not wait for, so a failover can lose the last writes".into(),
        );
    }
    if let Some(policy) = report.eviction() {
        risks.push(format!("maxmemory-policy {policy}, so it may evict records"));
    }
    let durable = risks.is_empty();
    let settings =
        if durable { "appendonly yes and appendfsync always".to_owned() } else { risks.join(", and ") };
    let mut detail = format!("{name} has {settings}");
    if replicas > 0 && !options.volatile {
        detail += &format!("; its replicas ({replicas}) confirm each write, so a failover loses none");
    }
    Ok(Durability { durable, detail })
}
