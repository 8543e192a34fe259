//! How to reach the server, from a URL or from sqlx's options.
//!
//! sqlx reads all that it knows, with the `PG*` variables and the password file, so that the store's connections and
//! the application's agree. The rest of libpq's options are read here.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use onceward::store::StoreError;
use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation, TargetSessionAttrs};
use url::{Url, form_urlencoded};

use super::tls::{Pem, Tls, Trust};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The options that sqlx does not know, and the variables that stand in for them.
const OWN_OPTIONS: [(&str, Option<&str>); 10] = [
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
];

/// Variables that ask for a protection that the store can't give, unless they have one of these values.
const REFUSED_VARIABLES: [(&str, &[&str]); 6] = [
    ("PGSSLCRL", &[]),
    ("PGSSLCRLDIR", &[]),
    ("PGREQUIREAUTH", &[]),
    ("PGREQUIREPEER", &[]),
    ("PGREQUIRESSL", &["0"]),
    ("PGSSLMINPROTOCOLVERSION", &["TLSv1", "TLSv1.1", "TLSv1.2"]),
];

/// One server that may be the primary. It is not `Debug`, since it holds a password.
pub(super) struct Host {
    /// For the application's connections.
    pub(super) options: PgConnectOptions,
    /// For the store's own.
    pub(super) config: Config,
    pub(super) tls: Tls,
}

impl Host {
    /// The host that these options name.
    pub(super) fn from_options(options: PgConnectOptions) -> Result<Self, StoreError> {
        Self::new(options, &Parameters::default(), false)
    }

    /// The hosts of a URL, of which there is at least one.
    pub(super) fn from_url(url: &str) -> Result<Vec<Self>, StoreError> {
        let mut parameters = Parameters::of(url)?;
        let mut list = |name| -> Vec<String> {
            let list = parameters.given.remove(name).unwrap_or_default();
            list.split(',').map(String::from).collect()
        };
        let lists = [("host", list("host")), ("hostaddr", list("hostaddr")), ("port", list("port"))];
        let count = lists[0].1.len().max(lists[1].1.len());
        if lists.iter().any(|(_, list)| list.len() != 1 && list.len() != count) {
            return Err(invalid("its lists of hosts, addresses and ports differ in length"));
        }
        let shared = parameters.for_sqlx();
        let host = |index: usize| {
            let own = lists.iter().map(|(name, list)| (name, &list[index % list.len()]));
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(&shared).extend_pairs(own.filter(|(_, value)| !value.is_empty()));
            let options: PgConnectOptions =
                format!("postgres:///?{}", query.finish()).parse().map_err(invalid)?;
            // PgBouncer refuses that setting, and the server's default is as exact.
            let host = Self::new(options.extra_float_digits(None), &parameters, count > 1)?;
            Ok(host.with_strict_options())
        };
        (0..count).map(host).collect()
    }

    fn new(options: PgConnectOptions, parameters: &Parameters, has_peers: bool) -> Result<Self, StoreError> {
        check_environment()?;
        // Only its URL shows the password and the certificates. sqlx panics if a name does not fit into that.
        let url = options.clone().host("host").username("user").database("name").to_url_lossy();
        let mut config = Config::new();
        config.user(options.get_username()).port(options.get_port());
        match (options.get_socket(), options.get_host()) {
            (Some(folder), _) => config.host(folder.to_string_lossy()),
            (None, host) => config.host(host.trim_start_matches('[').trim_end_matches(']')),
        };
        if let Some(address) = query_value(&url, "hostaddr").filter(|_| !is_socket(&options)) {
            config.hostaddr(address.parse().map_err(invalid)?);
        }
        if let Some(password) = url.password() {
            config.password(percent_decode_str(password).collect::<Vec<_>>());
        }
        if let Some(database) = options.get_database() {
            config.dbname(database);
        }
        if let Some(name) = options.get_application_name() {
            config.application_name(name);
        }
        if let Some(settings) = options.get_options() {
            config.options(settings);
        }
        config.ssl_mode(match options.get_ssl_mode() {
            PgSslMode::Disable | PgSslMode::Allow => SslMode::Disable,
            PgSslMode::Prefer => SslMode::Prefer,
            PgSslMode::Require | PgSslMode::VerifyCa | PgSslMode::VerifyFull => SslMode::Require,
        });
        parameters.apply(&mut config, has_peers)?;
        let pem = |name| query_value(&url, name).filter(|text| !text.is_empty()).map(Pem::from_sqlx);
        let trust = Trust::new(options.get_ssl_mode(), pem("sslrootcert"))?;
        let tls = Tls::new(&config, trust, pem("sslcert"), pem("sslkey"))?;
        Ok(Self { options, config, tls })
    }

    /// Makes sqlx check the server wherever the URL asks for a check that sqlx would pass over.
    fn with_strict_options(mut self) -> Self {
        let is_unchecked = matches!(self.options.get_ssl_mode(), PgSslMode::Prefer | PgSslMode::Require);
        self.options = match self.tls.trust {
            // sqlx always trusts the system's roots, and would take the word for a file.
            Trust::System { .. } => self.options.ssl_root_cert_from_pem(Vec::new()),
            Trust::Only { .. } if is_unchecked && self.config.get_ssl_mode() == SslMode::Require => {
                self.options.ssl_mode(PgSslMode::VerifyCa)
            }
            // sqlx has no channel binding, so the certificate has to show who the server is.
            _ if is_unchecked && self.config.get_channel_binding() == ChannelBinding::Require => {
                self.options.ssl_mode(PgSslMode::VerifyFull)
            }
            _ => self.options,
        };
        self
    }
}

/// `host:port`, with a socket's folder as the host.
pub(super) fn address(options: &PgConnectOptions) -> String {
    let host = options.get_socket().map_or(options.get_host().into(), |folder| folder.to_string_lossy());
    format!("{host}:{}", options.get_port())
}

/// All that a URL says, as libpq's keywords.
#[derive(Default)]
struct Parameters {
    given: HashMap<String, String>,
    /// The server's settings, which add up.
    settings: Vec<(String, String)>,
}

impl Parameters {
    /// The `url` crate can read neither several hosts nor a user with no host.
    fn of(url: &str) -> Result<Self, StoreError> {
        let rest = url.split_once("//").unwrap_or_default().1;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = place.split_once('/').unwrap_or((place, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = hosts
            .split(',')
            .map(|host| host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, "")))
            .unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));

        let mut parameters = Self::default();
        let parts = [
            ("user", user),
            ("password", password),
            ("host", &hosts),
            ("port", &ports),
            ("dbname", database),
        ];
        for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            let value = percent_decode_str(value).decode_utf8();
            parameters.set(name, &value.map_err(|_| invalid(format!("its {name} is not UTF-8")))?);
        }
        let mut asks_for_tls = false;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (&*name, &*value) {
                ("ssl-mode", _) => parameters.set("sslmode", &value),
                ("ssl-root-cert" | "ssl-ca", _) => parameters.set("sslrootcert", &value),
                ("ssl", "true") => asks_for_tls = true,
                ("pgbouncer", "true") => parameters.set("statement-cache-capacity", "0"),
                // `supa` is a label that Supabase's integrations add.
                ("ssl" | "pgbouncer", "false") | ("supa", _) => {}
                ("ssl" | "pgbouncer", _) => return Err(invalid(format!("{name} must be true or false"))),
                _ if name.starts_with("options") => parameters.settings.push((name.into(), value.into())),
                _ => parameters.set(&name, &value),
            }
        }
        if asks_for_tls {
            let mode = parameters.given.entry("sslmode".into()).or_insert("require".into());
            if ["disable", "allow", "prefer"].contains(&mode.as_str()) {
                return Err(invalid(format!("ssl=true contradicts sslmode={mode}")));
            }
        }
        Ok(parameters)
    }

    fn set(&mut self, name: &str, value: &str) {
        self.given.insert(name.into(), value.into());
    }

    fn get(&self, name: &str, variable_name: Option<&str>) -> Option<String> {
        self.given.get(name).cloned().or_else(|| variable(variable_name?))
    }

    /// The options that sqlx knows.
    fn for_sqlx(&self) -> Vec<(String, String)> {
        let mut known = self.given.clone();
        known.retain(|name, _| OWN_OPTIONS.iter().all(|(own, _)| own != name));
        let mode = match self.get("sslmode", Some("PGSSLMODE")) {
            // sqlx would pass over a variable that it can't read.
            Some(mode) => Some(mode),
            None => match self.get("sslrootcert", Some("PGSSLROOTCERT")).as_deref() {
                Some(Trust::SYSTEM) => Some("verify-full".into()),
                // Otherwise whoever answers could skip the check by offering no TLS.
                Some(_) if self.given.contains_key("sslrootcert") => Some("require".into()),
                _ => None,
            },
        };
        known.extend(mode.map(|mode| ("sslmode".into(), mode)));
        known.into_iter().chain(self.settings.iter().cloned()).collect()
    }

    /// Sets the options that sqlx does not know.
    fn apply(&self, config: &mut Config, has_peers: bool) -> Result<(), StoreError> {
        // A call that waits for a server that has vanished keeps its connection until these end it.
        config.keepalives_idle(Duration::from_secs(5)).keepalives_interval(Duration::from_secs(2));
        config.keepalives_retries(5).tcp_user_timeout(Duration::from_secs(15));
        config.connect_timeout(CONNECT_TIMEOUT);
        if has_peers {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        for (name, variable_name) in OWN_OPTIONS {
            let Some(value) = self.get(name, variable_name) else { continue };
            let one_of = |values| Err(invalid(format!("{name} must be {values}")));
            let seconds = || number::<u16>(name, &value).map(|seconds| Duration::from_secs(seconds.into()));
            match (name, value.as_str()) {
                ("channel_binding", "disable") => config.channel_binding(ChannelBinding::Disable),
                ("channel_binding", "prefer") => config.channel_binding(ChannelBinding::Prefer),
                ("channel_binding", "require") => config.channel_binding(ChannelBinding::Require),
                ("channel_binding", _) => return one_of("disable, prefer or require"),
                ("target_session_attrs", "read-write" | "primary") => {
                    config.target_session_attrs(TargetSessionAttrs::ReadWrite)
                }
                ("target_session_attrs", "any") => continue,
                ("target_session_attrs", _) => {
                    return one_of("read-write, primary or any, since a store needs the primary");
                }
                ("sslnegotiation", "postgres") | ("gssencmode", "disable" | "prefer") => continue,
                ("sslnegotiation", "direct") => config.ssl_negotiation(SslNegotiation::Direct),
                ("sslnegotiation", _) => return one_of("postgres or direct"),
                ("gssencmode", _) => return one_of("disable or prefer, since the store has no GSSAPI"),
                ("keepalives", _) => config.keepalives(number::<u8>(name, &value)? != 0),
                // Zero asks for the default.
                _ if number::<u32>(name, &value)? == 0 => continue,
                ("connect_timeout", _) => config.connect_timeout(seconds()?),
                ("keepalives_idle", _) => config.keepalives_idle(seconds()?),
                ("keepalives_interval", _) => config.keepalives_interval(seconds()?),
                ("keepalives_count", _) => config.keepalives_retries(number(name, &value)?),
                _ => config.tcp_user_timeout(Duration::from_millis(number(name, &value)?)),
            };
        }
        Ok(())
    }
}

fn check_environment() -> Result<(), StoreError> {
    for (name, harmless) in REFUSED_VARIABLES {
        if variable(name).is_some_and(|value| !harmless.contains(&value.as_str())) {
            return Err(StoreError::setup(format!(
                "{name} asks for a protection that the PostgreSQL store does not have: unset it, and use \
                 sslmode=verify-full"
            )));
        }
    }
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_socket(options: &PgConnectOptions) -> bool {
    options.get_socket().is_some() || options.get_host().starts_with('/')
}

fn query_value(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into())
}

fn number<T: FromStr<Err: Display>>(name: &str, value: &str) -> Result<T, StoreError> {
    value.parse().map_err(|error| invalid(format!("{name} must be a whole number: {error}")))
}

fn invalid(cause: impl Display) -> StoreError {
    StoreError::setup(format!("the postgres URL is not valid: {cause}"))
}
