//! A client that opens one connection for each request.

use std::net::SocketAddr;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;

use super::TIMEOUT;

#[derive(Clone)]
pub(crate) struct Call(pub Request<Bytes>);

pub(crate) fn keyless() -> Call {
    Call(
        Request::post("/pay")
            .header("host", "localhost")
            .header("te", "trailers")
            .body(Bytes::new())
            .unwrap(),
    )
    .json("{}")
}

pub(crate) fn post(key: &str) -> Call {
    keyless().with("idempotency-key", key)
}

impl Call {
    pub(crate) fn with(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.headers_mut().append(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub(crate) fn at_host(mut self, host: &str) -> Self {
        self.0.headers_mut().insert("host", host.parse().unwrap());
        self
    }

    pub(crate) fn with_all(self, headers: &[(&'static str, &str)]) -> Self {
        headers.iter().fold(self, |call, (name, value)| call.with(name, value))
    }

    pub(crate) fn to(mut self, target: &str) -> Self {
        *self.0.uri_mut() = target.parse().unwrap();
        self
    }

    pub(crate) fn by(mut self, method: &str) -> Self {
        *self.0.method_mut() = method.parse().unwrap();
        self
    }

    pub(crate) fn typed(mut self, media: &str, body: impl AsRef<[u8]>) -> Self {
        self.0.headers_mut().insert("content-type", media.parse().unwrap());
        *self.0.body_mut() = Bytes::copy_from_slice(body.as_ref());
        self
    }

    pub(crate) fn json(self, body: impl AsRef<[u8]>) -> Self {
        self.typed("application/json", body)
    }

    pub(crate) fn form(self, body: impl AsRef<[u8]>) -> Self {
        self.typed("application/x-www-form-urlencoded", body)
    }

    /// Each part is what follows `form-data; ` in its head, and its content.
    pub(crate) fn multipart(self, boundary: &str, parts: &[(&str, &str)]) -> Self {
        let part = |(head, content): &(&str, &str)| {
            format!("--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n{content}\r\n")
        };
        let body = format!("{}--{boundary}--\r\n", String::from_iter(parts.iter().map(part)));
        self.typed(&format!("multipart/form-data; boundary={boundary}"), body)
    }

    pub(crate) fn over_http2(mut self) -> Self {
        *self.0.version_mut() = Version::HTTP_2;
        let target = format!("http://localhost{}", self.0.uri());
        self.to(&target)
    }

    /// Sends it, and returns at the response's head. Dropping the future or the body hangs up.
    pub(crate) async fn open(self, address: SocketAddr) -> hyper::Result<Response<Incoming>> {
        let (socket, request) = (TcpStream::connect(address).await.unwrap(), self.0.map(Full::new));
        socket.set_nodelay(true).unwrap();
        if request.version() == Version::HTTP_2 {
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        } else {
            let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        }
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

pub(crate) async fn exchange(address: SocketAddr, call: Call) -> Reply {
    let whole = async {
        let (head, body) = call.open(address).await.unwrap().into_parts();
        let body = body.collect().await.unwrap();
        Reply {
            status: head.status,
            headers: head.headers,
            trailers: body.trailers().cloned(),
            body: body.to_bytes(),
        }
    };
    tokio::time::timeout(TIMEOUT, whole).await.expect("no whole response came")
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn is_replay(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// `ran`, `replayed`, or the code of the layer's own answer.
    pub(crate) fn fate(&self) -> String {
        match self.header("content-type") {
            Some("application/problem+json") => self.json()["code"].as_str().unwrap().into(),
            _ if self.is_replay() => "replayed".into(),
            _ => "ran".into(),
        }
    }

    /// The status, code and `retryable` of the layer's own answer.
    pub(crate) fn problem(&self) -> String {
        format!("{} {} {}", self.status.as_u16(), self.fate(), self.json()["retryable"])
    }
}
