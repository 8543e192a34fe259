//! An API that records each request as an effect, and then answers as it is scripted to.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, Method, Request, Response, Uri, Version};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use onceward_servers::wait_until;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use super::RUNTIME;

/// The request header that carries a [`Script`].
pub(super) const SCRIPT: &str = "baggage";

/// How to answer. By default: 201 with JSON that differs for each run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Script {
    status: Option<u16>,
    headers: Vec<(String, String)>,
    body: Option<Vec<u8>>,
    padding: usize,
    holds: bool,
    hangs_up: bool,
    rest: Option<Rest>,
    trailers: Vec<(String, String)>,
}

/// What follows a streamed body's first chunk. Each later chunk repeats it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Rest {
    /// Only the end.
    End,
    /// Once the upstream is released, a second chunk.
    Held,
    /// Once the upstream is released, a broken connection.
    Broken,
    /// This many chunks, 200 ms apart.
    Dripping(u32),
    Endless,
}

impl Script {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub(crate) fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: Some(body.into()), ..self }
    }

    /// Adds this many spaces to the body.
    pub(crate) fn padded(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    /// Answers only once the upstream is released.
    pub(crate) fn held(self) -> Self {
        Self { holds: true, ..self }
    }

    /// Closes the connection in place of an answer.
    pub(crate) fn hang_up(self) -> Self {
        Self { hangs_up: true, ..self }
    }

    pub(crate) fn streamed(self, rest: Rest) -> Self {
        Self { rest: Some(rest), ..self }
    }

    pub(crate) fn trailer(mut self, name: &str, value: &str) -> Self {
        self.trailers.push((name.into(), value.into()));
        self.rest.get_or_insert(Rest::End);
        self
    }
}

/// A request that the upstream ran.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) version: Version,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// Connections count from 0.
    pub(crate) connection: usize,
}

impl Seen {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The script that the client sent along.
    pub(crate) fn script(&self) -> Script {
        self.header(SCRIPT).map(|json| serde_json::from_str(json).unwrap()).unwrap_or_default()
    }
}

/// Speaks HTTP/1.1 and HTTP/2 on loopback until it is dropped.
pub(crate) struct Upstream {
    pub(crate) port: u16,
    state: Arc<State>,
    server: JoinHandle<()>,
}

struct State {
    seen: Mutex<Vec<Seen>>,
    released: watch::Sender<bool>,
    script_for: Box<dyn Fn(&Seen) -> Script + Send + Sync>,
}

impl Upstream {
    /// Follows the script that each request carries.
    pub(crate) fn start() -> Self {
        Self::answering(Seen::script)
    }

    pub(crate) fn answering(script_for: impl Fn(&Seen) -> Script + Send + Sync + 'static) -> Self {
        Self::listen(0, None, script_for)
    }

    /// `port` is 0, or one that `free_port` has reserved.
    pub(crate) fn listen(
        port: u16,
        tls: Option<TlsAcceptor>,
        script_for: impl Fn(&Seen) -> Script + Send + Sync + 'static,
    ) -> Self {
        let (released, script_for) = (watch::Sender::new(false), Box::new(script_for));
        let state = Arc::new(State { seen: Mutex::default(), released, script_for });
        let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let port = listener.local_addr().unwrap().port();
        Self { port, server: RUNTIME.spawn(accept(listener, tls, state.clone())), state }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().clone()
    }

    pub(crate) fn last(&self) -> Seen {
        self.state.seen.lock().last().expect("the upstream has run nothing").clone()
    }

    pub(crate) fn runs(&self) -> usize {
        self.state.seen.lock().len()
    }

    #[track_caller]
    pub(crate) fn wait_for_runs(&self, count: usize) {
        wait_until(&format!("the upstream has run {count} requests"), || self.runs() >= count);
    }

    /// Lets all held answers go on, now and later.
    pub(crate) fn release(&self) {
        self.state.released.send_replace(true);
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Arc<State>) {
    let mut connections = JoinSet::new();
    for connection in 0.. {
        let (stream, tls, state) = (listener.accept().await.unwrap().0, tls.clone(), state.clone());
        connections.spawn(async move {
            stream.set_nodelay(true).ok()?;
            let io = match tls {
                Some(tls) => Either::Left(tls.accept(stream).await.ok()?),
                None => Either::Right(stream),
            };
            let service = service_fn(move |request| answer(state.clone(), connection, request));
            auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(io), service).await.ok()
        });
    }
}

type Answer = Response<UnsyncBoxBody<Bytes, io::Error>>;

async fn answer(state: Arc<State>, connection: usize, request: Request<Incoming>) -> io::Result<Answer> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let (method, uri, version, headers) = (head.method, head.uri, head.version, head.headers);
    let seen = Seen { method, uri, version, headers, body, connection };
    let script = (state.script_for)(&seen);
    let run = {
        let mut all = state.seen.lock();
        all.push(seen);
        all.len()
    };
    if script.holds {
        state.until_released().await;
    }
    if script.hangs_up {
        return Err(io::ErrorKind::ConnectionAborted.into());
    }
    let mut data = script.body.unwrap_or_else(|| format!(r#"{{"run":{run}}}"#).into());
    data.resize(data.len() + script.padding, b' ');
    let mut response = Response::new(match script.rest {
        None => Full::from(data).map_err(|never| match never {}).boxed_unsync(),
        Some(rest) => {
            let (sender, mut frames) = mpsc::channel(1);
            tokio::spawn(feed(state, sender, data.into(), rest, fields(&script.trailers)));
            StreamBody::new(stream::poll_fn(move |context| frames.poll_recv(context))).boxed_unsync()
        }
    });
    *response.status_mut() = script.status.unwrap_or(201).try_into().unwrap();
    *response.headers_mut() = fields(&script.headers);
    Ok(response)
}

async fn feed(
    state: Arc<State>,
    body: mpsc::Sender<io::Result<Frame<Bytes>>>,
    chunk: Bytes,
    rest: Rest,
    trailers: HeaderMap,
) -> Option<()> {
    let send_chunk = async || body.send(Ok(Frame::data(chunk.clone()))).await.ok();
    send_chunk().await?;
    match rest {
        Rest::End => {}
        Rest::Held => {
            state.until_released().await;
            send_chunk().await?;
        }
        Rest::Broken => {
            state.until_released().await;
            return body.send(Err(io::ErrorKind::ConnectionAborted.into())).await.ok();
        }
        Rest::Dripping(count) => {
            for _ in 0..count {
                tokio::time::sleep(Duration::from_millis(200)).await;
                send_chunk().await?;
            }
        }
        Rest::Endless => loop {
            send_chunk().await?;
        },
    }
    if !trailers.is_empty() {
        body.send(Ok(Frame::trailers(trailers))).await.ok()?;
    }
    Some(())
}

impl State {
    async fn until_released(&self) {
        self.released.subscribe().wait_for(|released| *released).await.unwrap();
    }
}

fn fields(pairs: &[(String, String)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (HeaderName::try_from(name).unwrap(), value.parse().unwrap())).collect()
}
