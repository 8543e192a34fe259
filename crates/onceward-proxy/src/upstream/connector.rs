//! Opens connections, plain or with TLS. hyper-util and hyper-rustls do the work. This adds one timeout for the
//! lookup, the connect and the TLS handshake together, and refuses a TLS server that does not agree to HTTP/2.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http::Uri;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tower::ServiceExt;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on the size of a response's head, in either protocol.
pub(super) const MAX_HEAD_SIZE: usize = 128 << 10;

pub(super) type Io = MaybeHttpsStream<TokioIo<TcpStream>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
}

pub(super) struct Connector {
    url: Uri,
    tls: ClientConfig,
}

impl Connector {
    pub(super) fn new(url: Uri) -> anyhow::Result<Self> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but the drivers use it")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let tls = if url.scheme_str() == Some("https") {
            // A host that no certificate can name fails at start-up, not at each request.
            ServerName::try_from(url.host().unwrap_or_default().trim_matches(['[', ']']))?;
            let remedy = "no CA certificate was found; install ca-certificates, or set SSL_CERT_FILE";
            tls.with_native_roots().ok().context(remedy)?
        } else {
            tls.with_root_certificates(RootCertStore::empty())
        };
        Ok(Self { url, tls: tls.with_no_client_auth() })
    }

    pub(super) async fn connect(&self, protocol: Protocol) -> anyhow::Result<Io> {
        let (mut tcp, mut tls) = (HttpConnector::new(), self.tls.clone());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tls.alpn_protocols = vec![if protocol == Protocol::Http2 { "h2" } else { "http/1.1" }.into()];
        let connecting = HttpsConnector::from((tcp, tls)).oneshot(self.url.clone());
        let io = tokio::time::timeout(CONNECT_TIMEOUT, connecting)
            .await
            .map_err(|_| anyhow!("no connection within {CONNECT_TIMEOUT:?}"))?
            // The TCP connector has an error type of its own, so an I/O error comes from the handshake.
            .map_err(|error| match error.downcast::<io::Error>() {
                Ok(error) => anyhow!(error).context("TLS"),
                Err(error) => anyhow::Error::from_boxed(error),
            })?;
        if protocol == Protocol::Http2 && matches!(io, Io::Https(_)) {
            ensure!(io.connected().is_negotiated_h2(), "it does not speak HTTP/2");
        }
        Ok(io)
    }
}
