//! TLS for the store's own connections, with libpq's meaning of `sslmode` and `sslrootcert`.

use std::fmt::Display;
use std::sync::Arc;

use onceward::store::StoreError;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use sqlx::postgres::PgSslMode;
use tokio_postgres::Config;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres_rustls::MakeRustlsConnect;

/// Certificates or a key.
pub(super) enum Pem {
    File(String),
    Text(String),
}

impl Pem {
    /// Reads the form in which sqlx prints one.
    pub(super) fn from_sqlx(text: String) -> Self {
        match text.strip_prefix("file: ") {
            Some(path) => Self::File(path.into()),
            None => Self::Text(text),
        }
    }

    /// All that it holds of one type, which is at least one. Errors show neither the text nor the path, which may be a
    /// key that was given in place of a path.
    fn read<T: PemObject>(&self, option: &str) -> Result<Vec<T>, StoreError> {
        let bytes = match self {
            Self::File(path) => std::fs::read(path).map_err(|error| unusable(option, error))?,
            Self::Text(text) => text.clone().into(),
        };
        let items = T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>();
        let items = items.ok().filter(|items| !items.is_empty());
        items.ok_or_else(|| unusable(option, "it must be in PEM form, and not encrypted"))
    }
}

/// Whose certificates are accepted.
pub(super) enum Trust {
    Anyone,
    System { checks_name: bool },
    Only { roots: Pem, checks_name: bool },
}

impl Trust {
    /// The value of `sslrootcert` that names the system's roots.
    pub(super) const SYSTEM: &str = "system";

    pub(super) fn new(mode: PgSslMode, roots: Option<Pem>) -> Result<Self, StoreError> {
        let checks_name = matches!(mode, PgSslMode::VerifyFull);
        Ok(match (mode, roots) {
            (_, Some(Pem::File(path))) if path == Self::SYSTEM => {
                if !checks_name {
                    return Err(StoreError::setup(
                        "sslrootcert=system needs sslmode=verify-full, since anyone can get a certificate from a \
                         public authority",
                    ));
                }
                Self::System { checks_name }
            }
            (PgSslMode::Disable | PgSslMode::Allow, _) => Self::Anyone,
            (_, Some(roots)) => Self::Only { roots, checks_name },
            (PgSslMode::VerifyCa | PgSslMode::VerifyFull, None) => Self::System { checks_name },
            (PgSslMode::Prefer | PgSslMode::Require, None) => Self::Anyone,
        })
    }

    fn check(&self) -> Result<Option<Check>, StoreError> {
        let (given, checks_name) = match self {
            Self::Anyone => return Ok(None),
            Self::System { checks_name } => (rustls_native_certs::load_native_certs().certs, *checks_name),
            Self::Only { roots, checks_name } => (roots.read("sslrootcert")?, *checks_name),
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(given.iter().cloned());
        if roots.is_empty() {
            return Err(StoreError::setup(
                "there is no root certificate to check the server against: name a file in sslrootcert, or install \
                 the system's",
            ));
        }
        Ok(Some(Check { roots, given, checks_name }))
    }
}

pub(super) struct Tls {
    pub(super) trust: Trust,
    pub(super) connector: MakeRustlsConnect,
}

impl Tls {
    pub(super) fn new(
        config: &Config,
        trust: Trust,
        certificate: Option<Pem>,
        key: Option<Pem>,
    ) -> Result<Self, StoreError> {
        #[allow(deprecated, reason = "ring is deprecated only for its lack of post-quantum key exchange")]
        let provider = Arc::new(ring::default_provider());
        let verifier =
            Verifier { check: trust.check()?, algorithms: provider.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(StoreError::setup)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut client = match (certificate, key) {
            _ if config.get_ssl_mode() == SslMode::Disable => builder.with_no_client_auth(),
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => builder
                .with_client_auth_cert(
                    certificate.read("sslcert")?,
                    key.read::<PrivateKeyDer>("sslkey")?.remove(0),
                )
                .map_err(|error| unusable("sslcert and sslkey", error))?,
            _ => return Err(StoreError::setup("sslcert and sslkey must be given together")),
        };
        if config.get_ssl_negotiation() == SslNegotiation::Direct {
            client.alpn_protocols = vec![b"postgresql".into()];
        }
        Ok(Self { trust, connector: MakeRustlsConnect::new(client) })
    }
}

#[derive(Debug)]
struct Verifier {
    check: Option<Check>,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Check {
    roots: RootCertStore,
    given: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(check) = &self.check else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(leaf)?;
        let all = self.algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &check.roots, intermediates, now, all) {
            // `openssl req -x509` makes a certificate that is its own authority, which webpki refuses as a leaf.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if check.given.contains(leaf) => {}
            outcome => outcome?,
        }
        if check.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn unusable(option: &str, cause: impl Display) -> StoreError {
    StoreError::setup(format!("can't use {option}: {cause}"))
}
