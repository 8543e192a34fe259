//! PostgreSQL's URLs as providers hand them out, on a server with TLS.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::LazyLock;

use onceward::store::{Reply, Store, StoreError, StoreErrorKind};
use onceward_servers::{PASSWORD, Postgres, free_port};
use onceward_sql::{PostgresStore, Table};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tempfile::TempDir;

use crate::fixture::*;

const ODD_PASSWORD: &str = "p@ss/w+rd %2F:#?é";

/// A server whose certificate is for `localhost`, and a folder with its socket and the clients' files.
struct Secure {
    server: Postgres,
    folder: TempDir,
}

static SECURE: LazyLock<Secure> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    let (ours, other) = (authority("ours"), authority("other"));
    let [(server_cert, server_key), (client_cert, client_key)] = ["localhost", "certified"].map(|name| {
        let key = KeyPair::generate().unwrap();
        (named(name).signed_by(&key, &ours).unwrap().pem(), key.serialize_pem())
    });
    for (name, text) in
        [("ca", ours.pem()), ("other", other.pem()), ("cert", client_cert), ("key", client_key)]
    {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let rules = "local all all scram-sha-256\nhostssl all certified all cert\nhostssl all trusted all trust\n\
                 hostssl all all all scram-sha-256";
    let server = Postgres::start_with_files(
        &["-c", "ssl=on", "-c", "ssl_ca_file=ca", "-k", folder.path().to_str().unwrap()],
        &[
            ("server.crt", &server_cert),
            ("server.key", &server_key),
            ("ca", &ours.pem()),
            ("pg_hba.conf", rules),
        ],
    );
    server.admin(&format!(
        "CREATE USER certified SUPERUSER; CREATE USER trusted SUPERUSER; \
         CREATE USER \"me@corp\" SUPERUSER PASSWORD '{ODD_PASSWORD}'"
    ));
    Secure { server, folder }
});

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = named(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Puts the server's port, folder and login into a text.
fn fill(text: &str) -> String {
    let folder = SECURE.folder.path().to_str().unwrap();
    text.replace("PORT", &SECURE.server.port().to_string())
        .replace("LOGIN", &format!("onceward:{PASSWORD}"))
        .replace("ENCODED_DIR", &folder.replace('/', "%2F"))
        .replace("DIR", folder)
}

/// Opens a store, and writes through it.
async fn open(url: &str) -> Result<PostgresStore, StoreError> {
    let store = PostgresStore::open(&fill(url)).await?;
    assert_eq!(store.apply(&[claim()]).await?, [Reply::Applied]);
    Ok(store)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn urls_open_as_providers_write_them() {
    let odd: String = url::form_urlencoded::byte_serialize(ODD_PASSWORD.as_bytes()).collect();
    let (odd, closed) = (odd.replace('+', "%20"), free_port());
    for url in [
        "postgres://LOGIN@127.0.0.1:PORT/postgres",
        "postgresql://LOGIN@127.0.0.1:PORT/postgres?sslmode=require&channel_binding=require&connect_timeout=10",
        "postgres://LOGIN@127.0.0.1:PORT/postgres?sslmode=require&pgbouncer=true&supa=base-pooler.x",
        "postgres://LOGIN@127.0.0.1:PORT/postgres?ssl=true&gssencmode=disable&target_session_attrs=primary",
        "postgres://LOGIN@127.0.0.1:PORT/postgres?keepalives=1&keepalives_idle=30&keepalives_count=3&tcp_user_timeout=0",
        "postgres://LOGIN@localhost:PORT/postgres?sslmode=verify-full&sslrootcert=DIR/ca",
        "postgres://LOGIN@localhost:PORT/postgres?hostaddr=127.0.0.1&ssl-mode=verify-full&ssl-ca=DIR/ca",
        "postgres://LOGIN@127.0.0.1:PORT/postgres?sslmode=verify-ca&sslrootcert=DIR/ca",
        "postgres://certified@127.0.0.1:PORT/postgres?sslmode=require&sslrootcert=DIR/ca&sslcert=DIR/cert&sslkey=DIR/key",
        "postgres://LOGIN@/postgres?host=DIR&port=PORT",
        "postgres://LOGIN@ENCODED_DIR:PORT/postgres",
        &format!("postgres://me%40corp:{odd}@127.0.0.1:PORT/postgres"),
        &format!("postgres://?host=127.0.0.1&port=PORT&dbname=postgres&user=me@corp&password={odd}"),
        &format!(
            "postgres://LOGIN@[::ffff:127.0.0.1]:{closed},127.0.0.1:PORT/postgres?target_session_attrs=read-write"
        ),
        &format!("postgres://LOGIN@/postgres?host=127.0.0.1,localhost&port={closed},PORT"),
    ] {
        let store = open(url).await.unwrap_or_else(|error| panic!("{url}: {error}"));
        assert!(!store.location().contains(PASSWORD));
        let pool = store.pool();
        if url.contains("channel_binding") {
            // sqlx can't bind, so it checks the certificate instead.
            assert!(matches!(store.connect_options().get_ssl_mode(), PgSslMode::VerifyFull));
            continue;
        }
        pool.acquire().await.unwrap_or_else(|error| panic!("the pool of {url}: {error}"));
        let second =
            PostgresStore::from_pool(&pool).await.unwrap_or_else(|error| panic!("from {url}: {error}"));
        assert_eq!(second.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_application_name_and_the_options_reach_the_server() {
    let (server, url) = (Postgres::shared(), Postgres::shared().new_database());
    server.sql(&url, "CREATE SCHEMA ops");
    let options =
        "application_name=my%20shop&options=-c%20search_path%3Dops&options[synchronous_commit]=local";
    let store = PostgresStore::open(&format!("{url}?{options}")).await.unwrap();
    assert!(store.durability().await.unwrap().detail.contains("synchronous_commit=local"));
    assert_eq!(server.sql(&url, "SELECT count(*) FROM ops.onceward_records"), "0");
    assert_ne!(server.admin("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'my shop'"), "0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_option_that_asks_for_security_is_honoured_or_refused() {
    let (secure, plain) = ("postgres://LOGIN@127.0.0.1:PORT/postgres", Postgres::shared().new_database());
    for (base, options, cause) in [
        (secure, "sslmode=require&sslrootcert=DIR/other", "UnknownIssuer"),
        (secure, "sslmode=prefer&sslrootcert=DIR/other", "UnknownIssuer"),
        (secure, "sslmode=verify-full&sslrootcert=DIR/ca", "not valid for name"),
        (secure, "sslmode=require&sslrootcert=DIR/missing", "sslrootcert"),
        (secure, "sslmode=require&sslrootcert=DIR/key", "PEM"),
        (secure, "sslmode=verify-ca", "certificate"),
        (secure, "sslrootcert=system", "certificate"),
        (secure, "sslrootcert=system&sslmode=require", "verify-full"),
        (secure, "sslmode=verify", "verify"),
        (secure, "sslmode=disable", "no encryption"),
        (secure, "user=certified", "certificate"),
        (secure, "sslcert=DIR/cert", "together"),
        (secure, "user=trusted&channel_binding=require", "channel binding"),
        (secure, "channel_binding=required", "channel_binding"),
        (secure, "gssencmode=require", "GSSAPI"),
        (secure, "sslcrl=DIR/ca", "sslcrl"),
        (secure, "require_auth=scram-sha-256", "require_auth"),
        (secure, "target_session_attrs=standby", "primary"),
        (secure, "connect_timeout=soon", "connect_timeout"),
        (secure, "host=127.0.0.1,localhost&port=PORT,PORT,PORT", "differ in length"),
        (&plain, "sslmode=require", "does not support TLS"),
        (&plain, "ssl=true", "does not support TLS"),
        (&plain, "ssl=true&sslmode=prefer", "contradicts"),
        (&plain, "sslrootcert=DIR/ca", "does not support TLS"),
        (&plain, "channel_binding=require", "channel binding"),
    ] {
        let error = open(&format!("{base}?{options}")).await.expect_err(options);
        assert_eq!(error.kind(), StoreErrorKind::Setup, "{options}: {error}");
        assert!(
            error.to_string().contains(cause) && !error.to_string().contains(PASSWORD),
            "{options}: {error}"
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connect_options_keep_their_certificates_in_memory() {
    let read = |name| std::fs::read(SECURE.folder.path().join(name)).unwrap();
    let options = PgConnectOptions::new_without_pgpass()
        .host("localhost")
        .port(SECURE.server.port())
        .username("certified")
        .database("postgres")
        .ssl_mode(PgSslMode::VerifyFull)
        .ssl_client_cert_from_pem(read("cert"))
        .ssl_client_key_from_pem(read("key"));
    let trusting =
        |name| PostgresStore::connect(options.clone().ssl_root_cert_from_pem(read(name)), Table::default());
    trusting("ca").await.unwrap();
    assert_eq!(trusting("other").await.unwrap_err().kind(), StoreErrorKind::Setup);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_self_signed_certificate_can_be_its_own_root() {
    let (own, folder) = (authority("localhost"), tempfile::tempdir().unwrap());
    let files = [("server.crt", &*own.pem()), ("server.key", &*own.key().serialize_pem())];
    let server = Postgres::start_with_files(&["-c", "ssl=on"], &files);
    let (url, root) = (server.new_database(), folder.path().join("root"));
    for (text, opens) in [(own.pem(), true), (authority("localhost").pem(), false)] {
        std::fs::write(&root, text).unwrap();
        let opened =
            PostgresStore::open(&format!("{url}?sslmode=require&sslrootcert={}", root.display())).await;
        assert_eq!(opened.is_ok(), opens, "{opened:?}");
    }
}

/// Each case runs in a copy of this test, since a process can't safely change its own environment.
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_environment_counts_as_it_does_for_libpq() {
    if let Ok(url) = std::env::var("ONCEWARD_TEST_URL") {
        let store = PostgresStore::open(&url).await.unwrap();
        store.pool().acquire().await.unwrap();
        return;
    }
    let passfile = SECURE.folder.path().join("pgpass");
    std::fs::write(&passfile, format!("localhost:*:*:onceward:{PASSWORD}")).unwrap();
    std::fs::set_permissions(&passfile, PermissionsExt::from_mode(0o600)).unwrap();
    let named = "postgres://LOGIN@localhost:PORT/postgres";
    let socket = format!("PGHOST=DIR PGPORT=PORT PGUSER=onceward PGPASSWORD={PASSWORD} PGDATABASE=postgres");
    for (url, variables, refusal) in [
        ("postgres://", socket.as_str(), None),
        ("postgres://onceward@localhost:PORT/postgres", "PGPASSFILE=DIR/pgpass", None),
        (named, "PGSSLMODE=verify-full PGSSLROOTCERT=DIR/ca PGCHANNELBINDING=require", None),
        (named, "PGSSLMODE=require PGSSLROOTCERT=DIR/other", Some("UnknownIssuer")),
        (named, "PGSSLMODE=verify_full", Some("verify_full")),
        (named, "PGSSLCRL=DIR/ca", Some("PGSSLCRL")),
        // This variable stands in for the system's roots.
        (named, "SSL_CERT_FILE=DIR/ca PGSSLROOTCERT=system", None),
        (&format!("{named}?sslrootcert=system"), "SSL_CERT_FILE=DIR/ca", None),
        (
            &format!("{named}?sslmode=verify-full&sslrootcert=DIR/other"),
            "SSL_CERT_FILE=DIR/ca",
            Some("UnknownIssuer"),
        ),
    ] {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", "postgres_urls::the_environment_counts_as_it_does_for_libpq"])
            .envs(
                variables
                    .split(' ')
                    .filter_map(|pair| pair.split_once('='))
                    .map(|(name, value)| (name, fill(value))),
            )
            .env("ONCEWARD_TEST_URL", fill(url))
            .output()
            .unwrap();
        let printed = [output.stdout, output.stderr].concat();
        let printed = String::from_utf8_lossy(&printed);
        assert!(printed.contains(refusal.unwrap_or("1 passed")), "{url} with {variables}: {printed}");
        assert_eq!(output.status.success(), refusal.is_none(), "{url} with {variables}: {printed}");
    }
}
