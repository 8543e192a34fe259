//! Applies a batch in one pipeline. A second is for claims that met something other than a done record, and for
//! records that were found but may not be on the replicas yet.

use std::sync::Arc;

use onceward::store::{Action, Op, Reply, StoreError, Write};
use redis::Value;

use super::format;
use super::step::{self, Step};
use crate::net::{Answer, Lane, Replicas, Servers, unexpected};

pub(super) async fn apply(servers: &Arc<Servers>, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
    let largest = ops.iter().filter_map(|op| op.action.write()).map(Write::size).max();
    let lane = Lane::for_bytes(largest.unwrap_or(0));
    let mut claims = Vec::with_capacity(ops.len());
    let mut steps = Vec::with_capacity(ops.len());
    for op in ops {
        match &op.action {
            Action::Claim(write) => claims.push(step::plain_claim(servers, op.id, write)),
            action => steps.push((op.id, Step::from(action))),
        }
    }
    let mut requests = step::calls(servers, &steps, false);
    let calls = requests.len();
    requests.append(&mut claims);
    let mut answers = servers.run(requests, lane, Replicas::Confirm).await?.into_iter();
    let mut scripted = step::read_replies(answers.by_ref().take(calls), steps.len(), false)?.into_iter();

    let mut replies = Vec::with_capacity(ops.len());
    let (mut open_places, mut open_steps, mut touch) = (Vec::new(), Vec::new(), false);
    let missing = || unexpected(&Value::Nil);
    for (place, op) in ops.iter().enumerate() {
        let (reply, receipt) = match &op.action {
            Action::Claim(_) => {
                let Answer { value, receipt } = answers.next().ok_or_else(missing)?;
                let reply = match value {
                    Value::Nil => {
                        receipt.note_write();
                        Some(Reply::Applied)
                    }
                    Value::BulkString(value) => format::dated(value, receipt.time).map(Reply::Found),
                    Value::ServerError(error) => (error.code() == "OOM").then_some(Reply::Full),
                    other => return Err(unexpected(&other)),
                };
                (reply, receipt)
            }
            _ => scripted.next().map(|(reply, receipt)| (Some(reply), receipt)).ok_or_else(missing)?,
        };
        let (if_absent, again) = match reply {
            // A full server refuses `SET` before it looks at the key, and a replay must still be found.
            Some(Reply::Full) => (Reply::Full, Step::Read),
            Some(reply) if !matches!(&reply, Reply::Found(record) if !receipt.vouches_for(record)) => {
                replies.push(reply);
                continue;
            }
            // The record may be gone by the second look, which therefore claims again.
            _ => (Reply::Absent, Step::from(&op.action)),
        };
        touch |= receipt.is_replicated();
        replies.push(if_absent);
        open_places.push(place);
        open_steps.push((op.id, again));
    }

    if !open_steps.is_empty() {
        let calls = step::calls(servers, &open_steps, touch);
        let answers = servers.run(calls, lane, Replicas::Confirm).await.map_err(StoreError::uncertain)?;
        let second = step::read_replies(answers, open_steps.len(), touch)?;
        for (place, (reply, _)) in open_places.into_iter().zip(second) {
            if reply != Reply::Absent {
                replies[place] = reply;
            }
        }
    }
    Ok(replies)
}
