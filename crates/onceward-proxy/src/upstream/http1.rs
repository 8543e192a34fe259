//! Pooled HTTP/1.1 connections. Each is driven by the task that uses it, which saves two task switches a request.
//!
//! hyper-util's client can't replace it. That client's own task goes on writing a request that was given up, and keeps
//! its socket and body. The test `an_upload_that_timed_out_is_not_sent_on` shows that this pool does not.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::connector::{Connector, MAX_HEAD_SIZE, Protocol};
use super::defer_write_error::DeferWriteError;
use super::failure::Failure;
use super::idle_timer::IdleTimer;
use super::request_body::OutgoingBody;

/// Common servers close an idle connection after 2 to 5 seconds, and a close that races with reuse can't be told from a
/// lost response.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE_CONNECTIONS: usize = 4096;
/// A response with more counts as lost. A limit above hyper's default of 100 costs two allocations per response.
const MAX_HEADERS: usize = 1024;

#[derive(Default)]
pub(super) struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    /// Oldest first, each with the time at which it became idle.
    connections: Vec<(Box<Connection>, Instant)>,
    has_reaper: bool,
}

pub(super) struct Connection {
    sender: SendRequest<OutgoingBody>,
    /// `None` once the connection has closed.
    driver: Option<BoxFuture<'static, hyper::Result<()>>>,
    pub(super) idle_timer: IdleTimer,
    /// Set when any bytes arrive, including those that hyper does not report: a 1xx response, or part of a head.
    has_read: Arc<AtomicBool>,
}

impl Pool {
    /// Returns the response with its connection, which the caller must drive to read the body.
    pub(super) async fn send(
        &self,
        connector: &Connector,
        mut request: Request<OutgoingBody>,
        timeout: Duration,
    ) -> Result<(Response<Incoming>, Box<Connection>), Failure> {
        loop {
            let (mut connection, is_reused) = match self.checkout() {
                Some(connection) => (connection, true),
                None => (Box::pin(Connection::open(connector)).await.map_err(Failure::NotSent)?, false),
            };
            connection.idle_timer.start(timeout, request.body().progress.clone());
            let mut response = pin!(unconstrained(connection.sender.try_send_request(request)));
            let response = poll_fn(|context| {
                connection.drive(context);
                // Only the driver can complete this future, and it has just registered the waker.
                match response.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(response) => Poll::Ready(Ok(response)),
                    Poll::Pending => connection.idle_timer.poll(context).map(Err),
                }
            });
            let mut error = match response.await.map_err(Failure::TimedOut)? {
                Ok(response) => return Ok((response, connection)),
                Err(error) => error,
            };
            // hyper returns the request only if it wrote none of it.
            request = match error.take_message() {
                Some(request) if is_reused => request,
                Some(_) => return Err(Failure::NotSent(error.into_error().into())),
                None => return Err(Failure::Lost(error.into_error().into())),
            };
        }
    }

    fn checkout(&self) -> Option<Box<Connection>> {
        loop {
            let (mut connection, since) = self.0.lock().connections.pop()?;
            if since.elapsed() < IDLE_TIMEOUT && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// Returns a connection to the pool after its response has been read.
    pub(super) fn put(self: &Arc<Self>, mut connection: Box<Connection>) {
        if !connection.is_ready() {
            return;
        }
        let mut idle = self.0.lock();
        if idle.connections.len() < MAX_IDLE_CONNECTIONS {
            idle.connections.push((connection, Instant::now()));
        }
        if !std::mem::replace(&mut idle.has_reaper, true) {
            tokio::spawn(reap(Arc::downgrade(self)));
        }
    }
}

/// Closes connections that have been idle too long. Ends when the pool is empty.
async fn reap(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(IDLE_TIMEOUT).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.0.lock();
        idle.connections.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.has_reaper = !idle.connections.is_empty();
        if !idle.has_reaper {
            return;
        }
    }
}

impl Connection {
    async fn open(connector: &Connector) -> anyhow::Result<Box<Self>> {
        let has_read = Arc::<AtomicBool>::default();
        let io = TokioIo::new(connector.connect(Protocol::Http1).await?);
        let io = TokioIo::new(DeferWriteError::new(io, has_read.clone()));
        let (sender, driver) = Builder::new()
            .max_buf_size(MAX_HEAD_SIZE)
            .max_headers(MAX_HEADERS)
            // RFC 9112 lets a proxy repair both, and rejecting them would leave a finished request unknown.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(io)
            .await?;
        Ok(Box::new(Self {
            sender,
            driver: Some(Box::pin(driver.with_upgrades())),
            idle_timer: IdleTimer::new(),
            has_read,
        }))
    }

    pub(super) fn drive(&mut self, context: &mut Context<'_>) {
        // hyper also passes a connection error to the affected request or body, so it can be ignored here.
        self.driver.take_if(|driver| Pin::new(driver).poll(context).is_ready());
        if self.has_read.load(Relaxed) {
            self.has_read.store(false, Relaxed);
            self.idle_timer.reset();
        }
    }

    /// Whether it can take a request. This also drops the waker of the task that used it last.
    fn is_ready(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }
}
