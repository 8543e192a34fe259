//! Accepts connections and speaks HTTP/1.1 and HTTP/2 on them.
//!
//! It knows nothing of idempotency. It limits the number of connections, and how long a slow client can occupy one.

pub(crate) mod client_io;
pub(crate) mod timed_body;

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use onceward::BoxError;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::client_io::ClientIo;

/// How long a client has for a request's head, which is also how long an idle HTTP/1.1 connection is kept.
const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
const HEAD_TIMEOUT_WHEN_STOPPING: Duration = Duration::from_secs(1);
/// Smaller than the connection's window, so that one stalled upload does not block the other streams.
const HTTP2_STREAM_WINDOW: u32 = 256 << 10;
const HTTP2_PING_INTERVAL: Duration = Duration::from_secs(60);
/// Bounds a request's head, and the memory of a connection that is uploading.
const CONNECTION_BUFFER: usize = 128 << 10;
const BACKLOG: u32 = 4096;

pub(crate) struct Server {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
    permits: Arc<Semaphore>,
}

impl Server {
    pub(crate) fn bind(setting: &str, address: SocketAddr, max_connections: usize) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(cfg!(unix))?;
            // Connections inherit it, so that the peer of a quiet WebSocket can't vanish unnoticed.
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            let listener = socket.listen(BACKLOG)?;
            let address = listener.local_addr()?;
            std::io::Result::Ok(Self {
                listener,
                address,
                permits: Arc::new(Semaphore::new(max_connections)),
            })
        };
        listen().with_context(|| format!("{setting}: can't listen on {address}"))
    }

    /// Serves until `stop`, and returns the connections that are still open.
    pub(crate) async fn serve<S, B>(
        self,
        service_for: impl Fn(IpAddr) -> S,
        stop: impl Future<Output = ()>,
    ) -> GracefulShutdown
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>
            + Send
            + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (http, connections) = (Arc::new(protocol_settings()), GracefulShutdown::new());
        let stopped = CancellationToken::new();
        let accept = async {
            while let Ok(permit) = self.permits.clone().acquire_owned().await {
                let (stream, peer) = match self.listener.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!(%error, "a connection could not be accepted");
                        // The usual cause is that no file descriptor is left, so an immediate retry would fail too.
                        sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                let (io, service) =
                    (TokioIo::new(ClientIo::new(stream, permit)), service_for(peer.ip().to_canonical()));
                let (http, watcher, stopped) = (http.clone(), connections.watcher(), stopped.clone());
                tokio::spawn(async move {
                    let has_request = Arc::new(AtomicBool::new(false));
                    let seen = has_request.clone();
                    let service = service_fn(move |request| {
                        seen.store(true, Relaxed);
                        service.call(request)
                    });
                    let connection = watcher.watch(http.serve_connection_with_upgrades(io, service));
                    drive(connection, &has_request, stopped).await;
                });
            }
        };
        tokio::select! {
            () = accept => {}
            () = stop => {}
        }
        stopped.cancel();
        connections
    }
}

/// Drives a connection, unless its first request is late. hyper's own timeout starts only once the protocol is
/// known, and would let an incomplete head delay a shutdown.
async fn drive(connection: impl Future, has_request: &AtomicBool, stopped: CancellationToken) {
    let mut connection = pin!(connection);
    let mut deadline = Some(Box::pin(timeout(HEAD_TIMEOUT, async move {
        stopped.cancelled().await;
        sleep(HEAD_TIMEOUT_WHEN_STOPPING).await;
    })));
    poll_fn(|context| {
        if connection.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        deadline.take_if(|_| has_request.load(Relaxed));
        deadline.as_mut().map_or(Poll::Pending, |deadline| deadline.as_mut().poll(context).map(drop))
    })
    .await;
}

fn protocol_settings() -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(CONNECTION_BUFFER);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(HTTP2_PING_INTERVAL)
        .initial_stream_window_size(HTTP2_STREAM_WINDOW)
        .max_header_list_size(CONNECTION_BUFFER as u32);
    http
}
