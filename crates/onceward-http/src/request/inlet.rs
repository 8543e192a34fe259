//! Reading a guarded request's body, within bounds on its size and its pace.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Version, header};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use onceward::BoxError;
use tokio::time::{Instant, timeout_at};

use super::body::Buffered;
use super::{Media, RequestBody, off_thread};
use crate::budget::{Buffer, Charge};
use crate::compression::{Undecoded, codings, decode_all};
use crate::grpc::{Message, Method, Progress};
use crate::guard::{Guard, Route};
use crate::headers::content_length;
use crate::response::Whole;
use crate::{Code, Problem};

/// A sender may pause this long, and after as long must have kept up [`SLOWEST_BYTES_PER_SECOND`].
const SENDER_PATIENCE: Duration = Duration::from_secs(20);
const SLOWEST_BYTES_PER_SECOND: usize = 8 << 10;
/// A unary gRPC call sends its message and its end together. One that pauses this long around it is a stream.
const UNARY_PATIENCE: Duration = Duration::from_secs(3);
/// A refusal waits this long for each further piece of the body, and [`LONGEST_DISCARD`] in all.
const DISCARD_PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_DISCARD: Duration = Duration::from_secs(3);

const SNIFFED_BYTES: usize = 256;

pub(super) struct Inlet<B> {
    body: B,
    /// What was read to see what kind of body it is.
    start: Whole,
    /// When reading began.
    since: Option<Instant>,
    /// It has ended, broken or stalled.
    is_over: bool,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Inlet<B> {
    pub(super) fn new(body: B) -> Self {
        Self { body, start: Whole { data: Bytes::new(), trailers: None }, since: None, is_over: false }
    }

    pub(super) fn into_unread(self) -> RequestBody<B> {
        RequestBody::after(self.start, self.body)
    }

    /// Whether the body looks as if it had fields, whatever its type says. Any other may stream past with no limit.
    pub(super) async fn may_have_fields(&mut self, route: &Route) -> Result<bool, Problem> {
        while self.start.data.len() < SNIFFED_BYTES
            && self.start.trailers.is_none()
            && !self.body.is_end_stream()
        {
            match self.next(SENDER_PATIENCE.min(route.settings().timeout), SENDER_PATIENCE).await {
                Ok(Some(frame)) => match frame.into_data() {
                    Ok(chunk) => self.start.data = [&self.start.data[..], &chunk].concat().into(),
                    Err(frame) => self.start.trailers = frame.into_trailers().ok().map(Box::new),
                },
                Ok(None) => return Ok(true),
                Err(Stop::Broken(error)) => return Err(broken(error)),
                Err(Stop::Late) => return Err(too_slow()),
            }
        }
        Ok(Media::sniff(&self.start.data).has_fields())
    }

    pub(super) async fn read(
        &mut self,
        guard: &Guard,
        route: &Route,
        head: &Parts,
    ) -> Result<Buffered, Problem> {
        let (limit, method) = (route.settings().request_limit, guard.method_of(route, head));
        let rest = self.body.size_hint().exact();
        let announced =
            rest.map(|rest| rest + self.start.data.len() as u64).or_else(|| content_length(&head.headers));
        if announced.is_some_and(|length| length > limit as u64) {
            return Err(Problem::too_large(limit));
        }
        // A request with no body is charged nothing, and its response will be.
        if guard.budget.is_exceeded() {
            return Err(Problem::over_budget());
        }
        let mut buffer = Buffer::new(&guard.budget, announced.map_or(limit, |length| length as usize));
        let mut trailers = None;
        while !self.start.is_end() || !(self.is_over || self.body.is_end_stream()) {
            let may_be_stream = method.is_some_and(Method::may_stream)
                && Progress::of(buffer.as_slice()) != Progress::PartOfMessage;
            let pause = if may_be_stream { UNARY_PATIENCE } else { SENDER_PATIENCE };
            let earned = Duration::from_secs((buffer.len() / SLOWEST_BYTES_PER_SECOND) as u64);
            let next = match self.start.next_frame() {
                None => self.next(pause.min(route.settings().timeout), SENDER_PATIENCE + earned).await,
                read => Ok(read),
            };
            let frame = match next {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(Stop::Broken(error)) => return Err(broken(error)),
                Err(Stop::Late) if may_be_stream => return Err(Method::unended()),
                Err(Stop::Late) => return Err(too_slow()),
            };
            match frame.into_data() {
                Ok(chunk) if buffer.len() + chunk.len() > limit => return Err(Problem::too_large(limit)),
                Ok(chunk) => buffer.push(chunk).then_some(()).ok_or_else(Problem::over_budget)?,
                Err(frame) => trailers = frame.into_trailers().ok().map(Box::new),
            }
            if method.is_some() && Progress::of(buffer.as_slice()) == Progress::More {
                return Err(Method::second_message());
            }
        }
        // Not every server or middleware reports a body that was cut short as an error.
        if announced.is_some_and(|length| length > buffer.len() as u64) {
            return Err(broken("it is shorter than its Content-Length"));
        }
        let (bytes, charge) = buffer.finish();
        let message = match method {
            Some(method) => {
                Some(Arc::new(Box::pin(Message::open(guard, route, method, head, bytes.clone())).await?))
            }
            None => None,
        };
        let decoded = match codings(&head.headers) {
            codings if codings.is_empty() || message.is_some() => None,
            codings => Box::pin(decode(guard, codings, bytes.clone(), limit)).await?,
        };
        Ok(Buffered { bytes, decoded, message, trailers, charge })
    }

    /// Drops the rest of a refused body. An HTTP/1 server would close the connection on it, and a client that reads
    /// only after it has sent everything would see a broken pipe in place of the refusal.
    pub(super) async fn discard(mut self, head: &Parts) {
        let awaits_continue = self.since.is_none() && head.headers.contains_key(header::EXPECT);
        if head.version >= Version::HTTP_2 || awaits_continue {
            return;
        }
        let since = *self.since.insert(Instant::now());
        while !self.is_over && !self.body.is_end_stream() && since.elapsed() < LONGEST_DISCARD {
            let _ = self.next(DISCARD_PATIENCE, LONGEST_DISCARD).await;
        }
    }

    /// The next frame, if it comes within `pause` from now and within `in_all` from the start of reading.
    async fn next(&mut self, pause: Duration, in_all: Duration) -> Result<Option<Frame<Bytes>>, Stop> {
        let now = Instant::now();
        let deadline = (now + pause).min(*self.since.get_or_insert(now) + in_all);
        let frame = match timeout_at(deadline, self.body.frame()).await {
            Ok(frame) => frame.transpose().map_err(|error| Stop::Broken(error.into())),
            Err(_) => Err(Stop::Late),
        };
        self.is_over = !matches!(frame, Ok(Some(_)));
        frame
    }
}

enum Stop {
    Late,
    Broken(BoxError),
}

/// A body that can't be decompressed counts by its bytes, and the application has the last word on it.
async fn decode(
    guard: &Guard,
    codings: Vec<Vec<u8>>,
    body: Bytes,
    limit: usize,
) -> Result<Option<Bytes>, Problem> {
    match off_thread(move || decode_all(&codings, &body, limit)).await {
        Ok(content) => Charge::cover(&guard.budget, content).map(Some),
        Err(Undecoded::TooLarge) => Err(Problem::too_large(limit)),
        Err(Undecoded::UnknownCoding | Undecoded::Corrupt(_)) => Ok(None),
    }
}

fn too_slow() -> Problem {
    Problem::new(Code::RequestTimeout, "the request's body came too slowly; nothing ran")
}

fn broken(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BodyInvalid, format!("the request's body could not be read ({cause}); nothing ran"))
}
