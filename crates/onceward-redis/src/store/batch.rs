//! Applies a batch in one pipeline. A second pipeline follows for claims that met something other than a done record,
//! and for records that were found but may not be on the replicas yet.

use std::sync::Arc;

use onceward::store::{Action, Op, Reply, StoreError, Write};
use redis::Value;

use super::commands::{self, ScriptOp};
use super::format;
use crate::error::unexpected;
use crate::net::{Answer, Channel, Replicas, Servers};

pub(super) async fn apply(servers: &Arc<Servers>, ops: &[Op]) -> Result<Vec<Reply>, StoreError> {
    let largest = ops.iter().filter_map(|op| op.action.write()).map(Write::size).max();
    let channel = Channel::for_bytes(largest.unwrap_or(0));
    let mut claims = Vec::with_capacity(ops.len());
    let mut script_ops = Vec::with_capacity(ops.len());
    for op in ops {
        match &op.action {
            Action::Claim(write) => claims.push(commands::plain_claim(servers, op.id, write)),
            action => script_ops.push((op.id, ScriptOp::from(action))),
        }
    }
    let mut requests = commands::calls(servers, &script_ops, false);
    let calls = requests.len();
    requests.append(&mut claims);
    let mut answers = servers.run(requests, channel, Replicas::Confirm).await?.into_iter();
    let mut scripted =
        commands::read_replies(answers.by_ref().take(calls), script_ops.len(), false)?.into_iter();

    let mut replies = Vec::with_capacity(ops.len());
    let (mut retry_places, mut retries, mut touch) = (Vec::new(), Vec::new(), false);
    let missing = || unexpected(&Value::Nil);
    for (place, op) in ops.iter().enumerate() {
        let (reply, context) = match &op.action {
            Action::Claim(_) => {
                let Answer { value, context } = answers.next().ok_or_else(missing)?;
                let reply = match value {
                    Value::Nil => {
                        context.note_write();
                        Some(Reply::Applied)
                    }
                    Value::BulkString(value) => format::dated(value, context.time).map(Reply::Found),
                    Value::ServerError(error) => (error.code() == "OOM").then_some(Reply::Full),
                    other => return Err(unexpected(&other)),
                };
                (reply, context)
            }
            _ => scripted.next().map(|(reply, context)| (Some(reply), context)).ok_or_else(missing)?,
        };
        let (if_absent, again) = match reply {
            // A full server refuses `SET` before it looks at the key, and a replay must still be found.
            Some(Reply::Full) => (Reply::Full, ScriptOp::Read),
            Some(reply) if !matches!(&reply, Reply::Found(record) if !context.is_confirmed(record)) => {
                replies.push(reply);
                continue;
            }
            // The record may be gone by the second read, which therefore claims again.
            _ => (Reply::Absent, ScriptOp::from(&op.action)),
        };
        touch |= context.is_replicated();
        replies.push(if_absent);
        retry_places.push(place);
        retries.push((op.id, again));
    }

    if !retries.is_empty() {
        let calls = commands::calls(servers, &retries, touch);
        let answers = servers.run(calls, channel, Replicas::Confirm).await.map_err(StoreError::uncertain)?;
        let second = commands::read_replies(answers, retries.len(), touch)?;
        for (place, (reply, _)) in retry_places.into_iter().zip(second) {
            if reply != Reply::Absent {
                replies[place] = reply;
            }
        }
    }
    Ok(replies)
}
