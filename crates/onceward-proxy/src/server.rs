//! Accepts connections and speaks HTTP/1.1 and HTTP/2 on them.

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

use super::client_io::ClientIo;

/// How long a client has for a request's head, which is also how long an idle HTTP/1.1 connection is kept.
const HEAD_TIMEOUT: Duration = Duration::from_secs(20);
const HEAD_TIMEOUT_WHEN_STOPPING: Duration = Duration::from_secs(1);
/// A part of the connection's window, so that one upload which the upstream does not take blocks no other.
const HTTP2_STREAM_WINDOW: u32 = 256 << 10;
const HTTP2_PING_INTERVAL: Duration = Duration::from_secs(60);
/// Bounds a request's head, and the memory of a connection that is uploading.
const CONNECTION_BUFFER: usize = 128 << 10;
const BACKLOG: u32 = 4096;

pub(super) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    seats: Arc<Semaphore>,
}

impl Server {
    pub(super) fn bind(setting: &str, address: SocketAddr, most_connections: usize) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(cfg!(unix))?;
            // Connections inherit it, so that the peer of a quiet WebSocket can't vanish unnoticed.
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            let listener = socket.listen(BACKLOG)?;
            let address = listener.local_addr()?;
            std::io::Result::Ok(Self { listener, address, seats: Arc::new(Semaphore::new(most_connections)) })
        };
        listen().with_context(|| format!("{setting}: can't listen on {address}"))
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `stop`, and gives the connections that are still open.
    pub(super) async fn serve<S, B>(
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
            while let Ok(seat) = self.seats.clone().acquire_owned().await {
                let (stream, peer) = match self.listener.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!(%error, "a connection could not be accepted");
                        // Such as when no file descriptor is left, which trying at once would not mend.
                        sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                let (io, service) =
                    (TokioIo::new(ClientIo::new(stream, seat)), service_for(peer.ip().to_canonical()));
                let (http, watcher, stopped) = (http.clone(), connections.watcher(), stopped.clone());
                tokio::spawn(async move {
                    let has_asked = Arc::new(AtomicBool::new(false));
                    let notes = has_asked.clone();
                    let service = service_fn(move |request| {
                        notes.store(true, Relaxed);
                        service.call(request)
                    });
                    let connection = watcher.watch(http.serve_connection_with_upgrades(io, service));
                    drive(connection, &has_asked, stopped).await;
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
/// known, and would let half a head hold a shutdown up.
async fn drive(connection: impl Future, has_asked: &AtomicBool, stopped: CancellationToken) {
    let mut connection = pin!(connection);
    let mut late = Some(Box::pin(timeout(HEAD_TIMEOUT, async move {
        stopped.cancelled().await;
        sleep(HEAD_TIMEOUT_WHEN_STOPPING).await;
    })));
    poll_fn(|context| {
        if connection.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        late.take_if(|_| has_asked.load(Relaxed));
        late.as_mut().map_or(Poll::Pending, |late| late.as_mut().poll(context).map(drop))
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
