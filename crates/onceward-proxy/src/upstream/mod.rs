//! An HTTP client for one server, which knows whether a request that failed can have been seen.

mod body;
mod dial;
mod http1;
mod http2;
mod last_words;
mod silence;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderValue, Request, Response, Uri, header};

pub(super) use self::body::{Outgoing, UpstreamBody};
use self::dial::Dialer;

/// Bounds a response's head.
const CONNECTION_BUFFER: usize = 128 << 10;

pub(crate) struct Upstream {
    dialer: Dialer,
    authority: Authority,
    /// The URL's own path and query.
    target: PathAndQuery,
    http1: Arc<http1::Pool>,
    http2: http2::Shared,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Http1,
    Http2,
}

pub(super) enum Failure {
    /// The server can't have acted on the request.
    NotSent(anyhow::Error),
    Lost(anyhow::Error),
    Silent(Duration),
}

impl Upstream {
    /// An error does not repeat the URL, which may hold a password.
    pub(crate) fn new(url: &str) -> anyhow::Result<Arc<Self>> {
        let remedy = "write a whole URL, such as http://127.0.0.1:3000";
        let uri: Uri = url.trim().parse().context(remedy)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).context(remedy)?;
        ensure!(matches!(scheme, "http" | "https"), "the scheme {scheme:?} is neither http nor https");
        ensure!(!authority.as_str().contains('@'), "the URL may hold no user or password");
        let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
        ensure!(!has_bad_port && !authority.host().is_empty(), "the host or port is not valid; {remedy}");
        Ok(Arc::new(Self {
            dialer: Dialer::new(authority, scheme == "https")?,
            authority: authority.clone(),
            target: uri.path_and_query().cloned().context(remedy)?,
            http1: Arc::default(),
            http2: http2::Shared::default(),
        }))
    }

    pub(super) fn has_query(&self) -> bool {
        self.target.query().is_some()
    }

    pub(super) fn is_at(&self, listener: SocketAddr) -> bool {
        self.dialer.reaches(listener)
    }

    /// The URL's own path and query.
    pub(super) fn own_uri(&self) -> Uri {
        self.target.to_string().parse().unwrap_or_default()
    }

    /// A client's path and query, under the URL's path.
    pub(super) fn uri_for(&self, asked: &Uri) -> Option<Uri> {
        match (self.target.path().trim_end_matches('/'), asked.path_and_query()) {
            ("", Some(_)) if asked.authority().is_none() => Some(asked.clone()),
            (prefix, rest) => {
                format!("{prefix}{}", rest.map_or("/".into(), ToString::to_string)).parse().ok()
            }
        }
    }

    /// Opens a connection, with TLS if the URL asks for it, and sends nothing.
    pub(crate) async fn probe(&self) -> anyhow::Result<()> {
        self.dialer.dial(Protocol::Http1).await.map(drop)
    }

    /// Sends a request whose URI is a path and query. It is given up after `timeout` with no progress either way, and
    /// so is its response's body. Cancelling it closes the request's connection or stream.
    pub(super) async fn send(
        &self,
        mut request: Request<Outgoing>,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Response<UpstreamBody>, Failure> {
        match protocol {
            Protocol::Http1 => {
                *request.version_mut() = http::Version::HTTP_11;
                let own_host =
                    || HeaderValue::from_str(self.authority.as_str()).expect("an authority is visible ASCII");
                request.headers_mut().entry(header::HOST).or_insert_with(own_host);
                self.http1.send(&self.dialer, request, timeout).await
            }
            Protocol::Http2 => {
                let host = request
                    .headers_mut()
                    .remove(header::HOST)
                    .and_then(|host| host.as_bytes().try_into().ok());
                let mut uri = std::mem::take(request.uri_mut()).into_parts();
                (uri.scheme, uri.authority) =
                    (Some(self.dialer.scheme()), host.or_else(|| Some(self.authority.clone())));
                *request.uri_mut() = Uri::from_parts(uri).map_err(|error| Failure::NotSent(error.into()))?;
                *request.version_mut() = http::Version::HTTP_2;
                Box::pin(self.http2.send(&self.dialer, request, timeout)).await
            }
        }
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.dialer.scheme(), self.authority, self.target.path().trim_end_matches('/'))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent(cause) => write!(f, "it could not be reached: {cause:#}"),
            Self::Lost(cause) => write!(f, "the connection broke: {cause:#}"),
            Self::Silent(timeout) => write!(f, "it was silent for {timeout:?}"),
        }
    }
}
