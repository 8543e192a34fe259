//! Sends HTTP/1.1 requests through hyper-util's pooled client.
//!
//! That client retries a request only if none of it was written. This module configures it, wraps its connections in
//! [`DeferWriteError`], applies the idle timeout and classifies its errors.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tower::util::BoxCloneSyncService;

use super::connector::{Connector, Io, MAX_HEAD_SIZE, Protocol};
use super::defer_write_error::DeferWriteError;
use super::failure::Failure;
use super::idle_timer::IdleTimer;
use super::request_body::OutgoingBody;

/// Common servers close an idle connection after 2 to 5 seconds, and a close that races with reuse can't be told from a
/// lost response.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE_CONNECTIONS: usize = 4096;
/// A response with more counts as lost. A limit above hyper's default of 100 costs two allocations per response.
const MAX_HEADERS: usize = 1024;

type Connect = BoxCloneSyncService<Uri, TokioIo<DeferWriteError<TokioIo<Io>>>, anyhow::Error>;

pub(super) struct Pool(Client<Connect, OutgoingBody>);

impl Pool {
    pub(super) fn new(connector: Arc<Connector>) -> Self {
        let connect = tower::service_fn(move |_| {
            let connector = connector.clone();
            async move {
                let io = connector.connect(Protocol::Http1).await?;
                Ok(TokioIo::new(DeferWriteError::new(TokioIo::new(io))))
            }
        });
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .set_host(false)
            .http1_max_buf_size(MAX_HEAD_SIZE)
            .http1_max_headers(MAX_HEADERS)
            // RFC 9112 lets a proxy repair both, and rejecting them would leave a finished request unknown.
            .http1_allow_spaces_after_header_name_in_responses(true)
            .http1_allow_obsolete_multiline_headers_in_responses(true)
            .build(Connect::new(connect));
        Self(client)
    }

    /// Returns the response with the timer that goes on to time its body.
    pub(super) async fn send(
        &self,
        mut request: Request<OutgoingBody>,
        timeout: Duration,
    ) -> Result<(Response<Incoming>, IdleTimer), Failure> {
        let connection = capture_connection(&mut request);
        let mut idle_timer =
            IdleTimer::new(timeout, request.body().progress.clone(), Some(connection.clone()));
        let result = tokio::select! {
            biased;
            result = self.0.request(request) => result,
            timeout = poll_fn(|context| idle_timer.poll(context)) => return Err(Failure::TimedOut(timeout)),
        };
        idle_timer.reset();
        match result {
            Ok(response) => Ok((response, idle_timer)),
            // The client reports the connection before it writes to it.
            Err(error) if error.is_connect() || connection.connection_metadata().is_none() => {
                Err(Failure::NotSent(error.into()))
            }
            Err(error) => Err(Failure::Lost(error.into())),
        }
    }
}
