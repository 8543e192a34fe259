//! An HTTP client for one server. It never sends a request twice, and when a request fails it says whether the server
//! can have acted on it.
//!
//! [`Upstream::send`] gives the request to the pool in `http1` or `http2`, which opens connections through `connector`.
//! `response_body` then keeps the connection until the response has been read.

mod connector;
mod defer_write_error;
mod failure;
mod http1;
mod http2;
mod idle_timer;
mod request_body;
mod response_body;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Request, Response, Uri, header};

use self::connector::Connector;
pub(super) use self::connector::Protocol;
pub(super) use self::failure::Failure;
pub(super) use self::request_body::OutgoingBody;
use self::response_body::Source;
pub(super) use self::response_body::UpstreamBody;

#[derive(derive_more::Display)]
#[display("{scheme}://{authority}{}", target.path().trim_end_matches('/'))]
pub(crate) struct Upstream {
    connector: Connector,
    scheme: Scheme,
    authority: Authority,
    /// The URL's own path and query.
    target: PathAndQuery,
    http1: Arc<http1::Pool>,
    http2: http2::Pool,
}

impl Upstream {
    /// An error does not repeat the URL, which may hold a password.
    pub(crate) fn new(url: &str) -> anyhow::Result<Arc<Self>> {
        let remedy = "write a whole URL, such as http://127.0.0.1:3000";
        let uri: Uri = url.trim().parse().context(remedy)?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).context(remedy)?;
        ensure!(
            matches!(scheme.as_str(), "http" | "https"),
            "the scheme \"{scheme}\" is neither http nor https"
        );
        ensure!(!authority.as_str().contains('@'), "the URL may hold no user or password");
        let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
        ensure!(!has_bad_port && !authority.host().is_empty(), "the host or port is not valid; {remedy}");
        Ok(Arc::new(Self {
            connector: Connector::new(uri.clone())?,
            scheme: scheme.clone(),
            authority: authority.clone(),
            target: uri.path_and_query().cloned().context(remedy)?,
            http1: Arc::default(),
            http2: http2::Pool::default(),
        }))
    }

    pub(super) fn has_query(&self) -> bool {
        self.target.query().is_some()
    }

    /// Whether the URL points at `listener` on this machine, as far as can be told without a DNS lookup.
    pub(super) fn is_at(&self, listener: SocketAddr) -> bool {
        let port = self.authority.port_u16().unwrap_or(if self.scheme == Scheme::HTTPS { 443 } else { 80 });
        let ip = match self.authority.host().trim_matches(['[', ']']) {
            "localhost" => Ok(IpAddr::from([127, 0, 0, 1])),
            host => host.parse(),
        };
        port == listener.port()
            && ip.is_ok_and(|ip| ip == listener.ip() || (ip.is_loopback() && listener.ip().is_unspecified()))
    }

    /// The URL's own path and query.
    pub(super) fn own_uri(&self) -> Uri {
        self.target.to_string().parse().unwrap_or_default()
    }

    /// A client's path and query, prefixed with the URL's path.
    pub(super) fn uri_for(&self, requested: &Uri) -> Option<Uri> {
        match (self.target.path().trim_end_matches('/'), requested.path_and_query()) {
            ("", Some(_)) if requested.authority().is_none() => Some(requested.clone()),
            (prefix, rest) => {
                format!("{prefix}{}", rest.map_or("/".into(), ToString::to_string)).parse().ok()
            }
        }
    }

    /// Opens a connection, with TLS if the URL asks for it, and sends nothing.
    pub(crate) async fn probe(&self) -> anyhow::Result<()> {
        self.connector.connect(Protocol::Http1).await.map(drop)
    }

    /// Sends a request whose URI is a path and query. The request, and then its response's body, fail after `timeout`
    /// with no progress in either direction. Cancelling it closes the request's connection or stream.
    pub(super) async fn send(
        &self,
        mut request: Request<OutgoingBody>,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Response<UpstreamBody>, Failure> {
        match protocol {
            Protocol::Http1 => {
                *request.version_mut() = http::Version::HTTP_11;
                let default_host =
                    || HeaderValue::from_str(self.authority.as_str()).expect("an authority is visible ASCII");
                request.headers_mut().entry(header::HOST).or_insert_with(default_host);
                let (response, connection) = self.http1.send(&self.connector, request, timeout).await?;
                Ok(response
                    .map(|body| UpstreamBody::new(body, Source::Http1(connection, self.http1.clone()))))
            }
            Protocol::Http2 => {
                let host = request
                    .headers_mut()
                    .remove(header::HOST)
                    .and_then(|host| host.as_bytes().try_into().ok());
                let mut uri = std::mem::take(request.uri_mut()).into_parts();
                (uri.scheme, uri.authority) =
                    (Some(self.scheme.clone()), host.or_else(|| Some(self.authority.clone())));
                *request.uri_mut() = Uri::from_parts(uri).map_err(|error| Failure::NotSent(error.into()))?;
                *request.version_mut() = http::Version::HTTP_2;
                let (response, stream) = Box::pin(self.http2.send(&self.connector, request, timeout)).await?;
                Ok(response.map(|body| UpstreamBody::new(body, Source::Http2(stream))))
            }
        }
    }
}
