//! Asks several servers at once and takes the first answer. That is how a cluster's slots are found.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward::store::StoreError;
use redis::{FromRedisValue, Value, cmd};
use tokio::time::{sleep, timeout};

use super::node::{CONNECT_TIMEOUT, Channel, Node};
use crate::error::unexpected;

/// How long to wait for a slow server before the others' answers are used.
pub(super) const SLOW_SERVER_TIMEOUT: Duration = Duration::from_millis(100);

/// A host and a port.
pub(super) type Address = (String, u16);

/// As [`Node::name`] gives it.
pub(super) fn name((host, port): &Address) -> String {
    format!("{host}:{port}")
}

pub(super) struct SlotRange {
    pub(super) slots: RangeInclusive<usize>,
    pub(super) primary: Address,
    /// Without those that the cluster has agreed to be down.
    pub(super) replicas: Vec<Address>,
}

/// Whether this node has all the slots of its cluster, as the endpoint of a hosted one may.
pub(crate) async fn is_whole_cluster(node: &Node) -> bool {
    ask_node(node).await.is_ok_and(|ranges| ranges.iter().all(|range| range.primary == ranges[0].primary))
}

/// The slots as the first node that answers sees them, in order. There is at least one range.
pub(super) async fn slots(nodes: &[Arc<Node>]) -> Result<Vec<SlotRange>, StoreError> {
    let staggered = nodes.iter().zip(0..).map(|(node, place)| async move {
        if place > 0 {
            sleep(SLOW_SERVER_TIMEOUT * place).await;
        }
        ask_node(node).await
    });
    first_success(&mut staggered.collect()).await
}

async fn ask_node(node: &Node) -> Result<Vec<SlotRange>, StoreError> {
    let [reply] = node.ask(Channel::Discovery, [cmd("CLUSTER").arg("SLOTS").take()]).await?;
    let rows: Vec<Value> = read(node, "a node of a cluster", reply)?;
    let mut ranges: Vec<_> = rows.iter().filter_map(|row| slot_range(node, row)).collect();
    if ranges.is_empty() {
        return Err(StoreError::not_applied(format!("the cluster at {} serves no slots", node.name())));
    }
    ranges.sort_by_key(|range| *range.slots.start());
    Ok(ranges)
}

fn slot_range(asked: &Node, row: &Value) -> Option<SlotRange> {
    let [Value::Int(first), Value::Int(last), nodes @ ..] = row.as_sequence()? else { return None };
    let mut nodes = nodes.iter().map(|node| {
        let [host, Value::Int(port), ..] = node.as_sequence()? else { return None };
        let host = String::from_redis_value_ref(host).unwrap_or_default();
        Some(named_by(asked, &host, u16::try_from(*port).ok()?))
    });
    Some(SlotRange {
        slots: usize::try_from(*first).ok()?..=usize::try_from(*last).ok()?,
        primary: nodes.next()??,
        replicas: nodes.flatten().collect(),
    })
}

/// A node gives no host for one that is reached at the same host as itself.
pub(super) fn named_by(node: &Node, host: &str, port: u16) -> Address {
    (if host.is_empty() { node.host() } else { host }.to_owned(), port)
}

pub(super) fn read<T: FromRedisValue>(node: &Node, role: &str, reply: Value) -> Result<T, StoreError> {
    let cause = unexpected(&reply);
    let value = reply.extract_error().ok().and_then(|reply| T::from_redis_value(reply).ok());
    value.ok_or_else(|| StoreError::setup(format!("{} did not answer as {role}: {cause}", node.name())))
}

pub(super) async fn first_success<T>(
    answers: &mut FuturesUnordered<impl Future<Output = Result<T, StoreError>>>,
) -> Result<T, StoreError> {
    let mut failure = None;
    let search = async {
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(found) => return Some(found),
                Err(error) => failure = Some(error),
            }
        }
        None
    };
    // A little longer than a connection may take, so that its error, which names the server, comes first.
    let found = timeout(CONNECT_TIMEOUT + SLOW_SERVER_TIMEOUT, search).await.ok().flatten();
    found
        .ok_or_else(|| failure.unwrap_or_else(|| StoreError::not_applied("no Redis server answered in time")))
}
