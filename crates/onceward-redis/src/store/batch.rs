//! Applies a batch in one pipeline, and a second only for claims that met something other than a done record.

use std::sync::Arc;

use onceward::store::{Action, Op, Reply, StoreError, Write};
use redis::Value;

use super::format;
use super::step::{self, Step};
use crate::net::{Lane, Servers, unexpected};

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
    let mut requests = step::calls(servers, &steps);
    let calls = requests.len();
    requests.append(&mut claims);
    let mut answers = servers.run(requests, lane).await?.into_iter();

    let mut scripted = Vec::with_capacity(steps.len());
    for answer in answers.by_ref().take(calls) {
        step::read_replies(answer.value, answer.time, &mut scripted)?;
    }
    let mut scripted = scripted.into_iter();
    let mut replies = Vec::with_capacity(ops.len());
    let (mut open_places, mut open_steps) = (Vec::new(), Vec::new());
    let missing = || unexpected(&Value::Nil);
    for (place, op) in ops.iter().enumerate() {
        let Action::Claim(write) = &op.action else {
            replies.push(scripted.next().ok_or_else(missing)?);
            continue;
        };
        let answer = answers.next().ok_or_else(missing)?;
        // A full server refuses `SET` before it looks at the key, and a replay must still be found.
        let full = matches!(&answer.value, Value::ServerError(error) if error.code() == "OOM");
        let settled = match answer.value {
            Value::Nil => Some(Reply::Applied),
            Value::BulkString(value) => format::dated(value, answer.time).map(Reply::Found),
            _ => None,
        };
        replies.push(settled.unwrap_or_else(|| {
            open_places.push(place);
            // The record may be gone by the second look, which therefore claims again.
            open_steps.push((op.id, if full { Step::Read } else { Step::Claim(write) }));
            Reply::Full
        }));
    }

    if !open_steps.is_empty() {
        let second = step::run(servers, &open_steps, lane).await.map_err(StoreError::uncertain)?;
        for (place, reply) in open_places.into_iter().zip(second).filter(|(_, reply)| *reply != Reply::Absent)
        {
            replies[place] = reply;
        }
    }
    Ok(replies)
}
