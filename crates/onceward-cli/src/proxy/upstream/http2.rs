//! The one HTTP/2 connection that all requests to a server share.

use std::error::Error;
use std::future::poll_fn;
use std::time::Duration;

use http::{Request, Response};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::body::Source;
use super::dial::Dialer;
use super::silence::Silence;
use super::{Failure, Outgoing, Protocol, UpstreamBody};

/// Finds a dead connection. gRPC servers hang up on clients that ping more often than every five minutes.
const PING_INTERVAL: Duration = Duration::from_secs(6 * 60);

#[derive(Default)]
pub(super) struct Shared(Mutex<State>);

#[derive(Default)]
struct State {
    sender: Option<SendRequest<Outgoing>>,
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
        let failure = loop {
            let mut sender = self.sender(dialer).await.map_err(Failure::NotSent)?;
            let mut error = tokio::select! {
                answer = sender.try_send_request(request) => match answer {
                    Ok(response) => {
                        silence.broken();
                        return Ok(response.map(|body| UpstreamBody::new(body, Source::Http2(silence))));
                    }
                    Err(error) => error,
                },
                timeout = poll_fn(|context| silence.poll(context)) => break Failure::Silent(timeout),
            };
            request = match (error.take_message(), error.into_error()) {
                (Some(request), _) if std::mem::take(&mut may_retry) => request,
                (None, error) if !was_refused(&error) => return Err(Failure::Lost(error.into())),
                (_, error) => break Failure::NotSent(error.into()),
            };
        };
        // The connection may be dead or going away. Its other streams go on, and new requests get another.
        self.0.lock().await.sender = None;
        Err(failure)
    }

    async fn sender(&self, dialer: &Dialer) -> anyhow::Result<SendRequest<Outgoing>> {
        let asked = Instant::now();
        let mut state = self.0.lock().await;
        match &*state {
            State { sender: Some(sender), .. } if !sender.is_closed() => return Ok(sender.clone()),
            State { failed: Some((when, cause)), .. } if *when > asked => anyhow::bail!("{cause}"),
            _ => {}
        }
        let opened = open(dialer).await;
        let failed = opened.as_ref().err().map(|error| (Instant::now(), format!("{error:#}")));
        *state = State { sender: opened.as_ref().ok().cloned(), failed };
        opened
    }
}

async fn open(dialer: &Dialer) -> anyhow::Result<SendRequest<Outgoing>> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL);
    let (sender, connection) = builder.handshake(dialer.dial(Protocol::Http2).await?).await?;
    tokio::spawn(connection);
    Ok(sender)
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
