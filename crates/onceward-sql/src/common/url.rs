//! Parses a SQL store's URL into its dialect, the options that all dialects take, and the part for the driver.

use std::time::Duration;

use onceward::store::{StoreError, StoreErrorKind};
use url::form_urlencoded;

use super::table::Table;

/// How long opening may take, the wait for another instance's migration included.
pub(crate) const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

const SERVER_OPTIONS: &str =
    "table schema volatile sslmode ssl-mode ssl-ca sslcert ssl-cert sslkey ssl-key statement-cache-capacity";
const POSTGRES_OPTIONS: &str = "sslrootcert ssl-root-cert host hostaddr port dbname user password application_name \
    options connect_timeout channel_binding target_session_attrs keepalives keepalives_idle keepalives_interval \
    keepalives_count tcp_user_timeout sslnegotiation gssencmode ssl pgbouncer supa";
const MYSQL_OPTIONS: &str = "sslca tls-sni-servername charset collation socket timezone time-zone sslMode ssl_mode \
    ssl_ca ssl_cert ssl_key sslrootcert sslaccept ssl tls useSSL requireSSL verifyServerCertificate ssl_verify_cert \
    ssl_verify_identity connect_timeout connect-timeout connection_limit pool_timeout reconnect parseTime";

/// A store URL, split into our part and the driver's. It is not `Debug`, since it may hold a password.
pub(crate) struct SqlUrl {
    pub(crate) kind: Kind,
    pub(crate) table: Table,
    /// Whether the operator has accepted that records may be lost.
    pub(crate) volatile: bool,
    /// The URL without `table`, `schema` and `volatile`, and with its scheme in lower case.
    pub(crate) url: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sqlite,
    Postgres,
    Mysql,
}

impl Kind {
    /// The dialect that the URL's scheme names, and the text after the scheme.
    pub(crate) fn split(url: &str) -> Option<(Self, &str)> {
        let (scheme, rest) = url.trim().split_once(':')?;
        match scheme.to_ascii_lowercase().as_str() {
            "sqlite" | "sqlite3" => Some((Self::Sqlite, rest)),
            "postgres" | "postgresql" => Some((Self::Postgres, rest)),
            "mysql" | "mariadb" => Some((Self::Mysql, rest)),
            _ => None,
        }
    }

    /// Its cargo feature, which is also its usual scheme.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
        }
    }

    /// Refuses an option that sqlx does not know. It would ignore it, and on PostgreSQL log it with its value.
    fn check_option(self, name: &str) -> Result<(), String> {
        let own = match self {
            // sqlx refuses these by itself.
            Self::Sqlite => return Ok(()),
            Self::Postgres if name.starts_with("options[") && name.ends_with(']') => return Ok(()),
            Self::Postgres => POSTGRES_OPTIONS,
            Self::Mysql => MYSQL_OPTIONS,
        };
        let known = SERVER_OPTIONS.split(' ').chain(own.split(' '));
        if known.clone().any(|option| option == name) {
            Ok(())
        } else {
            Err(known.collect::<Vec<_>>().join(", "))
        }
    }
}

impl SqlUrl {
    pub(crate) fn parse(url: &str) -> Result<Self, StoreError> {
        let (kind, rest) = Kind::split(url).ok_or_else(|| {
            StoreError::setup("a SQL store's URL starts with sqlite://, postgres:// or mysql://")
        })?;
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        if kind != Kind::Sqlite {
            check_authority(place, query)?;
        }
        let (mut table, mut schema, mut volatile) = (Table::default(), None, false);
        let mut others = form_urlencoded::Serializer::new(String::new());
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            kind.check_option(&name).map_err(|known| {
                // With a bare `?` in a password, the name is a piece of it.
                let hidden = query.contains('@') && !place.contains('@');
                let option =
                    if hidden { "an unknown option".into() } else { format!("the unknown option {name:?}") };
                StoreError::setup(format!("the {} URL has {option}; it takes {known}", kind.name()))
            })?;
            match &*name {
                "table" => table = Table::new(&value)?,
                "schema" => schema = Some(value),
                "volatile" => {
                    volatile =
                        value.parse().map_err(|_| StoreError::setup("`volatile` must be true or false"))?;
                }
                _ => _ = others.append_pair(&name, &value),
            }
        }
        if let Some(schema) = schema {
            table = table.in_schema(&schema)?;
        }
        let others = others.finish();
        let mark = if others.is_empty() { "" } else { "?" };
        Ok(Self { kind, table, volatile, url: format!("{}:{place}{mark}{others}", kind.name()) })
    }

    /// Parses a URL that must be of this kind.
    pub(crate) fn parse_as(url: &str, kind: Kind) -> Result<Self, StoreError> {
        let target = Self::parse(url)?;
        if target.kind != kind {
            return Err(StoreError::setup(format!("this store's URL must start with {}://", kind.name())));
        }
        Ok(target)
    }
}

/// A password with a bare `/`, `?` or `#` ends the authority early, and its pieces would then be shown as the
/// port, the database or an option.
fn check_authority(place: &str, query: &str) -> Result<(), StoreError> {
    let Some(place) = place.strip_prefix("//") else {
        return Err(StoreError::setup("the store's URL lacks the // after its scheme"));
    };
    let (authority, path) = place.split_at(place.find(['/', '#']).unwrap_or(place.len()));
    let in_name = query.split('&').any(|pair| pair.split('=').next().is_some_and(|name| name.contains('@')));
    if in_name || (authority.contains(':') && path.contains('@')) {
        return Err(StoreError::setup(
            "the store's URL has an @ after its host: in a password or a name, write / as %2F, ? as %3F, # as %23 \
             and @ as %40",
        ));
    }
    Ok(())
}

/// Bounds the time that `opening` takes, and names the place in its error.
pub(crate) async fn open_with_timeout<T>(
    location: &str,
    opening: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let late = || StoreError::not_applied(format!("no answer within {} s", OPEN_TIMEOUT.as_secs()));
    tokio::time::timeout(OPEN_TIMEOUT, opening).await.unwrap_or_else(|_| Err(late())).map_err(|error| {
        let kind = match error.kind() {
            StoreErrorKind::Setup => StoreErrorKind::Setup,
            _ => StoreErrorKind::NotApplied,
        };
        StoreError::new(kind, format!("can't open the store {location}: {error}")).with_source(error)
    })
}
