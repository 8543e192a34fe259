//! Sends commands to the primaries that own their keys, in one pipeline for each, which ends with `WAIT` if it has
//! replicas. A command is sent again only after a reply that says it did not run, such as `MOVED` or `NOSCRIPT`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use onceward::Timestamp;
use onceward::store::StoreError;
use redis::{Cmd, Pipeline, ServerError, Value, cmd};

use super::context::{Replicated, ReplyContext};
use super::discover::named_by;
use super::node::{Channel, Connection, Node};
use super::primary::Primary;
use super::refresh::StaleFlag;
use super::servers::{SLOTS, Servers};
use crate::error::{parse_reply, unexpected};
use crate::key::Key;
use crate::options::Purpose;
use crate::script;

/// How many times a command is sent at most, if servers keep rejecting it.
const MAX_ROUNDS: u32 = 8;

/// A command, and where it goes.
pub(crate) struct Request {
    command: Cmd,
    slot: u16,
    redirect: Option<Redirect>,
}

#[derive(Clone)]
struct Redirect {
    to: Arc<Node>,
    /// The slot is on its way there, so the server takes the command only after `ASKING`.
    asking: bool,
}

pub(crate) struct Answer {
    /// The reply. It is an error only if that concerns this command alone: `OOM` or `WRONGTYPE`.
    pub(crate) value: Value,
    pub(crate) context: ReplyContext,
}

/// Whether a call's answers wait until the replicas have its writes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Replicas {
    Confirm,
    Ignore,
}

/// The part of a round that goes to one server.
struct NodeBatch {
    primary: Arc<Primary>,
    pipeline: Pipeline,
    /// What each command of the pipeline is for.
    entries: Vec<Entry>,
    /// How many replicas must confirm it.
    needed: usize,
}

enum Entry {
    Time,
    Asking,
    Request { place: usize, slot: u16, redirect: Option<Redirect> },
    Wait,
    Recount,
}

impl Servers {
    /// In a cluster, `key` must be the command's only key.
    pub(crate) fn request(&self, key: &Key, command: Cmd) -> Request {
        // The driver's `Slot` hides its number, and comes only with its whole cluster client.
        let slot = || crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        Request { command, slot: if self.clustered() { slot() } else { 0 }, redirect: None }
    }

    /// Gives an answer for each request, in order. A command is sent again only if a server has rejected it.
    pub(crate) async fn run(
        self: &Arc<Self>,
        requests: Vec<Request>,
        channel: Channel,
        replicas: Replicas,
    ) -> Result<Vec<Answer>, StoreError> {
        let mut answers: Vec<Option<Answer>> = requests.iter().map(|_| None).collect();
        let mut pending: Vec<_> = requests.into_iter().enumerate().collect();
        for round in 0..MAX_ROUNDS {
            if pending.is_empty() {
                break;
            }
            if round > 2 {
                // Nodes that send a command to and fro need a moment to agree.
                tokio::time::sleep(Duration::from_millis(10) * round).await;
            }
            pending = match self.round(pending, channel, replicas, &mut answers).await {
                Ok(rejected) => rejected,
                Err(Failure::Unsent(error)) if round == 0 => return Err(StoreError::not_applied(error)),
                Err(Failure::Unsent(error) | Failure::Sent(error)) => {
                    return Err(StoreError::uncertain(&error).with_source(error));
                }
            };
        }
        if let Some(Some(last)) = pending.first().map(|(place, _)| &answers[*place]) {
            return Err(unexpected(&last.value));
        }
        answers.into_iter().collect::<Option<_>>().ok_or_else(|| unexpected(&Value::Nil))
    }

    /// Sends each request once, and gives back those that were rejected.
    async fn round(
        self: &Arc<Self>,
        requests: Vec<(usize, Request)>,
        channel: Channel,
        replicas: Replicas,
        answers: &mut [Option<Answer>],
    ) -> Result<Vec<(usize, Request)>, Failure> {
        let (layout, stale) = self.known_layout().await.map_err(Failure::Unsent)?;
        // A server that fails or stays silent may have been replaced.
        let on_failure = scopeguard::guard((), |()| _ = stale.mark());
        let mut batches = Vec::<NodeBatch>::new();
        let share = requests.len() / layout.primaries.len() + 1;
        for (place, request) in requests {
            let moved = request.redirect.as_ref().map(|moved| self.primary_at(&layout, &moved.to));
            let primary = moved.as_ref().unwrap_or_else(|| layout.owner(request.slot));
            let known = batches.iter().position(|batch| Arc::ptr_eq(&batch.primary.node, &primary.node));
            let index = known.unwrap_or_else(|| {
                batches.push(NodeBatch::new(Arc::clone(primary), self.purpose, share));
                batches.len() - 1
            });
            batches[index].add(place, request);
        }

        // Nothing is sent until every server is ready, so that one that is down leaves no doubt.
        let primaries: Vec<_> = batches.iter().map(|batch| Arc::clone(&batch.primary)).collect();
        let connecting = primaries.iter().map(|primary| primary.node.connect(channel));
        let mut connections = try_join_all(connecting).await.map_err(Failure::Unsent)?;
        if replicas == Replicas::Confirm && self.waits_for_replicas() {
            let preparing = batches.iter_mut().zip(&mut connections);
            try_join_all(preparing.map(|(batch, to)| batch.ask_for_confirmation(to, self, channel)))
                .await
                .map_err(Failure::Unsent)?;
        }
        let sending = connections
            .iter_mut()
            .zip(&batches)
            .map(|(to, batch)| to.send(&batch.pipeline, batch.needed > 0));
        let replies = try_join_all(sending).await.map_err(Failure::Sent)?;

        let mut rejected = Vec::new();
        for (batch, replies) in batches.into_iter().zip(replies) {
            rejected.extend(self.unpack(batch, replies, &stale, answers).map_err(Failure::Sent)?);
        }
        scopeguard::ScopeGuard::into_inner(on_failure);
        Ok(rejected)
    }

    /// Enters one server's replies in `answers`, and gives back the requests that it rejected.
    fn unpack(
        &self,
        NodeBatch { primary, pipeline, entries, needed }: NodeBatch,
        replies: Vec<Value>,
        layout: &StaleFlag,
        answers: &mut [Option<Answer>],
    ) -> Result<Vec<(usize, Request)>, StoreError> {
        let replicated = match needed {
            0 => Replicated::None,
            _ if self.has_slots() && !self.clustered() => Replicated::OwnWrites,
            _ => Replicated::Before(Arc::clone(&primary.confirmed_before)),
        };
        let mut context = ReplyContext { time: Timestamp(0), replicated };
        let (mut rejected, mut has_served) = (Vec::new(), false);
        for ((entry, command), value) in entries.into_iter().zip(pipeline.cmd_iter()).zip(replies) {
            match entry {
                Entry::Time => context.time = read_time(&value)?,
                Entry::Asking if value == Value::Okay => {}
                Entry::Asking => return Err(unexpected(&value)),
                Entry::Request { place, slot, redirect } => {
                    match &value {
                        Value::ServerError(error) if !matches!(error.code(), "OOM" | "WRONGTYPE") => {
                            let request = Request { command: command.clone(), slot, redirect };
                            let again = self.redirect(request, error, &primary.node, layout);
                            rejected.push((place, again.ok_or_else(|| unexpected(&value))?));
                        }
                        _ => has_served = true,
                    }
                    answers[place] = Some(Answer { value, context: context.clone() });
                }
                // A server that has rejected everything may be a replica by now.
                Entry::Wait | Entry::Recount if !has_served => {}
                Entry::Wait => primary.check_wait(&value, needed)?,
                Entry::Recount => primary.check_recount(value, needed)?,
            }
        }
        Ok(rejected)
    }

    /// How to send a request again, if the error says that it did not run and where it could.
    fn redirect(
        &self,
        request: Request,
        error: &ServerError,
        from: &Node,
        layout: &StaleFlag,
    ) -> Option<Request> {
        match error.code() {
            "NOSCRIPT" => Some(Request { command: script::with_source(&request.command), ..request }),
            code @ ("MOVED" | "ASK") if self.clustered() => {
                let (host, port) = error.details()?.split_once(' ')?.1.rsplit_once(':')?;
                let to = self.node(&named_by(from, host, port.parse().ok()?));
                let asking = code == "ASK";
                if !asking {
                    layout.mark();
                }
                Some(Request { redirect: Some(Redirect { to, asking }), ..request })
            }
            "TRYAGAIN" => Some(Request { redirect: None, ..request }),
            "READONLY" | "MASTERDOWN" => {
                // The sentinels, or the host's name, lead to the new primary.
                from.discard();
                layout.mark();
                Some(Request { redirect: None, ..request })
            }
            // The database was sharded after the store had opened. This batch fails, and the next is split.
            code if code == "CROSSSLOT" || error.details().is_some_and(|text| text.contains("CROSSSLOT")) => {
                self.require_single_slot();
                None
            }
            _ => None,
        }
    }
}

enum Failure {
    Unsent(StoreError),
    Sent(StoreError),
}

impl NodeBatch {
    fn new(primary: Arc<Primary>, purpose: Purpose, capacity: usize) -> Self {
        let (pipeline, entries) = (Pipeline::with_capacity(capacity + 2), Vec::with_capacity(capacity + 2));
        let mut batch = Self { primary, pipeline, entries, needed: 0 };
        if let Purpose::Store { .. } = purpose {
            batch.push(Entry::Time, cmd("TIME"));
        }
        batch
    }

    fn add(&mut self, place: usize, Request { command, slot, redirect }: Request) {
        if redirect.as_ref().is_some_and(|redirect| redirect.asking) {
            self.push(Entry::Asking, cmd("ASKING"));
        }
        self.push(Entry::Request { place, slot, redirect }, command);
    }

    /// Ends the pipeline with the commands that show whether the replicas have its writes.
    async fn ask_for_confirmation(
        &mut self,
        to: &mut Connection<'_>,
        servers: &Servers,
        channel: Channel,
    ) -> Result<(), StoreError> {
        self.needed = self.primary.prepare(to, servers.options()).await?;
        if let Some(recount) = self.primary.recount() {
            self.push(Entry::Recount, recount);
        }
        if self.needed > 0 {
            self.push(Entry::Wait, Primary::wait(self.needed, channel));
        }
        Ok(())
    }

    fn push(&mut self, entry: Entry, command: Cmd) {
        self.entries.push(entry);
        self.pipeline.add_command(command);
    }
}

fn read_time(reply: &Value) -> Result<Timestamp, StoreError> {
    let (seconds, micros): (i64, i64) = parse_reply(reply)?;
    Ok(Timestamp(seconds.saturating_mul(1000).saturating_add(micros / 1000)))
}
