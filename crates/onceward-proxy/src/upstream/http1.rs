//! Pooled HTTP/1.1 connections. Each is driven by the task that uses it, which saves two task switches a request.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::body::Source;
use super::dial::Dialer;
use super::last_words::LastWords;
use super::silence::Silence;
use super::{CONNECTION_BUFFER, Failure, Outgoing, Protocol, UpstreamBody};

/// Common servers close an idle connection after 2 to 5 seconds, and one that closes just as it is reused can't be
/// told from a lost response.
const LONGEST_IDLE: Duration = Duration::from_secs(1);
const MOST_IDLE: usize = 4096;
/// A response with more is lost. Above hyper's 100 it costs two allocations, which are not zeroed.
const MOST_HEADER_LINES: usize = 1024;

#[derive(Default)]
pub(super) struct Pool(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    oldest_first: Vec<(Box<Connection>, Instant)>,
    has_reaper: bool,
}

pub(super) struct Connection {
    sender: SendRequest<Outgoing>,
    /// Gone once the connection has closed.
    driver: Option<BoxFuture<'static, hyper::Result<()>>>,
    pub(super) silence: Silence,
    /// Bytes have come, also those that hyper does not report: interim responses, or a part of a head.
    heard: Arc<AtomicBool>,
}

impl Pool {
    pub(super) async fn send(
        self: &Arc<Self>,
        dialer: &Dialer,
        mut request: Request<Outgoing>,
        timeout: Duration,
    ) -> Result<Response<UpstreamBody>, Failure> {
        loop {
            let (mut connection, is_reused) = match self.take() {
                Some(connection) => (connection, true),
                None => (Box::pin(Connection::open(dialer)).await.map_err(Failure::NotSent)?, false),
            };
            connection.silence.begin(timeout, request.body().moved.clone());
            let mut answer = pin!(unconstrained(connection.sender.try_send_request(request)));
            let answer = poll_fn(|context| {
                connection.drive(context);
                // Only the driver can answer, so there is nobody else to be woken by.
                match answer.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(answer) => Poll::Ready(Ok(answer)),
                    Poll::Pending => connection.silence.poll(context).map(Err),
                }
            });
            let mut error = match answer.await.map_err(Failure::Silent)? {
                Ok(response) => {
                    return Ok(
                        response.map(|body| UpstreamBody::new(body, Source::Http1(connection, self.clone())))
                    );
                }
                Err(error) => error,
            };
            // hyper gives a request back only if it wrote none of it.
            request = match error.take_message() {
                Some(request) if is_reused => request,
                Some(_) => return Err(Failure::NotSent(error.into_error().into())),
                None => return Err(Failure::Lost(error.into_error().into())),
            };
        }
    }

    fn take(&self) -> Option<Box<Connection>> {
        loop {
            let (mut connection, since) = self.0.lock().oldest_first.pop()?;
            if since.elapsed() < LONGEST_IDLE && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// Takes back a connection whose response has been read.
    pub(super) fn put(self: &Arc<Self>, mut connection: Box<Connection>) {
        if !connection.is_ready() {
            return;
        }
        let mut idle = self.0.lock();
        if idle.oldest_first.len() < MOST_IDLE {
            idle.oldest_first.push((connection, Instant::now()));
        }
        if !std::mem::replace(&mut idle.has_reaper, true) {
            tokio::spawn(reap(Arc::downgrade(self)));
        }
    }
}

/// Closes connections that have idled too long, for as long as there are any.
async fn reap(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(LONGEST_IDLE).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.0.lock();
        idle.oldest_first.retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
        idle.has_reaper = !idle.oldest_first.is_empty();
        if !idle.has_reaper {
            return;
        }
    }
}

impl Connection {
    async fn open(dialer: &Dialer) -> anyhow::Result<Box<Self>> {
        let heard = Arc::<AtomicBool>::default();
        let io = TokioIo::new(LastWords::new(dialer.dial(Protocol::Http1).await?, heard.clone()));
        let (sender, driver) = Builder::new()
            .max_buf_size(CONNECTION_BUFFER)
            .max_headers(MOST_HEADER_LINES)
            // RFC 9112 has a proxy mend both, and refusing them would make a finished request unknown.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(io)
            .await?;
        Ok(Box::new(Self {
            sender,
            driver: Some(Box::pin(driver.with_upgrades())),
            silence: Silence::new(),
            heard,
        }))
    }

    pub(super) fn drive(&mut self, context: &mut Context<'_>) {
        // Its error reaches the request or the body that it concerns.
        self.driver.take_if(|driver| Pin::new(driver).poll(context).is_ready());
        if self.heard.load(Relaxed) {
            self.heard.store(false, Relaxed);
            self.silence.broken();
        }
    }

    /// Also makes it forget the task that used it last.
    fn is_ready(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }
}
