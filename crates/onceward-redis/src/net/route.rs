//! Sends commands to the servers that hold their keys, one pipeline to each.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use onceward::Timestamp;
use onceward::store::StoreError;
use redis::{Cmd, Pipeline, ServerError, Value, cmd};

use super::discover::named_by;
use super::renewable::{OnFailure, Staleness};
use super::servers::SLOTS;
use super::{Lane, Link, Purpose, Servers, unexpected};
use crate::key::Key;
use crate::script;

/// How often a command that was turned away is sent in all.
const ROUNDS: u32 = 8;

/// A command, and where it goes.
pub(crate) struct Request {
    command: Cmd,
    slot: u16,
    redirect: Option<Redirect>,
}

#[derive(Clone)]
struct Redirect {
    to: Arc<Link>,
    /// The slot is on its way there, so the server takes the command only after `ASKING`.
    asking: bool,
}

pub(crate) struct Answer {
    /// The reply. It is an error only if that concerns this command alone: `OOM` or `WRONGTYPE`.
    pub(crate) value: Value,
    /// The server's time just before. It is not read for a cache.
    pub(crate) time: Timestamp,
}

/// The part of a round that goes to one server.
struct Parcel {
    link: Arc<Link>,
    pipeline: Pipeline,
    /// What each command of the pipeline is for.
    entries: Vec<Entry>,
}

enum Entry {
    Time,
    Asking,
    Request { place: usize, slot: u16, redirect: Option<Redirect> },
}

impl Servers {
    /// In a cluster, `key` must be the command's only key.
    pub(crate) fn request(&self, key: &Key, command: Cmd) -> Request {
        let slot = || crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        Request { command, slot: if self.clustered() { slot() } else { 0 }, redirect: None }
    }

    /// Gives an answer for each request, in order. A command is sent again only if a server has turned it away.
    pub(crate) async fn run(
        self: &Arc<Self>,
        requests: Vec<Request>,
        lane: Lane,
    ) -> Result<Vec<Answer>, StoreError> {
        let mut answers: Vec<_> =
            requests.iter().map(|_| Answer { value: Value::Nil, time: Timestamp(0) }).collect();
        let mut pending: Vec<_> = requests.into_iter().enumerate().collect();
        for round in 0..ROUNDS {
            if pending.is_empty() {
                break;
            }
            if round > 2 {
                // Nodes that send a command to and fro need a moment to agree.
                tokio::time::sleep(Duration::from_millis(10) * round).await;
            }
            pending = match self.round(pending, lane, &mut answers).await {
                Ok(turned_away) => turned_away,
                Err(Failure::Unsent(error)) if round == 0 => return Err(StoreError::not_applied(error)),
                Err(Failure::Unsent(error) | Failure::Sent(error)) => {
                    return Err(StoreError::uncertain(error));
                }
            };
        }
        pending.first().map_or(Ok(()), |(place, _)| Err(unexpected(&answers[*place].value)))?;
        Ok(answers)
    }

    /// Sends each request once, and gives back those that were turned away.
    async fn round(
        self: &Arc<Self>,
        requests: Vec<(usize, Request)>,
        lane: Lane,
        answers: &mut [Answer],
    ) -> Result<Vec<(usize, Request)>, Failure> {
        let (layout, staleness) = self.known_layout().await.map_err(Failure::Unsent)?;
        // A server that fails or stays silent may have been replaced.
        let guard = OnFailure::new(|| _ = staleness.mark());
        let mut parcels = Vec::<Parcel>::new();
        let share = requests.len() / layout.primaries.len() + 1;
        for (place, request) in requests {
            let link =
                request.redirect.as_ref().map_or_else(|| layout.owner(request.slot), |moved| &moved.to);
            let index =
                parcels.iter().position(|parcel| Arc::ptr_eq(&parcel.link, link)).unwrap_or_else(|| {
                    parcels.push(Parcel::new(Arc::clone(link), self.purpose, share));
                    parcels.len() - 1
                });
            parcels[index].add(place, request);
        }

        // Nothing is sent until every server is reached, so that a server that is down leaves no doubt.
        let connecting = parcels.iter().map(|parcel| parcel.link.connect(lane));
        let connections = try_join_all(connecting).await.map_err(Failure::Unsent)?;
        let sending = connections.into_iter().zip(&parcels).map(|(to, parcel)| to.send(&parcel.pipeline));
        let replies = try_join_all(sending).await.map_err(Failure::Sent)?;

        let mut turned_away = Vec::new();
        for (Parcel { link, pipeline, entries }, replies) in parcels.into_iter().zip(replies) {
            let mut time = Timestamp(0);
            for ((entry, command), value) in entries.into_iter().zip(pipeline.cmd_iter()).zip(replies) {
                match (entry, &value) {
                    (Entry::Time, _) => time = read_time(&value).map_err(Failure::Sent)?,
                    (Entry::Asking, Value::Okay) => {}
                    (Entry::Asking, _) => return Err(Failure::Sent(unexpected(&value))),
                    (Entry::Request { place, slot, redirect }, _) => {
                        if let Value::ServerError(error) = &value
                            && !matches!(error.code(), "OOM" | "WRONGTYPE")
                        {
                            let request = Request { command: command.clone(), slot, redirect };
                            let again = self.redirect(request, error, &link, &staleness);
                            turned_away
                                .push((place, again.ok_or_else(|| Failure::Sent(unexpected(&value)))?));
                        }
                        answers[place] = Answer { value, time };
                    }
                }
            }
        }
        guard.defuse();
        Ok(turned_away)
    }

    /// How to send a request again, if the error says that it did not run and where it could.
    fn redirect(
        &self,
        request: Request,
        error: &ServerError,
        from: &Link,
        layout: &Staleness,
    ) -> Option<Request> {
        match error.code() {
            "NOSCRIPT" => Some(Request { command: script::with_source(&request.command), ..request }),
            code @ ("MOVED" | "ASK") if self.clustered() => {
                let (host, port) = error.details()?.split_once(' ')?.1.rsplit_once(':')?;
                let to = self.link(&named_by(from, host, port.parse().ok()?));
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
            _ => None,
        }
    }
}

enum Failure {
    Unsent(StoreError),
    Sent(StoreError),
}

impl Parcel {
    fn new(link: Arc<Link>, purpose: Purpose, capacity: usize) -> Self {
        let mut parcel =
            Self { link, pipeline: Pipeline::with_capacity(capacity), entries: Vec::with_capacity(capacity) };
        if let Purpose::Store(_) = purpose {
            parcel.push(Entry::Time, cmd("TIME"));
        }
        parcel
    }

    fn add(&mut self, place: usize, Request { command, slot, redirect }: Request) {
        if redirect.as_ref().is_some_and(|redirect| redirect.asking) {
            self.push(Entry::Asking, cmd("ASKING"));
        }
        self.push(Entry::Request { place, slot, redirect }, command);
    }

    fn push(&mut self, entry: Entry, command: Cmd) {
        self.entries.push(entry);
        self.pipeline.add_command(command);
    }
}

fn read_time(reply: &Value) -> Result<Timestamp, StoreError> {
    let (seconds, micros): (i64, i64) = redis::from_redis_value_ref(reply).map_err(|_| unexpected(reply))?;
    Ok(Timestamp(seconds.saturating_mul(1000).saturating_add(micros / 1000)))
}
