//! One Redis or Valkey process.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use crate::port::{Port, free_port};
use crate::program::{find, run, try_run};
use crate::server::{Server, controls, first_line, shared};
use crate::wait_until;
use crate::watchdog::Folder;

/// A Redis or Valkey server, whichever is found first.
#[derive(Debug)]
pub struct Redis {
    server: Server,
}

impl Redis {
    /// Starts a server with no data, `appendonly yes` and `appendfsync always`.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more arguments, which win over those: `["--appendonly", "no"]`.
    pub fn start_with(arguments: &[&str]) -> Self {
        Self::launch("appendonly yes\nappendfsync always\nsave \"\"\nrepl-diskless-sync-delay 0\n", arguments)
    }

    /// Starts a replica of the server on this loopback port, and waits until it has its data.
    pub fn replica_of(port: u16) -> Self {
        let replica = Self::start_with(&["--replicaof", "127.0.0.1", &port.to_string()]);
        wait_until("the replica is in step", || replica.is_in_step());
        replica
    }

    /// Starts a stand-in for a sharded database behind one endpoint: see [`shard`](Self::shard).
    pub fn start_sharded() -> Self {
        let server = Self::start();
        server.shard();
        server
    }

    /// Restarts it as a cluster of one node, which takes all keys, but only those of one slot in a command.
    pub fn shard(&self) {
        let folder = self.cli(&["CONFIG", "GET", "dir"]).replace("dir\n", "");
        let file = Path::new(&folder).join("redis.conf");
        let settings = fs::read_to_string(&file).expect("its settings are gone");
        let cluster = format!("cluster-enabled yes\ncluster-port {}\n", free_port());
        fs::write(file, settings + &cluster).expect("its settings can't be written");
        self.restart();
        self.cli(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
        wait_until("it serves its slots", || self.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
    }

    /// Waits until it has just so many replicas, and all of them follow its writes.
    pub fn wait_for_replicas(&self, count: usize) {
        wait_until("its replicas are in step", || {
            // After a first copy, writes are passed on only once the replica has reported.
            self.cli(&["PUBLISH", "replicas", "report"]);
            let info = self.cli(&["INFO", "replication"]);
            let following =
                info.lines().filter(|line| line.contains("state=online") && !line.contains("offset=0,"));
            info.contains(&format!("connected_slaves:{count}\r")) && following.count() == count
        });
    }

    /// Whether it is a replica that has its primary's data.
    pub(crate) fn is_in_step(&self) -> bool {
        // A sentinel closes a node's connections when it changes the node's role.
        try_run(&mut self.command(&["INFO", "replication"]))
            .is_ok_and(|info| info.contains("master_link_status:up"))
    }

    /// The settings go in a file, where a failover can record the server's new role for its next start.
    pub(crate) fn launch(settings: &str, arguments: &[&str]) -> Self {
        let (folder, port) = (Folder::new(), Port::reserve());
        let file = folder.write("redis.conf", &format!("bind 127.0.0.1\nport {}\n{settings}", port.number));
        let mut command = Command::new(find(&["redis-server", "valkey-server"], "redis-server"));
        command.arg(file).args(arguments);
        // A server that asks for a password is ready too.
        let ready = |port| first_line(port, "PING\r\n").is_some_and(|line| !line.starts_with("-LOADING"));
        Self { server: Server::start(command, folder, port, ready, Signal::KILL) }
    }

    shared!(Redis);
    controls!();

    /// `redis://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    /// Runs `redis-cli` against it and gives what that printed, which may be the server's error reply.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> String {
        run(&mut self.command(arguments))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut cli = Command::new(find(&["redis-cli", "valkey-cli"], "redis-tools"));
        cli.args(["-h", "127.0.0.1", "-p", &self.port().to_string()]).args(arguments);
        cli
    }
}
