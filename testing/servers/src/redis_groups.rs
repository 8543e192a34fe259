//! Redis Cluster and Redis Sentinel.

use crate::port::Port;
use crate::{Redis, wait_until};

/// A Redis Cluster of three primaries, which share the slots evenly.
#[derive(Debug)]
pub struct RedisCluster {
    nodes: [Redis; 3],
    _bus_ports: [Port; 3],
}

impl RedisCluster {
    /// Starts the nodes, and waits until each knows who serves every slot.
    pub fn start() -> Self {
        let bus_ports = [(); 3].map(|()| Port::reserve());
        let buses = bus_ports.each_ref().map(|port| port.number.to_string());
        let nodes = buses
            .each_ref()
            .map(|bus| Redis::start_with(&["--cluster-enabled", "yes", "--cluster-port", bus]));
        let shares = [("1", "0", "5460"), ("2", "5461", "10922"), ("3", "10923", "16383")];
        for (node, (epoch, first, last)) in nodes.iter().zip(shares) {
            order(node, &["CLUSTER", "SET-CONFIG-EPOCH", epoch]);
            order(node, &["CLUSTER", "ADDSLOTSRANGE", first, last]);
        }
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            order(&nodes[from], &["CLUSTER", "MEET", "127.0.0.1", &nodes[to].port().to_string(), &buses[to]]);
        }
        let cluster = Self { nodes, _bus_ports: bus_ports };
        cluster.wait_until_healthy();
        cluster
    }

    /// `redis+cluster://HOST:PORT,HOST:PORT,HOST:PORT`.
    pub fn url(&self) -> String {
        format!("redis+cluster://{}", addresses(&self.nodes))
    }

    /// The primaries, in the order of their slots.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// Waits until every node serves requests, as after a restart.
    pub fn wait_until_healthy(&self) {
        for node in &self.nodes {
            wait_until("the cluster is up", || node.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
        }
    }
}

/// A primary and its replica, watched by three sentinels that fail over after two seconds of silence.
#[derive(Debug)]
pub struct RedisSentinel {
    sentinels: [Redis; 3],
    nodes: [Redis; 2],
}

impl RedisSentinel {
    /// The name under which the sentinels know the primary.
    pub const SERVICE: &str = "onceward";

    /// Starts all five, and waits until a failover is possible.
    pub fn start() -> Self {
        let nodes = [Redis::start(), Redis::start()];
        let (service, primary) = (Self::SERVICE, nodes[0].port().to_string());
        order(&nodes[1], &["REPLICAOF", "127.0.0.1", &primary]);
        order(&nodes[1], &["CONFIG", "REWRITE"]);
        // A sentinel asks for replicas when it starts, and then only every ten seconds.
        wait_until("the replica is in step", || nodes[1].is_in_step());
        nodes[0].wait_for_replicas(1);
        let settings = format!(
            "sentinel monitor {service} 127.0.0.1 {primary} 2\n\
             sentinel down-after-milliseconds {service} 2000\n\
             sentinel failover-timeout {service} 4000\n"
        );
        let sentinels = [(); 3].map(|()| Redis::launch(&settings, &["--sentinel"]));
        for sentinel in &sentinels {
            wait_until("the sentinels know each other and the replica", || {
                sentinel.cli(&["INFO", "sentinel"]).contains("slaves=1,sentinels=3")
                    && sentinel.cli(&["SENTINEL", "REPLICAS", service]).contains("master-link-status\nok")
            });
        }
        Self { sentinels, nodes }
    }

    /// `redis+sentinel://HOST:PORT,HOST:PORT,HOST:PORT/SERVICE`.
    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/{}", addresses(&self.sentinels), Self::SERVICE)
    }

    /// The two data nodes. The first began as the primary.
    pub fn nodes(&self) -> &[Redis] {
        &self.nodes
    }

    /// The sentinels.
    pub fn sentinels(&self) -> &[Redis] {
        &self.sentinels
    }

    /// The node that the last sentinel names as the primary now.
    pub fn primary(&self) -> &Redis {
        &self.nodes[self.primary_index(&self.sentinels[2])]
    }

    /// The other node.
    pub fn replica(&self) -> &Redis {
        &self.nodes[1 - self.primary_index(&self.sentinels[2])]
    }

    /// Waits until the replica is in step, kills the primary, and waits until every sentinel names its successor.
    /// Gives the killed node, which rejoins as the replica when it is restarted.
    pub fn fail_over(&self) -> &Redis {
        let old = self.primary();
        wait_until("the replica is in step", || self.replica().is_in_step());
        old.kill();
        self.wait_for_successor(old);
        old
    }

    /// Waits until no sentinel names this node as the primary.
    pub fn wait_for_successor(&self, old: &Redis) {
        for sentinel in &self.sentinels {
            wait_until("the replica is promoted", || {
                self.nodes[self.primary_index(sentinel)].port() != old.port()
            });
        }
    }

    /// Orders a planned failover, and returns once it has begun. Gives the node that is being deposed.
    pub fn begin_switchover(&self) -> &Redis {
        let old = self.primary();
        let failover = ["SENTINEL", "FAILOVER", Self::SERVICE];
        wait_until("the failover begins", || self.sentinels[2].cli(&failover) == "OK");
        old
    }

    /// Makes the sentinels look and talk more often, so that a former primary rejoins in seconds.
    pub fn hurry(&self) {
        for sentinel in &self.sentinels {
            order(sentinel, &["SENTINEL", "DEBUG", "info-period", "1000", "publish-period", "250"]);
        }
    }

    /// Waits until this node is the replica, is in step, and is known as such to every sentinel.
    pub fn wait_for_rejoin(&self, node: &Redis) {
        wait_until("it is in step", || node.is_in_step());
        for sentinel in &self.sentinels {
            wait_until("the sentinels know the replica", || {
                let replicas = sentinel.cli(&["SENTINEL", "REPLICAS", Self::SERVICE]);
                [&node.address(), "flags\nslave\n", "master-link-status\nok"]
                    .iter()
                    .all(|part| replicas.contains(part))
            });
        }
    }

    fn primary_index(&self, sentinel: &Redis) -> usize {
        let address =
            sentinel.cli(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::SERVICE]).replace('\n', ":");
        let index = self.nodes.iter().position(|node| node.address() == address);
        index.unwrap_or_else(|| panic!("a sentinel names {address} as the primary"))
    }
}

#[track_caller]
fn order(node: &Redis, command: &[&str]) {
    assert_eq!(node.cli(command), "OK", "{command:?}");
}

fn addresses(nodes: &[Redis]) -> String {
    nodes.iter().map(Redis::address).collect::<Vec<_>>().join(",")
}
