//! Reads a URL. An error quotes no part of it that could be a piece of a password.

use std::fmt::Display;
use std::str::FromStr;

use ::url::{Host, Url};
use onceward::store::StoreError;
use percent_encoding::percent_decode_str;
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, TlsCertificates,
};

use crate::options::{RedisOptions, Topology};

const SCHEMES: &str = "it must start with redis://, redis+cluster:// or redis+sentinel:// (rediss for TLS)";
const OPTIONS: &str =
    "volatile, appendfsync, tls, db, ca_file, cert_file, key_file, sentinel_username and sentinel_password";
/// Options that tune other clients. None bears on security, or on where the records are.
const IGNORED: [&str; 12] = [
    "client_name",
    "connect_timeout",
    "decode_responses",
    "dial_timeout",
    "family",
    "health_check_interval",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
    "timeout",
];

impl RedisOptions {
    /// Whether the URL's scheme names Redis or Valkey.
    pub fn accepts(url: &str) -> bool {
        split_scheme(url).is_some()
    }
}

/// Whether the scheme asks for TLS, its suffix such as `+cluster`, and the text after it.
fn split_scheme(url: &str) -> Option<(bool, String, &str)> {
    let (scheme, rest) = url.trim().split_once(':')?;
    let scheme = scheme.to_ascii_lowercase();
    let (name, suffix) = scheme.split_at(scheme.find('+').unwrap_or(scheme.len()));
    matches!(name, "redis" | "rediss" | "valkey" | "valkeys")
        .then(|| (matches!(name, "rediss" | "valkeys"), suffix.into(), rest))
}

impl FromStr for RedisOptions {
    type Err = StoreError;

    fn from_str(url: &str) -> Result<Self, StoreError> {
        // A list of hosts is no URL authority, so the parts are cut here and each host is parsed alone.
        let (tls, kind, rest) = split_scheme(url).ok_or_else(|| invalid(SCHEMES))?;
        let rest = rest.strip_prefix("//").ok_or_else(|| invalid(SCHEMES))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.contains('@') || query.contains('@') || url.contains('#') {
            return Err(invalid("in a password or an option, write / ? # @ as %2F %3F %23 %40"));
        }
        let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        let path = path.trim_end_matches('/');
        let query = Query::parse(query)?;
        let tls = query.tls(tls)?;
        let server_login = login(&decode(user)?, &decode(password)?)?;

        let (topology, seed_login, default_port) = match kind.as_str() {
            "" if hosts.contains(',') => {
                return Err(invalid("several hosts need redis+cluster:// or redis+sentinel://"));
            }
            "" => (Topology::Standalone, server_login.set_db(query.database(path)?), 6379),
            "+cluster" if query.database(path)? != 0 => return Err(invalid("a cluster has only database 0")),
            "+cluster" => (Topology::Cluster, server_login, 6379),
            "+sentinel" => {
                let (service, db) = path.split_once('/').unwrap_or((path, ""));
                if service.is_empty() {
                    return Err(invalid("the service is missing: write redis+sentinel://HOST:PORT/SERVICE"));
                }
                let topology = Topology::Sentinel {
                    service: decode(service)?,
                    login: server_login.set_db(query.database(db)?),
                };
                (topology, login(&query.sentinel_username, &query.sentinel_password)?, 26379)
            }
            _ => return Err(invalid(SCHEMES)),
        };
        if kind != "+sentinel" && !(query.sentinel_username.is_empty() && query.sentinel_password.is_empty())
        {
            return Err(invalid("sentinel_username and sentinel_password need redis+sentinel://"));
        }
        let certificates = query.certificates(tls)?;
        let seeds = hosts.split(',').map(|host| {
            let info = address(host.trim(), default_port, tls)?.into_connection_info().map_err(invalid)?;
            let info = info.set_redis_settings(seed_login.clone());
            match &certificates {
                Some(certificates) => Client::build_with_tls(info, certificates.clone()).map_err(invalid),
                None => Client::open(info).map_err(invalid),
            }
        });
        let options = Self::new(topology, seeds.collect::<Result<Vec<_>, _>>()?);
        Ok(options.volatile(query.volatile).appendfsync_always(query.assume_fsync))
    }
}

#[derive(Default)]
struct Query {
    volatile: bool,
    assume_fsync: bool,
    /// What the options say about TLS, each time that they do.
    tls: Vec<bool>,
    wants_verification: bool,
    db: Option<i64>,
    ca: Option<Vec<u8>>,
    cert: Option<Vec<u8>>,
    key: Option<Vec<u8>>,
    sentinel_username: String,
    sentinel_password: String,
}

impl Query {
    fn parse(text: &str) -> Result<Self, StoreError> {
        let mut query = Self::default();
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = decode(value)?;
            let file =
                || std::fs::read(&value).map_err(|error| invalid(format!("{name} {value:?}: {error}")));
            let word = value.to_ascii_lowercase();
            let flag = || word.parse().map_err(|_| invalid(format!("{name} must be true or false")));
            match name {
                "volatile" => query.volatile = flag()?,
                "appendfsync" if word == "always" => query.assume_fsync = true,
                "appendfsync" => return Err(invalid("appendfsync can only be always; else see volatile")),
                "tls" | "ssl" => query.tls.push(flag()?),
                "ssl_cert_reqs" | "ssl_check_hostname" => {
                    if !matches!(&*word, "required" | "cert_required" | "true") {
                        return Err(invalid(format!(
                            "the server's certificate is always verified: remove {name}, and name its authority \
                             in ca_file"
                        )));
                    }
                    query.wants_verification = true;
                }
                "db" => query.db = Some(database(&value)?),
                "ca_file" | "ssl_ca_certs" => query.ca = Some(file()?),
                "cert_file" | "ssl_certfile" => query.cert = Some(file()?),
                "key_file" | "ssl_keyfile" => query.key = Some(file()?),
                _ if IGNORED.contains(&name) => {}
                "sentinel_username" => query.sentinel_username = value,
                "sentinel_password" => query.sentinel_password = value,
                _ if !query.sentinel_password.is_empty() => {
                    return Err(invalid(format!(
                        "an unknown option follows sentinel_password (write & in it as %26); there are {OPTIONS}"
                    )));
                }
                _ => return Err(invalid(format!("unknown option {name:?}; there are {OPTIONS}"))),
            }
        }
        Ok(query)
    }

    /// Whether to use TLS. Whatever asks for it is obeyed, or the URL is refused.
    fn tls(&self, by_scheme: bool) -> Result<bool, StoreError> {
        match by_scheme || self.tls.contains(&true) {
            true if self.tls.contains(&false) => Err(invalid("it asks for TLS, and tls or ssl is false")),
            false if self.wants_verification => {
                Err(invalid("ssl_cert_reqs and ssl_check_hostname need TLS: write rediss for redis"))
            }
            tls => Ok(tls),
        }
    }

    fn database(&self, path: &str) -> Result<i64, StoreError> {
        match (self.db, database(path)?) {
            (Some(db), in_path) if !path.is_empty() && db != in_path => {
                Err(invalid("the path and the option db name different databases"))
            }
            (db, in_path) => Ok(db.unwrap_or(in_path)),
        }
    }

    fn certificates(&self, tls: bool) -> Result<Option<TlsCertificates>, StoreError> {
        let client_tls = match (self.cert.clone(), self.key.clone()) {
            (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
            (None, None) => None,
            _ => return Err(invalid("cert_file and key_file go together")),
        };
        match (tls, client_tls.is_some() || self.ca.is_some()) {
            (_, false) => Ok(None),
            (true, true) => Ok(Some(TlsCertificates { client_tls, root_cert: self.ca.clone() })),
            (false, true) => Err(invalid("ca_file, cert_file and key_file need TLS: write rediss for redis")),
        }
    }
}

fn address(text: &str, default_port: u16, tls: bool) -> Result<ConnectionAddr, StoreError> {
    let url = Url::parse(&format!("redis://{text}")).map_err(invalid)?;
    let host = match url.host().ok_or_else(|| invalid("a host is missing"))? {
        Host::Ipv6(ip) => ip.to_string(),
        host => host.to_string(),
    };
    let port = url.port().unwrap_or(default_port);
    Ok(if tls {
        ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
    } else {
        ConnectionAddr::Tcp(host, port)
    })
}

fn login(user: &str, password: &str) -> Result<RedisConnectionInfo, StoreError> {
    let login = RedisConnectionInfo::default();
    match (user, password) {
        ("", "") => Ok(login),
        ("", _) => Ok(login.set_password(password)),
        // The driver would connect as the default user, and the lone word is often meant as the password.
        (_, "") => Err(invalid("a user has no password: write USER:PASSWORD@, or :PASSWORD@ with no user")),
        _ => Ok(login.set_username(user).set_password(password)),
    }
}

fn database(text: &str) -> Result<i64, StoreError> {
    if text.is_empty() {
        return Ok(0);
    }
    text.parse::<u32>().map(i64::from).map_err(|_| invalid("the database must be a number"))
}

fn decode(text: &str) -> Result<String, StoreError> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| invalid("a %-escape is not UTF-8"))?.into_owned())
}

fn invalid(cause: impl Display) -> StoreError {
    StoreError::setup(format!("invalid Redis URL: {cause}"))
}
