//! Records a response under a lease, on its way to the first caller.

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use onceward::raw::{Ending, LeasedWith, ResultBudget, Stored};
use tokio::time::timeout;

use super::body::ResponseBody;
use super::recording::{BodyEvent, Recording};
use super::stored::{note, status_of};
use super::stream::ResponseStream;
use crate::protocol::Endpoint;
use crate::wire::{ByteBody, Charge, ResponseBudget, SMALL_BODY};

pub(crate) enum Recorded<'a, B> {
    /// The body was ready at once, so the response leaves only after its ending is written.
    Full(Ending, Response<ResponseBody<B>>),
    /// The response leaves now, and its body follows as the stream runs.
    Streaming(Response<ResponseBody<B>>, Box<ResponseStream<'a, B>>),
}

/// The leased mode, with the record counted against the budget until the store has it.
pub(crate) fn leased_mode(budget: &ResponseBudget) -> LeasedWith {
    let record = PendingRecord { has_room: budget.has_room(), charge: budget.charge(), status: None };
    LeasedWith(Box::new(record))
}

struct PendingRecord {
    has_room: bool,
    charge: Charge,
    status: Option<u16>,
}

impl ResultBudget for PendingRecord {
    fn has_room(&self) -> bool {
        self.has_room
    }

    fn charge(&mut self, result: &Stored) {
        self.charge.raise_to(result.bytes().len());
        self.status = status_of(result);
    }

    fn note(&self) -> Bytes {
        self.status.map(note).unwrap_or_default()
    }
}

pub(crate) async fn record<'a, B: ByteBody>(
    endpoint: Endpoint<'a>,
    budget: &ResponseBudget,
    response: Response<B>,
) -> Recorded<'a, B> {
    let (mut head, mut body) = response.into_parts();
    let mut recording = Recording::start(endpoint, budget.charge(), &mut head, &body);
    // With no body to delay, the head itself is the end of the response.
    let is_head_only = recording.looks_complete();
    let unfinished = loop {
        let event = if is_head_only {
            let late = |_| BodyEvent::Broken("the body did not end".into());
            let next = timeout(endpoint.route.settings().timeout, recording.next(&mut body));
            Some(next.await.unwrap_or_else(late))
        } else {
            recording.next(&mut body).now_or_never()
        };
        match event {
            Some(BodyEvent::Data(data)) if recording.received <= SMALL_BODY as u64 => {
                recording.push(data);
            }
            Some(BodyEvent::End) => {
                let (ending, body) = recording.finish();
                return Recorded::Full(ending, Response::from_parts(head, body.into()));
            }
            Some(BodyEvent::Broken(_)) if is_head_only => {
                let response = Response::from_parts(head, ResponseBody::default());
                return Recorded::Full(recording.broken(), response);
            }
            unfinished => break unfinished,
        }
    };
    let (stream, receiver) = ResponseStream::new(budget.clone(), recording, body, unfinished);
    Recorded::Streaming(Response::from_parts(head, ResponseBody::streamed(receiver)), Box::new(stream))
}
