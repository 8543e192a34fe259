//! Translates the options that hosted services write for other drivers. sqlx would ignore those that it does not
//! know.

use std::time::Duration;

use onceward::store::StoreError;
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use url::Url;

/// What a URL can ask of TLS, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tls {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

/// The driver's options, and the time that connecting may take.
pub(super) fn parse(url: &str) -> Result<(MySqlConnectOptions, Option<Duration>), StoreError> {
    let invalid =
        |cause: &dyn std::fmt::Display| StoreError::setup(format!("the mysql URL is not valid: {cause}"));
    let given = Url::parse(url).map_err(|error| invalid(&error))?;
    let (mut url, mut asked, mut connect_timeout) = (given.clone(), Vec::new(), None);
    let (mut ca, mut certificate, mut key) = (None, None, None);
    url.set_query(None);
    for (name, value) in given.query_pairs() {
        let plain_name = plain(&name);
        match &*plain_name {
            "sslca" | "sslrootcert" => ca = Some(value),
            "sslcert" => certificate = Some(value),
            "sslkey" => key = Some(value),
            "connecttimeout" => {
                let seconds = value.parse().map_err(|_| invalid(&format!("`{name}` takes whole seconds")))?;
                connect_timeout = (seconds > 0).then(|| Duration::from_secs(seconds));
            }
            "charset" | "collation" | "socket" | "timezone" | "tlssniservername" | "statementcachecapacity" => {
                url.query_pairs_mut().append_pair(&name, &value);
            }
            // These tune other drivers' pools and types.
            "connectionlimit" | "pooltimeout" | "reconnect" | "parsetime" => {}
            _ => asked.extend(tls_asked_by(&plain_name, &plain(&value)).ok_or_else(|| {
                invalid(&format!(
                    "`{name}` has a value that can't be honoured: in its place write `ssl-mode` with disabled, \
                     preferred, required, verify_ca or verify_identity"
                ))
            })?),
        }
    }
    if key.is_none() && ca.is_none() && given.query_pairs().any(|(name, _)| name == "sslaccept") {
        // That is Prisma's name for the CA.
        ca = certificate.take();
    }
    if certificate.is_some() != key.is_some() {
        return Err(invalid(&"`ssl-cert` and `ssl-key` go together"));
    }
    if ca.is_some() && !asked.contains(&Tls::VerifyCa) {
        // sqlx trusts the system's roots beside the CA, so without the host name any public certificate would pass.
        asked.push(Tls::VerifyIdentity);
    }
    asked.extend(key.is_some().then_some(Tls::Required));
    let tls = asked.iter().copied().max().unwrap_or(Tls::Preferred);
    if tls >= Tls::Required && asked.contains(&Tls::Disabled) {
        return Err(invalid(&"one option turns TLS off and another needs it: leave one out"));
    }
    for (name, path) in [("ssl-ca", ca), ("ssl-cert", certificate), ("ssl-key", key)] {
        let Some(path) = path else { continue };
        let pem = std::fs::read(&*path)
            .map_err(|error| invalid(&format!("the file of `{name}` can't be read: {error}")))?;
        // sqlx would go on with the system's roots alone.
        if !String::from_utf8_lossy(&pem).contains("-----BEGIN ") {
            return Err(invalid(&format!("the file of `{name}` is not in PEM format")));
        }
        url.query_pairs_mut().append_pair(name, &path);
    }
    let mode = match tls {
        Tls::Disabled => MySqlSslMode::Disabled,
        Tls::Preferred => MySqlSslMode::Preferred,
        Tls::Required => MySqlSslMode::Required,
        Tls::VerifyCa => {
            tracing::warn!(
                "with `ssl-mode=verify_ca`, a certificate from any of the system's roots passes too, whatever its \
                 host: use `verify_identity`, or set SSL_CERT_FILE to your CA"
            );
            MySqlSslMode::VerifyCa
        }
        Tls::VerifyIdentity => MySqlSslMode::VerifyIdentity,
    };
    Ok((
        MySqlConnectOptions::from_url(&url).map_err(|error| invalid(&error))?.ssl_mode(mode),
        connect_timeout,
    ))
}

/// A name or a value without the case and the separators in which drivers differ.
fn plain(text: &str) -> String {
    text.replace(['-', '_', ' '], "").to_ascii_lowercase()
}

/// What an option asks for, which may be nothing, if it is understood.
fn tls_asked_by(name: &str, value: &str) -> Option<Option<Tls>> {
    Some(Some(match (name, value) {
        ("sslmode", "disabled" | "disable") | ("ssl" | "tls" | "usessl", "false" | "0") => Tls::Disabled,
        ("sslmode" | "tls", "preferred" | "prefer") => Tls::Preferred,
        ("sslmode", "required" | "require")
        | ("usessl" | "requiressl", "true" | "1")
        | ("sslaccept", "acceptinvalidcerts")
        | ("tls", "skipverify")
        | ("ssl", r#"{"rejectunauthorized":false}"#) => Tls::Required,
        ("sslmode", "verifyca") => Tls::VerifyCa,
        ("sslmode", "verifyidentity" | "verifyfull")
        | ("ssl" | "tls" | "verifyservercertificate" | "sslverifycert" | "sslverifyidentity", "true" | "1")
        | ("sslaccept", "strict")
        | ("ssl", r#"{"rejectunauthorized":true}"#) => Tls::VerifyIdentity,
        ("requiressl" | "verifyservercertificate" | "sslverifycert" | "sslverifyidentity", "false" | "0") => {
            return Some(None);
        }
        _ => return None,
    }))
}
