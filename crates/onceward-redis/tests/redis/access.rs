use onceward::store::{Action, Bytes, Cache, Scan, Store};
use onceward_redis::redis::Client;
use onceward_redis::{RedisCache, RedisOptions, RedisStore};
use onceward_servers::{Redis, free_port, wait_until};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::support::*;

/// Makes a user with the rule that the manual gives, and then these changes.
pub(crate) fn add_documented_user(server: &Redis, changes: &[&str]) {
    let manual = include_str!("../../../../docs/stores-redis.md");
    let rule = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    order(server, &rule.split(' ').chain(changes.iter().copied()).collect::<Vec<_>>());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_opens_the_server_and_is_never_shown() {
    let server = Redis::start_with(&["--requirepass", "s3cret/@+%"]);
    let store = open(&format!("redis://:s3cret%2F@+%25@{}", server.address())).await;
    serves(&store).await;
    let wrong = refusal(&format!("redis://:s3cret@{}", server.address())).await;
    assert_has(&wrong, &["refused the user or the password"]);
    assert_has(&refusal(&server.url()).await, &["needs a password"]);

    // Such a server quotes the arguments that it was sent.
    let echoing = Redis::start_with(&["--rename-command", "HELLO", ""]);
    let echo = RedisStore::open(&format!("redis://:s3cret@{}", echoing.address())).await.unwrap_err();
    assert_has(&echo.to_string(), &["HELLO"]);
    let shown = format!("{store:?} {} {wrong} {echo:?}", store.location());
    assert!(!shown.contains("s3cret"), "{shown}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_documented_acl_rule_is_enough_and_a_missing_right_is_named() {
    let server = Redis::start();
    add_documented_user(&server, &[]);
    let url = format!("redis://onceward:PASSWORD@{}/2", server.address());
    let store = open(&url).await;
    let (id, held) = (serves(&store).await, new_id());
    for action in [claim(), claim(), Action::Release(OWNER)] {
        one(&store, held, action).await;
    }
    assert_eq!(list(&store, Scan::default()).await.into_keys().collect::<Vec<_>>(), [id]);
    assert!(store.durability().await.unwrap().durable);
    assert_eq!(server.cli(&["-n", "2", "EXISTS", &key(id)]), "1");
    let cache = RedisCache::open(&url).await.unwrap();
    cache.put(id, Bytes::from("copy"), HOUR).await.unwrap();
    assert_eq!(cache.get(id).await.unwrap().unwrap(), "copy");

    for command in
        ["get", "set", "mget", "getrange", "strlen", "pexpiretime", "del", "evalsha", "eval", "scan", "time"]
    {
        add_documented_user(&server, &[&format!("-{command}")]);
        assert_has(&refusal(&url).await, &[command]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_store_opens_from_the_users_own_client() {
    let client = Client::open(Redis::shared().url()).unwrap();
    serves(&RedisStore::open_with(client).await.unwrap()).await;
    let nothing = RedisStore::open_with(RedisOptions::cluster([])).await.unwrap_err();
    assert_has(&nothing.to_string(), &["no Redis server"]);
}

/// An authority, and one certificate for 127.0.0.1 that both servers and clients show.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let cert =
            CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        let files = Self(TempDir::new().unwrap());
        for (name, pem) in [("ca", authority.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
            std::fs::write(files.path(name), pem).unwrap();
        }
        files
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn query(&self) -> String {
        format!("ca_file={}&cert_file={}&key_file={}", self.path("ca"), self.path("cert"), self.path("key"))
    }

    /// A server that also listens for TLS, and that port.
    fn server(&self, more: &[&str]) -> (Redis, String) {
        let (port, [ca, cert, key]) =
            (free_port().to_string(), ["ca", "cert", "key"].map(|name| self.path(name)));
        let tls = [
            "--tls-port",
            &port,
            "--tls-ca-cert-file",
            &ca,
            "--tls-cert-file",
            &cert,
            "--tls-key-file",
            &key,
        ];
        (Redis::start_with(&[more, &tls].concat()), port)
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tls_checks_the_servers_certificate_and_shows_the_clients() {
    let certificates = Certificates::new();
    let (_server, port) = certificates.server(&[]);
    serves(&open(&format!("rediss://127.0.0.1:{port}?{}", certificates.query())).await).await;

    let providers = certificates.query().replace("ca_file", "ssl=true&ssl_cert_reqs=required&ssl_ca_certs");
    serves(&open(&format!("redis://127.0.0.1:{port}?{providers}")).await).await;

    let stranger = RedisStore::open(&format!("rediss://127.0.0.1:{port}")).await.unwrap_err();
    assert_has(&stranger.to_string(), &["UnknownIssuer"]);
    let misnamed = RedisStore::open(&format!("rediss://localhost:{port}?{}", certificates.query())).await;
    assert_has(&misnamed.unwrap_err().to_string(), &["not valid for name"]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tls_reaches_the_nodes_that_a_cluster_names() {
    let (certificates, bus) = (Certificates::new(), free_port().to_string());
    let (node, port) =
        certificates.server(&["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", &bus]);
    order(&node, &["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    wait_until("the cluster is up", || node.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
    serves(&open(&format!("rediss+cluster://127.0.0.1:{port}?{}", certificates.query())).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinel_and_its_primary_have_tls_and_logins_of_their_own() {
    let certificates = Certificates::new();
    let (primary, primary_port) = certificates.server(&[]);
    add_documented_user(&primary, &[]);
    let (sentinel, port) = certificates.server(&["--sentinel", "--tls-replication", "yes"]);
    order(&sentinel, &["SENTINEL", "MONITOR", "main", "127.0.0.1", &primary_port, "1"]);
    let rights =
        ["+sentinel|master", "+sentinel|get-master-addr-by-name", "+sentinel|replicas", "+sentinel|ckquorum"];
    order(&sentinel, &[&["ACL", "SETUSER", "watcher", "on", ">other"][..], &rights].concat());
    order(&sentinel, &["ACL", "SETUSER", "default", "off"]);

    let url = format!("rediss+sentinel://onceward:PASSWORD@127.0.0.1:{port}/main/3?{}", certificates.query());
    assert_has(&refusal(&url).await, &["needs a password"]);
    let id = serves(&open(&format!("{url}&sentinel_username=watcher&sentinel_password=other")).await).await;
    assert_eq!(primary.cli(&["-n", "3", "EXISTS", &key(id)]), "1");
}
