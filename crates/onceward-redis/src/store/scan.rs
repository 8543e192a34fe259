//! Lists records with `SCAN`, one primary after the other.

use std::sync::Arc;

use onceward::store::{Page, RecordId, Reply, Scan, StoreError};
use redis::{Value, cmd};

use super::commands::{self, ScriptOp};
use crate::error::parse_reply;
use crate::key::Key;
use crate::net::{Channel, Node, Replicas, Servers};
use crate::report::Report;

const MAX_KEYS: usize = 1000;

/// How far a scan has come through the primaries.
#[derive(Default)]
struct Progress {
    layout: u64,
    /// How many primaries are passed.
    passed: usize,
    /// Whether a slot was seen moving. Its records may have gone to a passed primary, so each is passed twice.
    twice: bool,
    /// `SCAN`'s own cursor, which means something only to the process with this `run_id`.
    position: u64,
    run_id: String,
}

impl Progress {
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

/// A cursor is the hex ids that did not fit on the page before, a slash, and the [`Progress`] unless it has ended.
pub(super) async fn page(servers: &Arc<Servers>, scan: &Scan) -> Result<Page, StoreError> {
    let (ids, progress) = match scan.cursor.as_deref().map(decode) {
        None => advance(servers, scan, Progress::default()).await?,
        Some(Some((ids, Some(progress)))) if ids.is_empty() => advance(servers, scan, progress).await?,
        Some(Some(left_over)) => left_over,
        Some(None) => return Err(StoreError::not_applied("the cursor is not one that a Redis store gave")),
    };
    let op = if scan.lapsed_only { ScriptOp::ListLapsed } else { ScriptOp::List };
    let script_ops: Vec<_> = ids.iter().map(|id| (*id, op)).collect();
    let answers =
        servers.run(commands::calls(servers, &script_ops, false), Channel::Bulk, Replicas::Ignore).await?;
    let replies = commands::read_replies(answers, script_ops.len(), false)?;
    let mut found = ids.into_iter().zip(replies).filter_map(|(id, (reply, _))| match reply {
        Reply::Found(record) => Some((id, record)),
        _ => None,
    });
    // `COUNT` is a hint, and a server may give many times as much.
    let records = found.by_ref().take(scan.limit.max(1).saturating_mul(2)).collect();
    let left_over: String = found.map(|(id, _)| id.to_string()).collect();
    let next = (progress.is_some() || !left_over.is_empty()).then(|| {
        format!("{left_over}/{}", progress.as_ref().map(Progress::encode).unwrap_or_default()).into_bytes()
    });
    Ok(Page { records, next })
}

fn decode(cursor: &[u8]) -> Option<(Vec<RecordId>, Option<Progress>)> {
    let (ids, progress) = str::from_utf8(cursor).ok()?.split_once('/')?;
    let ids = hex::decode(ids).ok()?.as_chunks().0.iter().copied().map(RecordId).collect();
    Some((ids, if progress.is_empty() { None } else { Some(Progress::decode(progress)?) }))
}

/// The ids that one `SCAN` gives, and where the scan continues.
async fn advance(
    servers: &Arc<Servers>,
    scan: &Scan,
    mut at: Progress,
) -> Result<(Vec<RecordId>, Option<Progress>), StoreError> {
    let layout = servers.current_layout().await?;
    let digest = layout.digest();
    // A slot may have moved to a primary that is passed, so a new layout starts the scan again.
    if at.layout != digest {
        at = Progress { layout: digest, ..Progress::default() };
    }
    let node = &layout.primaries[at.passed % layout.primaries.len()].node;

    let count = if scan.lapsed_only { MAX_KEYS } else { scan.limit.clamp(1, MAX_KEYS) };
    let pattern = Key::record_pattern(&scan.prefix);
    let next = cmd("SCAN").arg(at.position).arg("MATCH").arg(pattern).arg("COUNT").arg(count).take();
    let [info, found] = node.ask(Channel::Bulk, [cmd("INFO").arg("server").take(), next]).await?;
    let run_id = Report::new(node.name(), info)?.text("run_id");
    let (position, keys): (u64, Vec<Value>) = parse_reply(&found)?;

    if at.position != 0 && at.run_id != run_id {
        at.position = 0;
    } else if position != 0 {
        (at.position, at.run_id) = (position, run_id);
    } else {
        (at.position, at.passed) = (0, at.passed.saturating_add(1));
        at.twice |= servers.clustered() && is_migrating_a_slot(node).await?;
        let latest = servers.current_layout().await?.digest();
        if latest != digest {
            at = Progress { layout: latest, ..Progress::default() };
        }
    }
    let ids = keys.iter().filter_map(|key| match key {
        Value::BulkString(key) => Key::record_id(key),
        _ => None,
    });
    let passes = if at.twice { 2 } else { 1 };
    Ok((ids.collect(), (at.passed < passes * layout.primaries.len()).then_some(at)))
}

async fn is_migrating_a_slot(node: &Node) -> Result<bool, StoreError> {
    let [nodes] = node.ask(Channel::Bulk, [cmd("CLUSTER").arg("NODES").take()]).await?;
    Ok(parse_reply::<String>(&nodes)?.contains("->-"))
}
