//! Reads a guarded request's body, with limits on its size and on how slowly it may come.

use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Version, header};
use http_body::Frame;
use http_body_util::BodyExt;
use onceward::policy::Code;
use tokio::time::{Instant, timeout_at};

use crate::protocol::{ChunkTimeout, Endpoint};
use crate::wire::{Buffer, ByteBody, Charge, FullBody, Media, Payload, Problem, RequestBody, content_length};

/// A sender may pause this long, and after as long must have kept up [`MIN_BYTES_PER_SECOND`].
const READ_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_BYTES_PER_SECOND: usize = 8 << 10;
/// A refusal waits this long for each further chunk of the body, and [`MAX_DISCARD_TIME`] in all.
const DISCARD_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_DISCARD_TIME: Duration = Duration::from_secs(3);

const SNIFFED_BYTES: usize = 256;

const USUAL_TIMEOUT: ChunkTimeout = ChunkTimeout {
    timeout: READ_TIMEOUT,
    problem: || Problem::new(Code::RequestTimeout, "the request's body came too slowly; nothing ran"),
};

pub(crate) struct BufferedBody {
    pub(crate) payload: Payload,
    pub(crate) trailers: Option<Box<HeaderMap>>,
    pub(crate) charge: Charge,
}

pub(crate) struct BodyReader<'a, B> {
    endpoint: Endpoint<'a>,
    body: B,
    /// What was read to see what kind of body it is.
    sniffed: FullBody,
    started_at: Option<Instant>,
    /// Whether the body has ended, failed or stalled.
    is_over: bool,
}

impl<'a, B: ByteBody> BodyReader<'a, B> {
    pub(crate) fn new(endpoint: Endpoint<'a>, body: B) -> Self {
        Self { endpoint, body, sniffed: FullBody::default(), started_at: None, is_over: false }
    }

    /// The body for a handler that runs unguarded. `buffered` is the result of [`read`](Self::read), if that was called.
    pub(crate) fn into_body(self, buffered: Option<BufferedBody>) -> RequestBody<B> {
        match buffered {
            Some(body) => RequestBody::full(body.charge.attach(body.payload.bytes), body.trailers),
            None => RequestBody { read: self.sniffed, rest: Some(self.body) },
        }
    }

    /// Whether the body looks like JSON or a form, whatever its type says. Any other may stream past with no limit.
    pub(crate) async fn looks_structured(&mut self) -> Result<bool, Problem> {
        while self.sniffed.data.len() < SNIFFED_BYTES
            && self.sniffed.trailers.is_none()
            && !self.body.is_end_stream()
        {
            let Some(frame) = self.next(USUAL_TIMEOUT, READ_TIMEOUT).await? else { return Ok(true) };
            match frame.into_data() {
                Ok(chunk) => self.sniffed.data = [&self.sniffed.data[..], &chunk].concat().into(),
                Err(frame) => self.sniffed.trailers = frame.into_trailers().ok().map(Box::new),
            }
        }
        Ok(Media::sniff(&self.sniffed.data) != Media::Other)
    }

    pub(crate) async fn read(&mut self, head: &Parts) -> Result<BufferedBody, Problem> {
        let Endpoint { route, protocol, budget } = self.endpoint;
        let (limit, rest) = (route.settings().request_limit, self.body.size_hint().exact());
        let announced =
            rest.map(|rest| rest + self.sniffed.data.len() as u64).or_else(|| content_length(&head.headers));
        if announced.is_some_and(|length| length > limit as u64) {
            return Err(Problem::too_large(limit));
        }
        // A request with no body is charged nothing, and its response will be.
        if budget.is_exceeded() {
            return Err(Problem::over_budget());
        }
        let mut buffer = Buffer::new(Charge::new(budget), announced.map_or(limit, |length| length as usize));
        let mut trailers = None;
        loop {
            let timeout = protocol.check_partial_body(buffer.as_slice())?.unwrap_or(USUAL_TIMEOUT);
            let earned = Duration::from_secs((buffer.len() / MIN_BYTES_PER_SECOND) as u64);
            let frame = match self.sniffed.next_frame() {
                None if !self.is_over && !self.body.is_end_stream() => {
                    self.next(timeout, READ_TIMEOUT + earned).await?
                }
                frame => frame,
            };
            match frame.map(Frame::into_data) {
                Some(Ok(chunk)) if buffer.len() + chunk.len() > limit => {
                    return Err(Problem::too_large(limit));
                }
                Some(Ok(chunk)) => buffer.push(chunk).then_some(()).ok_or_else(Problem::over_budget)?,
                Some(Err(frame)) => trailers = frame.into_trailers().ok().map(Box::new),
                None => break,
            }
        }
        // Not every server or middleware reports a body that was cut short as an error.
        if announced.is_some_and(|length| length > buffer.len() as u64) {
            return Err(broken("it is shorter than its Content-Length"));
        }
        let (bytes, charge) = buffer.finish();
        Ok(BufferedBody {
            payload: protocol.decode(self.endpoint, head, bytes).run().await?,
            trailers,
            charge,
        })
    }

    /// Drops the rest of a refused body. An HTTP/1 server would close the connection on it, and a client that reads
    /// only after it has sent everything would see a broken pipe in place of the refusal.
    pub(crate) async fn discard(mut self, head: &Parts) {
        let awaits_continue = self.started_at.is_none() && head.headers.contains_key(header::EXPECT);
        if head.version >= Version::HTTP_2 || awaits_continue || self.is_over {
            return;
        }
        let end = Instant::now() + MAX_DISCARD_TIME;
        while !self.body.is_end_stream() && Instant::now() < end {
            let deadline = end.min(Instant::now() + DISCARD_TIMEOUT);
            let Ok(Some(Ok(_))) = timeout_at(deadline, self.body.frame()).await else { return };
        }
    }

    /// The next frame, if it comes within its own timeout and within `total` from the start of reading.
    async fn next(&mut self, chunk: ChunkTimeout, total: Duration) -> Result<Option<Frame<Bytes>>, Problem> {
        let (now, pause) = (Instant::now(), chunk.timeout.min(self.endpoint.route.settings().timeout));
        let deadline = (now + pause).min(*self.started_at.get_or_insert(now) + total);
        let frame = match timeout_at(deadline, self.body.frame()).await {
            Ok(frame) => frame.transpose().map_err(|error| broken(error.into())),
            Err(_) => Err((chunk.problem)()),
        };
        self.is_over = !matches!(frame, Ok(Some(_)));
        frame
    }
}

fn broken(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BodyInvalid, format!("the request's body could not be read ({cause}); nothing ran"))
}
