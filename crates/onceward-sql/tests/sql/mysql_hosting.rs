//! MySQL and MariaDB as they are run in production: with replicas, TLS, restarts and operators.

use std::time::Duration;

use onceward::store::{Reply, Store, StoreErrorKind};
use onceward_servers::{Mysql, Relay};
use onceward_sql::MysqlStore;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::fixture::*;

/// The URL of a new role that may do anything in this database, and nothing else.
fn as_role(server: &Mysql, admin: &str, name: &str) -> String {
    server.sql(admin, &format!("CREATE USER {name} IDENTIFIED BY 'x'; GRANT ALL ON * TO {name}"));
    let mut url = url::Url::parse(admin).unwrap();
    url.set_username(name).and(url.set_password(Some("x"))).unwrap();
    url.into()
}

async fn until_durability(store: &MysqlStore, durable: bool, words: &str) {
    for _ in 0..1200 {
        let found = store.durability().await.unwrap();
        if found.durable == durable && found.detail.contains(words) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("{words:?} is not in {:?}", store.durability().await);
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn replication_is_reported_and_hanging_commits_take_no_more_connections() {
    let (primary, replica) = std::thread::scope(|scope| {
        let replica = scope.spawn(|| Mysql::start_with(&["--server-id=2"]));
        (
            Mysql::start_with(&["--log-bin=binlog", "--sync-binlog=1", "--server-id=1"]),
            replica.join().unwrap(),
        )
    });
    let (admin, replica_admin, is_mariadb) =
        (primary.new_database(), replica.new_database(), primary.is_mariadb());
    let spell = |script: &str| match is_mariadb {
        true => script.replace("_source", "_master").replace("_replica", "_slave"),
        false => script.into(),
    };
    let set =
        |setting: &str| primary.sql(&admin, &spell(&format!("SET GLOBAL rpl_semi_sync_source_{setting}")));
    if !is_mariadb {
        primary.sql(&admin, "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'");
        replica.sql(&replica_admin, "INSTALL PLUGIN rpl_semi_sync_replica SONAME 'semisync_replica.so'");
    }
    // The primary's database of this name takes its place.
    replica
        .sql(&replica_admin, &spell("SET GLOBAL rpl_semi_sync_replica_enabled = ON; DROP DATABASE test_0"));
    let observer = MysqlStore::open(&admin).await.unwrap();
    let store = MysqlStore::open(&as_role(&primary, &admin, "app")).await.unwrap();

    until_durability(&observer, true, "no replica").await;
    replica.follow(&primary);
    until_durability(&observer, false, "replication is asynchronous").await;
    set("wait_point = AFTER_COMMIT");
    set("enabled = ON");
    until_durability(&store, false, "after 10000 ms").await;
    set("timeout = 4000000000");
    until_durability(&store, false, "AFTER_COMMIT").await;
    set("wait_point = AFTER_SYNC");
    until_durability(&store, true, "loses nothing").await;
    let done = mark(new_id());
    assert_eq!(store.apply(std::slice::from_ref(&done)).await.unwrap(), [Reply::Applied]);

    replica.kill();
    let mut refusals = 0;
    while refusals < 10 {
        if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(300), store.apply(&[claim()])).await {
            let error = outcome.unwrap_err();
            assert!(
                error.kind() == StoreErrorKind::NotApplied && error.to_string().contains("replica"),
                "{error}"
            );
            refusals += 1;
        }
        let sessions = "SELECT count(*) FROM information_schema.PROCESSLIST WHERE USER = 'app'";
        assert!(primary.sql(&admin, sessions).parse::<u32>().unwrap() <= 8);
    }
    assert!(is_done(&store.apply(&[duplicate(&done)]).await.unwrap()[0]));

    set("enabled = OFF");
    while store.apply(&[claim()]).await.is_err() {}
    set("timeout = 1");
    set("enabled = ON");
    assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
    until_durability(&store, false, "fallen back").await;
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_table_that_can_not_keep_records_is_unfit() {
    let fixture = Fixture::<MysqlStore>::new().await;
    let unfit = async |words: &str| {
        let error = fixture.store.check_fitness().await.unwrap_err();
        assert!(error.kind() == StoreErrorKind::Setup && error.to_string().contains(words), "{error}");
    };
    fixture.store.check_fitness().await.unwrap();
    fixture.sql("ALTER TABLE onceward_records ENGINE = MyISAM").await;
    unfit("ENGINE = InnoDB").await;
    assert_eq!(MysqlStore::open(&fixture.url).await.unwrap_err().kind(), StoreErrorKind::Setup);
    let volatile = MysqlStore::open(&format!("{}?volatile=true", fixture.url)).await.unwrap();
    assert!(volatile.is_volatile() && !fixture.store.is_volatile());

    fixture.sql("ALTER TABLE onceward_records ENGINE = InnoDB").await;
    fixture.store.check_fitness().await.unwrap();
    fixture.sql("INSERT INTO onceward_records_schema VALUES (99)").await;
    unfit("upgrade Onceward").await;
    fixture.sql("DROP TABLE onceward_records").await;
    unfit("is gone").await;
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn a_new_connection_is_a_new_generation_and_an_outage_is_not_unfitness() {
    let relay = Relay::to(&Mysql::shared().new_database());
    let store = MysqlStore::open(&format!("{}?connect_timeout=2", relay.url())).await.unwrap();
    let first = store.generation();
    store.apply(&[claim()]).await.unwrap();
    assert_eq!(store.generation(), first);
    relay.cut();
    assert_ne!(store.check_fitness().await.unwrap_err().kind(), StoreErrorKind::Setup);
    relay.mend();
    relay.stall();
    let error = store.apply(&[claim()]).await.unwrap_err();
    assert!(
        error.kind() == StoreErrorKind::NotApplied && error.to_string().contains("within 2 s"),
        "{error}"
    );
    relay.mend();
    store.apply(&[claim()]).await.unwrap();
    assert_ne!(store.generation(), first);
}

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn tls_is_used_and_verified_as_the_url_asks_and_a_restart_needs_none() {
    let (folder, issuer, key) =
        (tempfile::tempdir().unwrap(), authority("ours"), KeyPair::generate().unwrap());
    let certificate =
        CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
    let file = |name: &str, pem: String| {
        std::fs::write(folder.path().join(name), pem).unwrap();
        folder.path().join(name).display().to_string()
    };
    let (ca, other_ca) = (file("ca.pem", issuer.pem()), file("other.pem", authority("other").pem()));
    let server = Mysql::start_with(&[
        &format!("--ssl-cert={}", file("server.pem", certificate.pem())),
        &format!("--ssl-key={}", file("server.key", key.serialize_pem())),
    ]);
    let url = as_role(&server, &server.new_database(), "app");
    let open = async |options: &str| MysqlStore::open(&format!("{url}?{options}")).await;

    let misnamed = format!("ssl-ca={ca}&tls-sni-servername=other.test");
    for (options, encrypted) in [
        ("ssl-mode=DISABLED", false),
        ("useSSL=false&reconnect=true", false),
        ("ssl-mode=REQUIRED", true),
        ("sslmode=require&connect_timeout=10", true),
        ("sslaccept=accept_invalid_certs&connection_limit=5", true),
        ("tls=skip-verify&parseTime=true", true),
        (&format!("ssl-ca={ca}"), true),
        (&format!("sslMode=VERIFY_IDENTITY&ssl_ca={ca}"), true),
        (&format!("sslaccept=strict&sslcert={ca}"), true),
        (&format!("ssl-mode=verify_ca&{misnamed}"), true),
    ] {
        let pool = open(options).await.unwrap_or_else(|error| panic!("{options}: {error}")).pool();
        let cipher = sqlx::raw_sql("SHOW SESSION STATUS LIKE 'Ssl_cipher'").fetch_one(&pool).await.unwrap();
        assert_eq!(!sqlx::Row::get::<&str, _>(&cipher, 1).is_empty(), encrypted, "{options}");
    }
    for options in [
        "sslaccept=strict",
        "tls=true",
        r#"ssl={"rejectUnauthorized":true}"#,
        "sslmode=verify-full",
        "useSSL=true&verifyServerCertificate=true",
        &format!("ssl-ca={other_ca}"),
        &format!("ssl-mode=required&ssl-ca={other_ca}"),
        &format!("ssl-mode=verify_ca&ssl-ca={other_ca}"),
        &misnamed,
    ] {
        let error = open(options).await.unwrap_err();
        assert!(
            error.kind() == StoreErrorKind::Setup && error.to_string().contains("TLS failed"),
            "{options}: {error}"
        );
    }

    // MySQL then has no password in its cache, and wants it encrypted.
    server.restart();
    assert_eq!(open("ssl-mode=disabled").await.unwrap().apply(&[claim()]).await.unwrap(), [Reply::Applied]);
}

#[tokio::test]
async fn an_option_that_can_not_be_honoured_is_refused() {
    let (port, notes) = (onceward_servers::free_port(), tempfile::NamedTempFile::new().unwrap());
    for (options, words) in [
        ("ssl-mode=strong", "`ssl-mode` has a value"),
        ("tls=custom", "`tls` has a value"),
        (r#"ssl={"ca":"x"}"#, "`ssl` has a value"),
        ("sslidentity=client.p12", "unknown option"),
        ("ssl-mode=disabled&sslaccept=strict", "turns TLS off"),
        ("ssl-mode=disabled&ssl-ca=ca.pem", "turns TLS off"),
        ("ssl-cert=client.pem", "go together"),
        ("ssl-ca=missing.pem", "can't be read"),
        (&format!("ssl-ca={}", notes.path().display()), "PEM"),
        ("connect_timeout=soon", "whole seconds"),
        ("volatile=yes", "true or false"),
    ] {
        let error =
            MysqlStore::open(&format!("mysql://app@127.0.0.1:{port}/shop?{options}")).await.unwrap_err();
        assert!(
            error.kind() == StoreErrorKind::Setup && error.to_string().contains(words),
            "{options}: {error}"
        );
    }
}
