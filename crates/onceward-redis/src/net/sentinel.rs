//! Asks sentinels for the primary, and for the replicas that they may promote.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward::store::StoreError;
use redis::{Value, cmd};
use tokio::time::timeout;

use super::discover::{Address, SLOW_SERVER_TIMEOUT, first_success, name, read};
use super::node::{Channel, Node};
use super::primary::ReplicaSet;

/// A sentinel that is cut off notices its peers' silence up to a second later than a replica's.
const DOWN_FOR_MILLIS: u64 = 2000;

type Fields = HashMap<String, String>;

/// What one sentinel says.
struct View {
    epoch: u64,
    primary: Address,
    is_failing_over: bool,
    /// Whether it reaches so many of its peers that they can't fail over without it.
    has_majority: bool,
    replicas: Vec<Fields>,
}

/// The primary of the latest failover that a sentinel knows of. One that was cut off still names the old one.
pub(super) async fn primary(
    sentinels: &[Arc<Node>],
    service: &str,
    with_replicas: bool,
) -> Result<(Address, ReplicaSet), StoreError> {
    let mut answers: FuturesUnordered<_> =
        sentinels.iter().map(|node| ask(node, service, with_replicas)).collect();
    let mut views = vec![first_success(&mut answers).await?];
    let _ = timeout(SLOW_SERVER_TIMEOUT, async {
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(view) if view.epoch > views[0].epoch => views = vec![view],
                Ok(view) if view.epoch == views[0].epoch => views.push(view),
                _ => {}
            }
        }
    })
    .await;
    Ok((views[0].primary.clone(), replica_set(&views)))
}

/// A replica is not waited for only if all sentinels agree that it is down, and none of them is promoting one.
fn replica_set(views: &[View]) -> ReplicaSet {
    let can_skip =
        views.iter().any(|view| view.has_majority) && !views.iter().any(|view| view.is_failing_over);
    let (mut promotable, mut down) = (BTreeSet::new(), BTreeSet::new());
    for replica in views.iter().flat_map(|view| &view.replicas) {
        let address = format!("{}:{}", field(replica, "ip"), field(replica, "port"));
        let is_down =
            field(replica, "s-down-time").parse().is_ok_and(|millis: u64| millis >= DOWN_FOR_MILLIS);
        // A former primary is listed at once, dead or alive, but has no primary until it has rejoined.
        let is_deposed = field(replica, "master-host") == "?";
        if address != name(&views[0].primary) {
            if can_skip && (is_down || is_deposed) { &mut down } else { &mut promotable }.insert(address);
        }
    }
    ReplicaSet::Listed { down: &down - &promotable, promotable }
}

async fn ask(node: &Node, service: &str, with_replicas: bool) -> Result<View, StoreError> {
    let question = |name| cmd("SENTINEL").arg(name).arg(service).take();
    // `MASTER` has the epoch, but names the old primary until the failover has ended.
    let [state, address] = ["MASTER", "GET-MASTER-ADDR-BY-NAME"].map(question);
    let [state, address, replicas, quorum] = if with_replicas {
        node.ask(Channel::Discovery, [state, address, question("REPLICAS"), question("CKQUORUM")]).await?
    } else {
        let [state, address] = node.ask(Channel::Discovery, [state, address]).await?;
        [state, address, Value::Array(Vec::new()), Value::Nil]
    };
    if address == Value::Nil {
        return Err(StoreError::setup(format!(
            "the sentinel at {} knows no service {service:?}",
            node.name()
        )));
    }
    if [&replicas, &quorum].iter().any(|reply| matches!(reply, Value::ServerError(e) if e.code() == "NOPERM"))
    {
        return Err(StoreError::setup(format!(
            "the sentinel at {} denies this user what a store needs: grant +sentinel|replicas +sentinel|ckquorum",
            node.name()
        )));
    }
    let state: Fields = read(node, "a sentinel", state)?;
    let has_majority = match quorum {
        Value::ServerError(error) if error.code() == "NOQUORUM" => false,
        reply => {
            read::<Option<String>>(node, "a sentinel", reply)?.is_some_and(|text| text.starts_with("OK"))
        }
    };
    Ok(View {
        epoch: field(&state, "config-epoch").parse().unwrap_or(0),
        primary: read(node, "a sentinel", address)?,
        is_failing_over: field(&state, "flags").contains("failover_in_progress"),
        has_majority,
        replicas: read(node, "a sentinel", replicas)?,
    })
}

fn field<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).map_or("", String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UP: (&str, &str) = ("master-host", "primary");
    const DOWN: (&str, &str) = ("s-down-time", "5000");

    fn view(state: (&str, &str)) -> View {
        let fields = [("ip", "replica"), ("port", "1"), state].map(|(name, text)| (name.into(), text.into()));
        let primary = ("primary".into(), 1);
        View { epoch: 0, primary, is_failing_over: false, has_majority: true, replicas: vec![fields.into()] }
    }

    fn is_skipped(views: &[View]) -> bool {
        let ReplicaSet::Listed { promotable, down } = replica_set(views) else { unreachable!() };
        assert_eq!(promotable.len() + down.len(), 1);
        promotable.is_empty()
    }

    #[test]
    fn a_replica_is_skipped_only_while_no_sentinel_could_promote_it() {
        assert!(is_skipped(&[view(DOWN), view(("master-host", "?"))]));
        assert!(!is_skipped(&[view(DOWN), view(UP)]));
        assert!(!is_skipped(&[view(("s-down-time", "100"))]));
        assert!(!is_skipped(&[View { has_majority: false, ..view(DOWN) }]));
        assert!(!is_skipped(&[view(DOWN), View { is_failing_over: true, ..view(DOWN) }]));
    }
}
