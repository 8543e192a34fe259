//! A response that flows to the first caller as it comes, and is recorded on the way.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use onceward::raw::Ending;
use onceward::{Attempt, BoxError, Operation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Piece, Recording};
use crate::budget::{Account, Charge, SMALL_BODY};
use crate::guard::Route;

/// What a queued chunk costs beyond its bytes, so that empty ones are bounded too.
const CHUNK_OVERHEAD: usize = 64;
/// How long a body that trickles on, such as events with a heartbeat, is recorded after its client has left.
const LONGEST_WITHOUT_CLIENT: Duration = Duration::from_secs(600);
/// A short `timeout` is meant for the handler, and must not cut off a client that pauses.
const LEAST_READER_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
enum Message {
    /// With the room that it takes in the client's queue, and in the budget.
    Data(Bytes, Option<OwnedSemaphorePermit>, Charge),
    Trailers(Box<HeaderMap>),
    End,
    Broken(BoxError),
}

/// Reads the handler's body to its end, whatever the client does, and holds that end back as a [`Tail`].
pub(crate) struct Stream<B> {
    operation: Operation,
    /// How long the body may be silent before the key is unknown.
    stall_timeout: Option<Duration>,
    recording: Recording,
    body: B,
    /// A piece that was read before the stream was made.
    ahead: Option<Piece>,
    client: Client,
}

/// The end of a stream, which its client may see only once the key's ending is recorded.
pub(crate) struct Tail {
    client: Client,
    /// The last data and the trailers, or why the body broke.
    end: Result<(Bytes, Option<Box<HeaderMap>>), BoxError>,
}

struct Client {
    /// Gone when the client is.
    queue: Option<mpsc::UnboundedSender<Message>>,
    room: Arc<Semaphore>,
    window: usize,
    account: Account,
    patience: Duration,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Stream<B> {
    pub(super) fn new(
        route: &Route,
        account: Account,
        recording: Recording,
        body: B,
        ahead: Option<Piece>,
    ) -> (Self, Outlet) {
        let (operation, stall_timeout) = (route.operation.clone(), route.handler_timeout);
        let (queue, messages) = mpsc::unbounded_channel();
        // A response that can be stored never waits for its client.
        let window = operation.settings().response_limit + SMALL_BODY;
        let room = Arc::new(Semaphore::new(window));
        let patience = operation.settings().timeout.max(LEAST_READER_PATIENCE);
        let client = Client { queue: Some(queue), room, window, account, patience };
        (
            Self { operation, stall_timeout, recording, body, ahead, client },
            Outlet { messages, failure: None, ended: false },
        )
    }

    pub(crate) async fn run(mut self, attempt: Attempt) -> (Ending, Tail) {
        let patience = self.operation.settings().timeout;
        let mut unsent = self.recording.so_far();
        let mut give_up_at: Option<Instant> = None;
        let outcome = loop {
            let is_needed = self.recording.will_be_stored(&self.operation);
            if !is_needed {
                self.recording.stop_buffering();
            }
            if !self.recording.looks_complete() {
                self.client.send(std::mem::take(&mut unsent), is_needed).await;
            }
            if self.client.is_gone() {
                give_up_at.get_or_insert_with(|| Instant::now() + patience.max(LONGEST_WITHOUT_CLIENT));
            }
            let piece = match self.ahead.take() {
                Some(piece) => piece,
                None => tokio::select! {
                    biased;
                    () = self.client.long_gone(patience, give_up_at) => {
                        Piece::Broken("the client has left, and the body did not end in time".into())
                    }
                    piece = self.recording.next(&mut self.body) => piece,
                    never = end_lease_after(self.stall_timeout, &attempt) => match never {},
                },
            };
            match piece {
                Piece::Data(data) => {
                    // Data past the announced length is nothing that a client would read.
                    if !self.recording.looks_complete() {
                        self.recording.push(data.clone());
                        unsent = data;
                    }
                    tokio::task::coop::consume_budget().await;
                }
                Piece::End => break Ok(()),
                Piece::Broken(error) => break Err(error),
            }
        };
        drop(self.body);
        match outcome {
            Ok(()) => {
                let (ending, whole, _charge) = self.recording.finish(&self.operation);
                (ending, Tail { client: self.client, end: Ok((unsent, whole.trailers)) })
            }
            Err(error) => (self.recording.broken(), Tail { client: self.client, end: Err(error) }),
        }
    }
}

/// The body is still read afterwards, and its result counts if it comes.
async fn end_lease_after(silence: Option<Duration>, attempt: &Attempt) -> Infallible {
    if let Some(silence) = silence {
        sleep(silence).await;
        attempt.end_lease().await;
    }
    pending().await
}

impl Tail {
    pub(crate) async fn send(mut self) {
        match self.end {
            Ok((data, trailers)) => {
                self.client.send(data, true).await;
                if let Some(trailers) = trailers {
                    self.client.tell(Message::Trailers(trailers));
                }
                self.client.tell(Message::End);
            }
            Err(error) => self.client.tell(Message::Broken(error)),
        }
    }
}

impl Client {
    fn is_gone(&self) -> bool {
        self.queue.as_ref().is_none_or(mpsc::UnboundedSender::is_closed)
    }

    /// Ends `patience` after the later of now and the client's leaving, or at `give_up_at` if that is sooner.
    async fn long_gone(&self, patience: Duration, give_up_at: Option<Instant>) {
        if let Some(at) = give_up_at {
            return sleep_until(at.min(Instant::now() + patience)).await;
        }
        if let Some(queue) = &self.queue {
            queue.closed().await;
        }
        sleep(patience).await;
    }

    /// Queues data when there is room. A client that takes nothing for too long is cut off.
    async fn send(&mut self, data: Bytes, may_run_ahead: bool) {
        if data.is_empty() || self.is_gone() {
            return;
        }
        let (size, mut charge) = (data.len() + CHUNK_OVERHEAD, self.account.charge());
        charge.raise_to(size);
        // Asking for the whole window holds the handler to its client's pace, one chunk at a time.
        let cost = if may_run_ahead || !self.account.budget().is_tight() {
            size.min(self.window)
        } else {
            self.window
        };
        loop {
            let free = self.room.available_permits();
            match timeout(self.patience, self.room.clone().acquire_many_owned(cost as u32)).await {
                Ok(room) => return self.tell(Message::Data(data, room.ok(), charge)),
                Err(_) if self.room.available_permits() > free => {}
                Err(_) => break,
            }
        }
        self.queue = None;
    }

    fn tell(&self, message: Message) {
        if let Some(queue) = &self.queue {
            let _ = queue.send(message);
        }
    }
}

/// The client's end of a [`Stream`].
#[derive(Debug)]
pub(super) struct Outlet {
    messages: mpsc::UnboundedReceiver<Message>,
    failure: Option<BoxError>,
    ended: bool,
}

impl Outlet {
    pub(super) fn poll_frame(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.ended {
            return Poll::Ready(self.failure.take().map(Err));
        }
        match ready!(self.messages.poll_recv(context)) {
            Some(Message::Data(data, _room, charge)) => {
                return Poll::Ready(Some(Ok(Frame::data(charge.attach(data)))));
            }
            Some(Message::Trailers(trailers)) => return Poll::Ready(Some(Ok(Frame::trailers(*trailers)))),
            Some(Message::End) => {}
            Some(Message::Broken(error)) => self.failure = Some(error),
            None => self.failure = Some("the response was cut off".into()),
        }
        self.ended = true;
        if self.failure.is_none() {
            return Poll::Ready(None);
        }
        // A server drops what it has not yet written when a body fails, so it gets a turn to write first.
        context.waker().wake_by_ref();
        Poll::Pending
    }
}
