use onceward_servers::{Mysql, Nats, Postgres, Redis, RedisCluster, RedisSentinel, Relay};

use crate::listens;

macro_rules! keeps_its_data_through_a_crash {
    ($server:ty, $limit:literal) => {
        let server = <$server>::start();
        let (url, other) = (server.new_database(), server.new_database());
        server.sql(&url, "CREATE TABLE t (a INT, b INT); INSERT INTO t VALUES (1, 2)");
        server.sql(&other, "CREATE TABLE t (a INT)");
        assert_eq!(server.sql(&url, $limit), "500");
        let port = server.port();
        server.kill();
        assert!(!listens(port));
        server.restart();
        assert_eq!(server.sql(&Relay::to(&url).url(), "SELECT a, b FROM t"), "1\t2");
        drop(server);
        assert!(!listens(port));
    };
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_keeps_its_data_through_a_crash() {
    keeps_its_data_through_a_crash!(Postgres, "SHOW max_connections");
}

#[test]
#[ignore = "needs MySQL or MariaDB"]
fn mysql_keeps_its_data_through_a_crash() {
    keeps_its_data_through_a_crash!(Mysql, "SELECT @@max_connections");
}

#[test]
#[ignore = "needs Redis"]
fn redis_keeps_its_data_through_a_crash() {
    let redis = Redis::start();
    assert_eq!(redis.cli(&["SET", "k", "v"]), "OK");
    redis.kill();
    assert!(!listens(redis.port()));
    redis.restart();
    assert_eq!(redis.cli(&["GET", "k"]), "v");
}

#[test]
#[ignore = "needs Redis"]
fn redis_arguments_win_over_the_defaults() {
    let redis = Redis::start_with(&["--appendonly", "no", "--requirepass", "pw"]);
    assert_eq!(redis.cli(&["-a", "pw", "CONFIG", "GET", "appendonly"]), "appendonly\nno");
}

#[test]
#[ignore = "needs Redis"]
fn a_cluster_spreads_keys_over_three_nodes() {
    let cluster = RedisCluster::start();
    for key in ["a", "b", "c"] {
        assert_eq!(cluster.nodes()[0].cli(&["-c", "SET", key, "v"]), "OK");
    }
    cluster.nodes()[1].restart();
    cluster.wait_until_healthy();
    assert_eq!(cluster.nodes().iter().map(|node| node.cli(&["DBSIZE"])).collect::<Vec<_>>(), ["1", "1", "1"]);
}

#[test]
#[ignore = "needs Redis"]
fn sentinels_promote_the_replica() {
    let group = RedisSentinel::start();
    let successor = group.replica().port();
    group.fail_over();
    assert_eq!(group.primary().port(), successor);
    assert_eq!(group.primary().cli(&["SET", "k", "v"]), "OK");
}

#[test]
#[ignore = "needs NATS"]
fn nats_has_jetstream_also_after_a_restart() {
    let nats = Nats::start();
    nats.restart();
    assert!(nats.log().contains("Starting JetStream"), "{}", nats.log());
}
