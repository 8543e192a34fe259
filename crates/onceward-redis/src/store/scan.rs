//! Lists records with `SCAN`, one primary after the other.

use std::sync::Arc;

use onceward::store::{Page, Record, RecordId, Reply, Scan, StoreError};
use redis::{Value, cmd};

use super::step::{self, Step};
use crate::key::Key;
use crate::net::{Lane, Link, Servers, unexpected};
use crate::report::Report;

const MOST_KEYS: usize = 1000;

/// Where a scan stands.
#[derive(Default)]
struct Cursor {
    layout: u64,
    /// How many primaries are passed.
    passed: usize,
    /// Whether a slot was seen moving. Its records may have gone to a passed primary, so each is passed twice.
    twice: bool,
    /// `SCAN`'s own cursor, which means something only to the process with this `run_id`.
    position: u64,
    run_id: String,
}

impl Cursor {
    fn start(layout: u64) -> Self {
        Self { layout, ..Self::default() }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(bytes).ok()?.splitn(5, ':');
        Some(Self {
            layout: fields.next()?.parse().ok()?,
            passed: fields.next()?.parse().ok()?,
            twice: fields.next()?.parse().ok()?,
            position: fields.next()?.parse().ok()?,
            run_id: fields.next()?.to_owned(),
        })
    }

    fn encode(&self) -> Vec<u8> {
        let Self { layout, passed, twice, position, run_id } = self;
        format!("{layout}:{passed}:{twice}:{position}:{run_id}").into_bytes()
    }
}

pub(super) async fn page(servers: &Arc<Servers>, scan: &Scan) -> Result<Page, StoreError> {
    let foreign = || StoreError::not_applied("the cursor is not one that a Redis store gave");
    let given = scan.cursor.as_deref().map(|bytes| Cursor::decode(bytes).ok_or_else(foreign)).transpose()?;
    let layout = servers.current_layout().await?;
    let digest = layout.digest();
    // A slot may have moved to a primary that is passed, so a new layout starts the scan again.
    let mut at = given.filter(|at| at.layout == digest).unwrap_or_else(|| Cursor::start(digest));
    let link = &layout.primaries[at.passed % layout.primaries.len()];

    let count = if scan.lapsed_only { MOST_KEYS } else { scan.limit.clamp(1, MOST_KEYS) };
    let pattern = Key::record_pattern(&scan.prefix);
    let walk = cmd("SCAN").arg(at.position).arg("MATCH").arg(pattern).arg("COUNT").arg(count).take();
    let [info, found] = link.ask(Lane::Bulk, [cmd("INFO").arg("server").take(), walk]).await?;
    let run_id = Report::new(link.name(), info)?.text("run_id");
    let (position, keys): (u64, Vec<Value>) =
        redis::from_redis_value_ref(&found).map_err(|_| unexpected(&found))?;

    if at.position != 0 && at.run_id != run_id {
        at.position = 0;
    } else if position != 0 {
        (at.position, at.run_id) = (position, run_id);
    } else {
        (at.position, at.passed) = (0, at.passed.saturating_add(1));
        at.twice |= servers.clustered() && is_giving_away_a_slot(link).await?;
        let latest = servers.current_layout().await?.digest();
        if latest != digest {
            at = Cursor::start(latest);
        }
    }
    let next = (at.passed < layout.primaries.len() * if at.twice { 2 } else { 1 }).then(|| at.encode());
    Ok(Page { records: read(servers, &keys, scan).await?, next })
}

async fn is_giving_away_a_slot(link: &Link) -> Result<bool, StoreError> {
    let [nodes] = link.ask(Lane::Bulk, [cmd("CLUSTER").arg("NODES").take()]).await?;
    let nodes: String = redis::from_redis_value_ref(&nodes).map_err(|_| unexpected(&nodes))?;
    Ok(nodes.contains("->-"))
}

async fn read(servers: &Arc<Servers>, keys: &[Value], scan: &Scan) -> Result<Vec<(RecordId, Record)>, StoreError> {
    let step = if scan.lapsed_only { Step::ListLapsed } else { Step::List };
    let ids = keys
        .iter()
        .filter_map(|key| if let Value::BulkString(key) = key { Key::record_id(key) } else { None });
    let steps: Vec<_> = ids.map(|id| (id, step)).collect();
    let replies = step::run(servers, &steps, Lane::Bulk).await?;
    let records = steps.iter().zip(replies).filter_map(|((id, _), reply)| match reply {
        Reply::Found(record) => Some((*id, record)),
        _ => None,
    });
    Ok(records.collect())
}
