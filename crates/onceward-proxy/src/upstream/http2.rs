//! The HTTP/2 connections that requests to a server share. Another is opened when all are full, since a request
//! would otherwise wait behind streams that may never end.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use http::{Request, Response};
use hyper::client::conn::http2::{Builder, Connection, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::body::Source;
use super::dial::{Dialer, Io};
use super::silence::Silence;
use super::{CONNECTION_BUFFER, Failure, Outgoing, Protocol, UpstreamBody};

/// Finds a dead connection. gRPC servers hang up on clients that ping more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(6 * 60);
/// The connection's window holds that of every stream, so that a client which reads nothing stalls only itself.
const STREAM_WINDOW: u32 = 512 << 10;
const MOST_STREAMS: usize = 256;

/// A connection. Each open stream holds a reference, which is how they are counted.
pub(super) struct Link {
    sender: SendRequest<Outgoing>,
    /// Shared with the task that polls it, since only it knows the server's limit. Gone once it has closed.
    driver: Arc<parking_lot::Mutex<Option<Driver>>>,
}

type Driver = Connection<TokioIo<Io>, Outgoing, TokioExecutor>;

#[derive(Default)]
pub(super) struct Shared(Mutex<State>);

#[derive(Default)]
struct State {
    links: Vec<Arc<Link>>,
    /// The last failure to connect, which those who queued behind it share.
    failed: Option<(Instant, String)>,
}

impl Shared {
    pub(super) async fn send(
        &self,
        dialer: &Dialer,
        mut request: Request<Outgoing>,
        timeout: Duration,
    ) -> Result<Response<UpstreamBody>, Failure> {
        let (mut silence, mut may_retry) = (Silence::new(), true);
        silence.begin(timeout, request.body().moved.clone());
        let (link, failure) = loop {
            let link = self.link(dialer).await.map_err(Failure::NotSent)?;
            let mut sender = link.sender.clone();
            let mut error = tokio::select! {
                answer = sender.try_send_request(request) => match answer {
                    Ok(response) => {
                        silence.broken();
                        return Ok(response.map(|body| UpstreamBody::new(body, Source::Http2 { silence, _link: link })));
                    }
                    Err(error) => error,
                },
                timeout = poll_fn(|context| silence.poll(context)) => break (link, Failure::Silent(timeout)),
            };
            request = match (error.take_message(), error.into_error()) {
                (Some(request), _) if std::mem::take(&mut may_retry) => request,
                (None, error) if !was_refused(&error) => return Err(Failure::Lost(error.into())),
                (_, error) => break (link, Failure::NotSent(error.into())),
            };
        };
        // The connection may be dead or going away. Its other streams go on, and new requests get another.
        self.0.lock().await.links.retain(|other| !Arc::ptr_eq(other, &link));
        Err(failure)
    }

    async fn link(&self, dialer: &Dialer) -> anyhow::Result<Arc<Link>> {
        let asked = Instant::now();
        let mut state = self.0.lock().await;
        state.links.retain(|link| !link.sender.is_closed());
        match (state.links.iter().find(|link| link.has_room()), &state.failed) {
            (Some(link), _) => return Ok(link.clone()),
            (None, Some((when, cause))) if *when > asked => anyhow::bail!("{cause}"),
            (None, _) => {}
        }
        let opened = open(dialer).await;
        state.failed = opened.as_ref().err().map(|error| (Instant::now(), format!("{error:#}")));
        state.links.extend(opened.as_ref().ok().cloned());
        opened
    }
}

async fn open(dialer: &Dialer) -> anyhow::Result<Arc<Link>> {
    let io = TokioIo::new(dialer.dial(Protocol::Http2).await?);
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MOST_STREAMS as u32)
        .max_header_list_size(CONNECTION_BUFFER as u32)
        .handshake(io)
        .await?;
    let driver = Arc::new(parking_lot::Mutex::new(Some(connection)));
    let link = Link { sender, driver: driver.clone() };
    tokio::spawn(poll_fn(move |context| {
        let closed = driver.lock().take_if(|driver| Pin::new(driver).poll(context).is_ready());
        if closed.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }));
    Ok(Arc::new(link))
}

impl Link {
    fn has_room(self: &Arc<Self>) -> bool {
        let limit = self.driver.lock().as_ref().map(Driver::current_max_send_streams);
        limit.is_some_and(|limit| Arc::strong_count(self) <= limit.clamp(1, MOST_STREAMS))
    }
}

/// The two ways in which HTTP/2 promises that a request was not processed (RFC 9113, section 8.7): its stream was
/// refused, or came after the last one that a graceful GOAWAY accepts. h2 gives the streams up to that one an I/O error.
fn was_refused(error: &hyper::Error) -> bool {
    let error =
        error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).filter(|error| error.is_remote());
    error.is_some_and(|error| match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) => error.is_reset(),
        Some(h2::Reason::NO_ERROR) => error.is_go_away(),
        _ => false,
    })
}
