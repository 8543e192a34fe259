//! A client that opens one connection for each request.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use onceward::BoxError;
use onceward_servers::wait_until;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::upstream::SCRIPT;
use super::{RUNTIME, Script};

const TIMEOUT: Duration = Duration::from_secs(120);

/// A request that can be sent any number of times.
#[derive(Clone)]
#[must_use]
pub(crate) struct Call {
    port: u16,
    request: Request<Bytes>,
}

impl Call {
    pub(crate) fn get(port: u16, path: &str) -> Self {
        Self { port, request: Request::default() }.path(path).header("host", &format!("127.0.0.1:{port}"))
    }

    /// `POST /pay` with a JSON body and no key.
    pub(crate) fn post(port: u16) -> Self {
        Self::get(port, "/pay").method("POST").header("content-type", "application/json").body(r#"{"sum":1}"#)
    }

    pub(crate) fn method(mut self, method: &str) -> Self {
        *self.request.method_mut() = method.parse().unwrap();
        self
    }

    pub(crate) fn path(mut self, path: &str) -> Self {
        *self.request.uri_mut() = path.parse().unwrap();
        self
    }

    /// Sets a header, in place of any with that name.
    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.request.headers_mut().remove(name);
        self.another_header(name, value)
    }

    pub(crate) fn another_header(mut self, name: &str, value: &str) -> Self {
        self.request.headers_mut().append(HeaderName::try_from(name).unwrap(), value.parse().unwrap());
        self
    }

    pub(crate) fn body(mut self, body: impl Into<Bytes>) -> Self {
        *self.request.body_mut() = body.into();
        self
    }

    pub(crate) fn http2(mut self) -> Self {
        *self.request.version_mut() = Version::HTTP_2;
        self
    }

    /// Tells the upstream how to answer. It is no part of the fingerprint.
    pub(crate) fn script(self, script: Script) -> Self {
        self.header(SCRIPT, &serde_json::to_string(&script).unwrap())
    }

    #[track_caller]
    pub(crate) fn send(&self) -> Reply {
        self.start().finish()
    }

    /// Sends it until the answer is no problem with one of these codes.
    #[track_caller]
    pub(crate) fn send_past(&self, codes: &[&str]) -> Reply {
        let mut last = None;
        wait_until(&format!("the answer is none of {codes:?}"), || {
            last.insert(self.send()).code().is_none_or(|code| !codes.contains(&code.as_str()))
        });
        last.unwrap()
    }

    /// Sends it in the background.
    pub(crate) fn start(&self) -> Pending {
        let (progress, received) = watch::channel(0);
        let exchange = self.clone().exchange(progress);
        let task = RUNTIME.spawn(async move { tokio::time::timeout(TIMEOUT, exchange).await? });
        Pending { task, received }
    }

    async fn exchange(self, progress: watch::Sender<usize>) -> Result<Reply, BoxError> {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).await?;
        stream.set_nodelay(true)?;
        let (io, mut request) = (TokioIo::new(stream), self.request.map(Full::new));
        // Dropping it closes the connection, and so ends an upload that has been refused.
        let mut driver = JoinSet::new();
        let response = if request.version() == Version::HTTP_2 {
            let host = request.headers_mut().remove("host").unwrap();
            *request.uri_mut() = format!("http://{}{}", host.to_str()?, request.uri()).parse()?;
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            driver.spawn(connection);
            sender.send_request(request).await?
        } else {
            let (mut sender, connection) = http1::handshake(io).await?;
            driver.spawn(connection);
            sender.send_request(request).await?
        };
        Reply::read(response, &progress).await
    }
}

/// A request in flight. Dropping it hangs up.
pub(crate) struct Pending {
    task: JoinHandle<Result<Reply, BoxError>>,
    received: watch::Receiver<usize>,
}

impl Pending {
    #[track_caller]
    pub(crate) fn wait_for_bytes(&self, count: usize) {
        wait_until(&format!("{count} bytes of the body have come"), || *self.received.borrow() >= count);
    }

    #[track_caller]
    pub(crate) fn finish(self) -> Reply {
        self.try_finish().expect("the exchange failed")
    }

    pub(crate) fn try_finish(mut self) -> Result<Reply, BoxError> {
        RUNTIME.block_on(&mut self.task)?
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A whole response.
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) version: Version,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    pub(crate) trailers: HeaderMap,
}

impl Reply {
    async fn read(response: Response<Incoming>, progress: &watch::Sender<usize>) -> Result<Self, BoxError> {
        let (head, mut incoming) = response.into_parts();
        let (mut body, mut trailers) = (Vec::new(), HeaderMap::new());
        while let Some(frame) = incoming.frame().await {
            match frame?.into_data() {
                Ok(data) => body.extend_from_slice(&data),
                Err(frame) => trailers = frame.into_trailers().unwrap(),
            }
            progress.send_replace(body.len());
        }
        Ok(Self {
            status: head.status.as_u16(),
            version: head.version,
            headers: head.headers,
            body,
            trailers,
        })
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    pub(crate) fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    /// The `code` of one of the proxy's own answers.
    pub(crate) fn code(&self) -> Option<String> {
        let is_problem = self.header("content-type") == Some("application/problem+json");
        is_problem.then(|| self.json()["code"].as_str().unwrap().to_owned())
    }

    /// Asserts that the upstream has just given it, with this status.
    #[track_caller]
    pub(crate) fn fresh(self, status: u16) -> Self {
        let is_fresh = self.status == status && !self.is_replay() && self.code().is_none();
        assert!(is_fresh, "expected a fresh {status}, not {self:?}");
        self
    }

    /// Asserts that it is a replay of `first`.
    #[track_caller]
    pub(crate) fn replay_of(self, first: &Self) -> Self {
        let is_same = self.status == first.status && self.body == first.body;
        assert!(self.is_replay() && is_same, "expected a replay of {first:?}, not {self:?}");
        self
    }

    /// Asserts that it is this answer of the proxy's own.
    #[track_caller]
    pub(crate) fn problem(self, status: u16, code: &str) -> Self {
        let is_it = self.status == status && self.code().as_deref() == Some(code);
        assert!(is_it, "expected {status} {code}, not {self:?}");
        self
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} {:.400}", self.status, self.headers, self.text())
    }
}
