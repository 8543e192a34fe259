//! Lists records with `SCAN`, one primary after the other.

use std::sync::Arc;

use onceward::store::{Page, RecordId, Reply, Scan, StoreError};
use redis::{Value, cmd};

use super::step::{self, Step};
use crate::key::Key;
use crate::net::{Lane, Link, Replicas, Servers, unexpected};
use crate::report::Report;

const MOST_KEYS: usize = 1000;

/// Where the walk over the primaries stands.
#[derive(Default)]
struct Walk {
    layout: u64,
    /// How many primaries are passed.
    passed: usize,
    /// Whether a slot was seen moving. Its records may have gone to a passed primary, so each is passed twice.
    twice: bool,
    /// `SCAN`'s own cursor, which means something only to the process with this `run_id`.
    position: u64,
    run_id: String,
}

impl Walk {
    fn start(layout: u64) -> Self {
        Self { layout, ..Self::default() }
    }

    fn decode(text: &str) -> Option<Self> {
        let mut fields = text.splitn(5, ':');
        Some(Self {
            layout: fields.next()?.parse().ok()?,
            passed: fields.next()?.parse().ok()?,
            twice: fields.next()?.parse().ok()?,
            position: fields.next()?.parse().ok()?,
            run_id: fields.next()?.to_owned(),
        })
    }

    fn encode(&self) -> String {
        let Self { layout, passed, twice, position, run_id } = self;
        format!("{layout}:{passed}:{twice}:{position}:{run_id}")
    }
}

/// A cursor is the hex ids that did not fit on the page before, a slash, and the [`Walk`] unless it has ended.
pub(super) async fn page(servers: &Arc<Servers>, scan: &Scan) -> Result<Page, StoreError> {
    let (ids, walk) = match scan.cursor.as_deref().map(decode) {
        None => advance(servers, scan, Walk::default()).await?,
        Some(Some((ids, Some(walk)))) if ids.is_empty() => advance(servers, scan, walk).await?,
        Some(Some(left_over)) => left_over,
        Some(None) => return Err(StoreError::not_applied("the cursor is not one that a Redis store gave")),
    };
    let step = if scan.lapsed_only { Step::ListLapsed } else { Step::List };
    let steps: Vec<_> = ids.iter().map(|id| (*id, step)).collect();
    let answers = servers.run(step::calls(servers, &steps, false), Lane::Bulk, Replicas::Ignore).await?;
    let replies = step::read_replies(answers, steps.len(), false)?;
    let mut found = ids.into_iter().zip(replies).filter_map(|(id, (reply, _))| match reply {
        Reply::Found(record) => Some((id, record)),
        _ => None,
    });
    // `COUNT` is a hint, and a server may give many times as much.
    let records = found.by_ref().take(scan.limit.max(1).saturating_mul(2)).collect();
    let left_over: String = found.map(|(id, _)| id.to_string()).collect();
    let next = (walk.is_some() || !left_over.is_empty())
        .then(|| format!("{left_over}/{}", walk.as_ref().map(Walk::encode).unwrap_or_default()).into_bytes());
    Ok(Page { records, next })
}

fn decode(cursor: &[u8]) -> Option<(Vec<RecordId>, Option<Walk>)> {
    let (ids, walk) = str::from_utf8(cursor).ok()?.split_once('/')?;
    let ids = hex::decode(ids).ok()?.as_chunks().0.iter().copied().map(RecordId).collect();
    Some((ids, if walk.is_empty() { None } else { Some(Walk::decode(walk)?) }))
}

/// The ids that one `SCAN` gives, and where the walk goes on.
async fn advance(
    servers: &Arc<Servers>,
    scan: &Scan,
    mut at: Walk,
) -> Result<(Vec<RecordId>, Option<Walk>), StoreError> {
    let layout = servers.current_layout().await?;
    let digest = layout.digest();
    // A slot may have moved to a primary that is passed, so a new layout starts the scan again.
    if at.layout != digest {
        at = Walk::start(digest);
    }
    let link = &layout.primaries[at.passed % layout.primaries.len()].link;

    let count = if scan.lapsed_only { MOST_KEYS } else { scan.limit.clamp(1, MOST_KEYS) };
    let pattern = Key::record_pattern(&scan.prefix);
    let next = cmd("SCAN").arg(at.position).arg("MATCH").arg(pattern).arg("COUNT").arg(count).take();
    let [info, found] = link.ask(Lane::Bulk, [cmd("INFO").arg("server").take(), next]).await?;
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
            at = Walk::start(latest);
        }
    }
    let ids = keys.iter().filter_map(|key| match key {
        Value::BulkString(key) => Key::record_id(key),
        _ => None,
    });
    let passes = if at.twice { 2 } else { 1 };
    Ok((ids.collect(), (at.passed < passes * layout.primaries.len()).then_some(at)))
}

async fn is_giving_away_a_slot(link: &Link) -> Result<bool, StoreError> {
    let [nodes] = link.ask(Lane::Bulk, [cmd("CLUSTER").arg("NODES").take()]).await?;
    let nodes: String = redis::from_redis_value_ref(&nodes).map_err(|_| unexpected(&nodes))?;
    Ok(nodes.contains("->-"))
}
