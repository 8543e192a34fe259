//! A pool of HTTP/2 connections, which opens another when all have reached their stream limit.
//!
//! hyper-util's client can't replace it. That client keeps one connection for each authority, so a request waits behind
//! streams that may never end, and each `Host` that a client names gets a connection of its own. The test
//! `a_full_connection_makes_no_request_wait` fails with it.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::connector::{Connector, Io, MAX_HEAD_SIZE, Protocol};
use super::failure::Failure;
use super::idle_timer::IdleTimer;
use super::request_body::OutgoingBody;

/// Detects a dead connection. gRPC servers disconnect clients that ping more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(6 * 60);
/// The connection's window is the sum of its streams' windows, so a client that reads nothing stalls only itself.
const STREAM_WINDOW: u32 = 512 << 10;
const MAX_STREAMS: usize = 256;

/// Each open stream keeps an `Arc` of its connection, so the reference count gives the number of streams.
struct Connection {
    sender: SendRequest<OutgoingBody>,
    /// Pool with the task that polls it, because only the driver knows the server's stream limit. `None` once closed.
    driver: Arc<parking_lot::Mutex<Option<Driver>>>,
}

type Driver = http2::Connection<Io, OutgoingBody, TokioExecutor>;

/// An open stream. It counts against its connection's limit until it is dropped.
pub(super) struct Stream {
    pub(super) idle_timer: IdleTimer,
    _connection: Arc<Connection>,
}

#[derive(Default)]
pub(super) struct Pool(Mutex<State>);

#[derive(Default)]
struct State {
    connections: Vec<Arc<Connection>>,
    /// Requests that waited for a failed connect get its error, so that they do not each wait out a timeout in turn.
    connect_error: Option<(Instant, String)>,
}

impl Pool {
    pub(super) async fn send(
        &self,
        connector: &Connector,
        mut request: Request<OutgoingBody>,
        timeout: Duration,
    ) -> Result<(Response<Incoming>, Stream), Failure> {
        let (mut idle_timer, mut may_retry) = (IdleTimer::new(), true);
        idle_timer.start(timeout, request.body().progress.clone());
        let (connection, failure) = loop {
            let connection = self.checkout(connector).await.map_err(Failure::NotSent)?;
            let mut sender = connection.sender.clone();
            let mut error = tokio::select! {
                result = sender.try_send_request(request) => match result {
                    Ok(response) => {
                        idle_timer.reset();
                        return Ok((response, Stream { idle_timer, _connection: connection }));
                    }
                    Err(error) => error,
                },
                timeout = poll_fn(|context| idle_timer.poll(context)) => break (connection, Failure::TimedOut(timeout)),
            };
            request = match (error.take_message(), error.into_error()) {
                (Some(request), _) if std::mem::take(&mut may_retry) => request,
                (None, error) if !was_refused(&error) => return Err(Failure::Lost(error.into())),
                (_, error) => break (connection, Failure::NotSent(error.into())),
            };
        };
        // The connection may be dead or going away. Its other streams go on, and new requests get another.
        self.0.lock().await.connections.retain(|other| !Arc::ptr_eq(other, &connection));
        Err(failure)
    }

    async fn checkout(&self, connector: &Connector) -> anyhow::Result<Arc<Connection>> {
        let started = Instant::now();
        let mut state = self.0.lock().await;
        state.connections.retain(|connection| !connection.sender.is_closed());
        match (state.connections.iter().find(|connection| connection.has_capacity()), &state.connect_error) {
            (Some(connection), _) => return Ok(connection.clone()),
            (None, Some((when, cause))) if *when > started => anyhow::bail!("{cause}"),
            (None, _) => {}
        }
        let opened = open(connector).await;
        state.connect_error = opened.as_ref().err().map(|error| (Instant::now(), format!("{error:#}")));
        state.connections.extend(opened.as_ref().ok().cloned());
        opened
    }
}

async fn open(connector: &Connector) -> anyhow::Result<Arc<Connection>> {
    let io = connector.connect(Protocol::Http2).await?;
    let (sender, driver) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS as u32)
        .max_header_list_size(MAX_HEAD_SIZE as u32)
        .handshake(io)
        .await?;
    let driver = Arc::new(parking_lot::Mutex::new(Some(driver)));
    let connection = Connection { sender, driver: driver.clone() };
    tokio::spawn(poll_fn(move |context| {
        let closed = driver.lock().take_if(|driver| Pin::new(driver).poll(context).is_ready());
        if closed.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }));
    Ok(Arc::new(connection))
}

impl Connection {
    fn has_capacity(self: &Arc<Self>) -> bool {
        let limit = self.driver.lock().as_ref().map(Driver::current_max_send_streams);
        limit.is_some_and(|limit| Arc::strong_count(self) <= limit.clamp(1, MAX_STREAMS))
    }
}

/// Whether HTTP/2 guarantees that the request was not processed (RFC 9113, section 8.7): its stream was refused, or came
/// after the last one that a graceful GOAWAY accepts. h2 fails the accepted streams with an I/O error instead.
fn was_refused(error: &hyper::Error) -> bool {
    let error =
        error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).filter(|error| error.is_remote());
    error.is_some_and(|error| match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) => error.is_reset(),
        Some(h2::Reason::NO_ERROR) => error.is_go_away(),
        _ => false,
    })
}
