//! Streams a response to the first caller while it is recorded.
//!
//! The handler's body is read into a bounded queue, whether or not the client is still there. Its end is queued only
//! after the store has the result, so a client that has seen the end can rely on a replay.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use onceward::raw::Ending;
use onceward::{Attempt, BoxError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::recording::{BodyEvent, Recording};
use crate::wire::{ByteBody, Charge, PollFrame, ResponseBudget, SMALL_BODY};

/// What a queued chunk costs beyond its bytes, so that empty ones are bounded too.
const CHUNK_OVERHEAD: usize = 64;
/// How long a body that trickles on, such as events with a heartbeat, is recorded after its client has left.
const MAX_TIME_WITHOUT_CLIENT: Duration = Duration::from_secs(600);
/// A short `timeout` is meant for the handler, and must not cut off a client that pauses.
const MIN_SEND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
enum Queued {
    /// Data, with the room that it takes in the client's queue and in the budget.
    Data(Bytes, Option<OwnedSemaphorePermit>, Charge),
    /// The trailers if there are any, or why the body broke.
    End(Result<Option<Box<HeaderMap>>, BoxError>),
}

/// Reads the handler's body to its end, whatever the client does, and keeps that end back as a [`StreamEnd`].
pub(crate) struct ResponseStream<'a, B> {
    recording: Recording<'a>,
    body: B,
    /// An event that was read before the stream was made.
    ahead: Option<BodyEvent>,
    client: Client,
}

/// The end of a stream, which its client may see only once the key's ending is recorded.
pub(crate) struct StreamEnd {
    client: Client,
    last_data: Bytes,
    end: Result<Option<Box<HeaderMap>>, BoxError>,
}

struct Client {
    /// It is `None` once the client has been cut off.
    queue: Option<mpsc::UnboundedSender<Queued>>,
    room: Arc<Semaphore>,
    window: usize,
    budget: ResponseBudget,
    send_timeout: Duration,
}

impl<'a, B: ByteBody> ResponseStream<'a, B> {
    pub(super) fn new(
        budget: ResponseBudget,
        recording: Recording<'a>,
        body: B,
        ahead: Option<BodyEvent>,
    ) -> (Self, StreamReceiver) {
        let (settings, (queue, messages)) = (recording.endpoint.route.settings(), mpsc::unbounded_channel());
        // A response that can be stored never waits for its client.
        let window = settings.response_limit + SMALL_BODY;
        let room = Arc::new(Semaphore::new(window));
        let send_timeout = settings.timeout.max(MIN_SEND_TIMEOUT);
        let client = Client { queue: Some(queue), room, window, budget, send_timeout };
        (Self { recording, body, ahead, client }, StreamReceiver { messages, failure: None, ended: false })
    }

    pub(crate) async fn run(mut self, attempt: Attempt) -> (Ending, StreamEnd) {
        let route = self.recording.endpoint.route;
        let idle_timeout = route.settings().timeout;
        let mut unsent = self.recording.so_far();
        let mut give_up_at: Option<Instant> = None;
        let outcome = loop {
            let is_needed = self.recording.will_be_stored();
            if !is_needed {
                self.recording.stop_buffering();
            }
            if !self.recording.looks_complete() {
                self.client.send(std::mem::take(&mut unsent), is_needed).await;
            }
            if self.client.is_gone() {
                give_up_at.get_or_insert_with(|| Instant::now() + idle_timeout.max(MAX_TIME_WITHOUT_CLIENT));
            }
            let event = match self.ahead.take() {
                Some(event) => event,
                None => tokio::select! {
                    biased;
                    () = self.client.abandoned(idle_timeout, give_up_at) => {
                        BodyEvent::Broken("the client has left, and the body did not end in time".into())
                    }
                    event = self.recording.next(&mut self.body) => event,
                    never = end_lease_after(route.handler_timeout, &attempt) => match never {},
                },
            };
            match event {
                BodyEvent::Data(data) => {
                    // Data past the announced length is nothing that a client would read.
                    if !self.recording.looks_complete() {
                        self.recording.push(data.clone());
                        unsent = data;
                    }
                    tokio::task::coop::consume_budget().await;
                }
                BodyEvent::End => break Ok(()),
                BodyEvent::Broken(error) => break Err(error),
            }
        };
        drop(self.body);
        let (ending, last_data, end) = match outcome {
            Ok(()) => {
                let (ending, body) = self.recording.finish();
                (ending, unsent, Ok(body.trailers))
            }
            Err(error) => (self.recording.broken(), Bytes::new(), Err(error)),
        };
        (ending, StreamEnd { client: self.client, last_data, end })
    }
}

/// Makes the key unknown if the body is idle this long. The body is still read, and its result counts if it comes.
async fn end_lease_after(idle: Option<Duration>, attempt: &Attempt) -> Infallible {
    if let Some(idle) = idle {
        sleep(idle).await;
        attempt.end_lease().await;
    }
    pending().await
}

impl StreamEnd {
    pub(crate) async fn send(mut self) {
        self.client.send(self.last_data, true).await;
        self.client.enqueue(Queued::End(self.end));
    }
}

impl Client {
    fn is_gone(&self) -> bool {
        self.queue.as_ref().is_none_or(mpsc::UnboundedSender::is_closed)
    }

    /// Ends `idle_timeout` after the later of now and the client's leaving, or at `give_up_at` if that is sooner.
    async fn abandoned(&self, idle_timeout: Duration, give_up_at: Option<Instant>) {
        if let Some(at) = give_up_at {
            return sleep_until(at.min(Instant::now() + idle_timeout)).await;
        }
        if let Some(queue) = &self.queue {
            queue.closed().await;
        }
        sleep(idle_timeout).await;
    }

    /// Queues data when there is room. A client that takes nothing for too long is cut off.
    async fn send(&mut self, data: Bytes, may_run_ahead: bool) {
        if data.is_empty() || self.is_gone() {
            return;
        }
        let (size, mut charge) = (data.len() + CHUNK_OVERHEAD, self.budget.charge());
        charge.raise_to(size);
        // Asking for the whole window slows the handler to its client's pace, one chunk at a time.
        let is_paced = !may_run_ahead && self.budget.total.is_tight();
        let cost = if is_paced { self.window } else { size.min(self.window) };
        loop {
            let free = self.room.available_permits();
            match timeout(self.send_timeout, self.room.clone().acquire_many_owned(cost as u32)).await {
                Ok(room) => return self.enqueue(Queued::Data(data, room.ok(), charge)),
                Err(_) if self.room.available_permits() > free => {}
                Err(_) => break,
            }
        }
        self.queue = None;
    }

    fn enqueue(&self, message: Queued) {
        if let Some(queue) = &self.queue {
            let _ = queue.send(message);
        }
    }
}

/// The client's end of a [`ResponseStream`].
#[derive(Debug)]
pub(super) struct StreamReceiver {
    messages: mpsc::UnboundedReceiver<Queued>,
    failure: Option<BoxError>,
    ended: bool,
}

impl StreamReceiver {
    pub(super) fn poll_frame(&mut self, context: &mut Context<'_>) -> PollFrame<BoxError> {
        if self.ended {
            return Poll::Ready(self.failure.take().map(Err));
        }
        let end = match ready!(self.messages.poll_recv(context)) {
            Some(Queued::Data(data, _room, charge)) => {
                return Poll::Ready(Some(Ok(Frame::data(charge.attach(data)))));
            }
            Some(Queued::End(end)) => end,
            None => Err("the response was cut off".into()),
        };
        self.ended = true;
        match end {
            Ok(trailers) => return Poll::Ready(trailers.map(|trailers| Ok(Frame::trailers(*trailers)))),
            Err(error) => self.failure = Some(error),
        }
        // A server drops what it has not yet written when a body fails, so it gets a turn to write first.
        context.waker().wake_by_ref();
        Poll::Pending
    }
}
