//! Opens connections, plain or with TLS.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::uri::{Authority, Scheme};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::Protocol;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Io = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(super) struct Dialer {
    host: String,
    port: u16,
    tls: Option<Tls>,
}

struct Tls {
    name: ServerName<'static>,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Dialer {
    pub(super) fn new(authority: &Authority, is_tls: bool) -> anyhow::Result<Self> {
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let port = authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        Ok(Self { tls: is_tls.then(|| Tls::new(&host)).transpose()?, host, port })
    }

    pub(super) fn scheme(&self) -> Scheme {
        if self.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP }
    }

    /// Whether it plainly dials this machine's `listener`.
    pub(super) fn reaches(&self, listener: SocketAddr) -> bool {
        let host =
            if self.host == "localhost" { Ok(IpAddr::from([127, 0, 0, 1])) } else { self.host.parse() };
        let is_same =
            |host: IpAddr| host == listener.ip() || (host.is_loopback() && listener.ip().is_unspecified());
        self.port == listener.port() && host.is_ok_and(is_same)
    }

    pub(super) async fn dial(&self, protocol: Protocol) -> anyhow::Result<Io> {
        let connect = async {
            let stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.tls else { return Ok(Either::Left(stream)) };
            let connector = if protocol == Protocol::Http2 { &tls.http2 } else { &tls.http1 };
            let stream = connector.connect(tls.name.clone(), stream).await.context("TLS")?;
            let agreed = stream.get_ref().1.alpn_protocol();
            ensure!(protocol == Protocol::Http1 || agreed == Some(b"h2"), "it does not speak HTTP/2");
            Ok(Either::Right(Box::new(stream)))
        };
        let late = || format!("no connection within {CONNECT_TIMEOUT:?}");
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await.ok().with_context(late)?
    }
}

impl Tls {
    fn new(host: &str) -> anyhow::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            !roots.is_empty(),
            "no CA certificate was found; install ca-certificates, or set SSL_CERT_FILE"
        );
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but it is the drivers' provider"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let config = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let offering = |protocol: &str| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.into()];
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { name: host.to_owned().try_into()?, http1: offering("http/1.1"), http2: offering("h2") })
    }
}
