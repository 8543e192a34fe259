//! A guarded request's body: read within bounds, and handed on.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::request::Parts;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use onceward::BoxError;
use tokio::time::{Instant, timeout_at};

use crate::budget::{Buffer, Charge};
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

/// The body that the service inside the layer gets: buffered if the request is guarded, and otherwise as it came.
#[derive(Debug)]
pub struct RequestBody<B>(Kind<B>);

#[derive(Debug)]
enum Kind<B> {
    Streamed(B),
    Whole(Whole),
}

impl<B> RequestBody<B> {
    pub(crate) fn streamed(body: B) -> Self {
        Self(Kind::Streamed(body))
    }

    /// Whether the layer has read it all, so that its length is known.
    pub fn is_buffered(&self) -> bool {
        matches!(self.0, Kind::Whole(_))
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match &mut self.get_mut().0 {
            Kind::Streamed(body) => Pin::new(body).poll_frame(context),
            Kind::Whole(whole) => Poll::Ready(whole.next_frame().map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Streamed(body) => body.is_end_stream(),
            Kind::Whole(whole) => whole.is_end(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Streamed(body) => body.size_hint(),
            Kind::Whole(whole) => SizeHint::with_exact(whole.data.len() as u64),
        }
    }
}

pub(super) struct Buffered {
    pub(super) bytes: Bytes,
    /// What is in those bytes, in a gRPC call.
    pub(super) message: Option<Arc<Message>>,
    trailers: Option<Box<HeaderMap>>,
    charge: Charge,
}

impl Buffered {
    /// What the application reads: the body, or a gRPC call's message.
    pub(super) fn content(&self) -> &Bytes {
        self.message.as_ref().map_or(&self.bytes, |message| &message.content)
    }

    /// The body, and its charge for the caller to hold while the handler runs.
    pub(super) fn into_body<B>(self) -> (RequestBody<B>, Charge) {
        (RequestBody(Kind::Whole(Whole { data: self.bytes, trailers: self.trailers })), self.charge)
    }

    pub(super) fn into_charged_body<B>(self) -> RequestBody<B> {
        RequestBody(Kind::Whole(Whole { data: self.charge.attach(self.bytes), trailers: self.trailers }))
    }
}

pub(super) async fn read<B>(
    guard: &Guard,
    route: &Route,
    head: &Parts,
    body: &mut B,
) -> Result<Buffered, Problem>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let (limit, method) = (route.settings().request_limit, guard.method_of(route, head));
    let announced = body.size_hint().exact().or_else(|| content_length(&head.headers));
    if announced.is_some_and(|length| length > limit as u64) {
        return Err(Problem::too_large(limit));
    }
    let mut buffer = Buffer::new(&guard.budget, announced.map_or(limit, |length| length as usize));
    let (mut trailers, mut pace) = (None, Pace::new(route));
    while !body.is_end_stream() {
        let must_go_on =
            method.is_some_and(Method::may_stream) && Progress::of(buffer.as_slice()) != Progress::InMessage;
        let Some(frame) = pace.next(body, buffer.len(), must_go_on).await? else { break };
        match frame.into_data() {
            Ok(chunk) if buffer.len() + chunk.len() > limit => return Err(Problem::too_large(limit)),
            Ok(chunk) => buffer.push(chunk).then_some(()).ok_or_else(Problem::over_budget)?,
            Err(frame) => trailers = frame.into_trailers().ok().map(Box::new),
        }
        if method.is_some() && Progress::of(buffer.as_slice()) == Progress::SecondMessage {
            return Err(Method::second_message());
        }
    }
    // hyper shows an HTTP/2 stream that was reset without an error as a body that ended.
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
    Ok(Buffered { bytes, message, trailers, charge })
}

fn broken(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BodyInvalid, format!("the request's body could not be read ({cause}); nothing ran"))
}

/// Gives up on a sender that is too slow.
struct Pace {
    patience: Duration,
    first_wait: Option<Instant>,
}

impl Pace {
    fn new(route: &Route) -> Self {
        Self { patience: SENDER_PATIENCE.min(route.settings().timeout), first_wait: None }
    }

    async fn next<B>(
        &mut self,
        body: &mut B,
        received: usize,
        must_go_on: bool,
    ) -> Result<Option<Frame<Bytes>>, Problem>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
    {
        let now = Instant::now();
        let earned = Duration::from_secs((received / SLOWEST_BYTES_PER_SECOND) as u64);
        let deadline =
            (now + self.patience).min(*self.first_wait.get_or_insert(now) + SENDER_PATIENCE + earned);
        let deadline = if must_go_on { deadline.min(now + UNARY_PATIENCE) } else { deadline };
        match timeout_at(deadline, body.frame()).await {
            Ok(frame) => frame.transpose().map_err(|error| broken(error.into())),
            Err(_) if must_go_on => Err(Method::unended()),
            Err(_) => {
                Err(Problem::new(Code::RequestTimeout, "the request's body came too slowly; nothing ran"))
            }
        }
    }
}
