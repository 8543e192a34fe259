//! A Galera cluster of MariaDB servers.

use std::path::Path;
use std::process::Command;

use crate::mysql::{client, install, url};
use crate::port::Port;
use crate::program::{find, run, try_run};
use crate::watchdog::Folder;
use crate::{Mysql, PASSWORD};

/// Where Debian's package `galera-4` puts it.
const PROVIDER: &str = "/usr/lib/galera/libgalera_smm.so";

/// Two MariaDB nodes that both take writes.
#[derive(Debug)]
pub struct Galera {
    nodes: [Mysql; 2],
    /// Each node's ports for the group's messages and for catching up.
    _ports: [[Port; 2]; 2],
}

impl Galera {
    /// Starts a cluster with no data.
    pub fn start() -> Self {
        assert!(Path::new(PROVIDER).is_file(), "{PROVIDER} is not installed: run `apt-get install galera-4`");
        let program = find(&["mariadbd"], "mariadb-server");
        let ports = [(); 2].map(|()| [Port::reserve(), Port::reserve()]);
        let (first_folder, second_folder) = (Folder::new(), Folder::new());
        let (first_data, second_data) = (first_folder.join("data"), second_folder.join("data"));
        install(&program, &first_folder);
        let first = start_node(&program, first_folder, &ports[0], "");

        // With a copy of the first node's data, the second needs no transfer of a whole state and no tool for one.
        first.server.shut_down();
        run(Command::new("cp").arg("-a").args([&first_data, &second_data]));
        for name in ["gvwstate.dat", "galera.cache"] {
            _ = std::fs::remove_file(second_data.join(name));
        }
        first.restart();
        wait_until_synced(&first);
        let second =
            start_node(&program, second_folder, &ports[1], &format!("127.0.0.1:{}", ports[0][0].number));
        Self { nodes: [first, second], _ports: ports }
    }

    /// Its nodes.
    pub fn nodes(&self) -> &[Mysql; 2] {
        &self.nodes
    }

    /// Makes an empty database, and gives its URL on each node.
    pub fn new_database(&self) -> [String; 2] {
        let [first, second] = &self.nodes;
        let on_first = first.new_database();
        second.sql(&url(second.port(), "mysql"), "SET wsrep_sync_wait = 1; SELECT 1");
        let on_second = on_first.replace(&format!(":{}/", first.port()), &format!(":{}/", second.port()));
        [on_first, on_second]
    }
}

fn start_node(program: &Path, folder: Folder, [group, catching_up]: &[Port; 2], peer: &str) -> Mysql {
    let (port, group, catching_up) = (Port::reserve(), group.number, catching_up.number);
    let arguments = [
        "--wsrep-on=ON",
        &format!("--wsrep-provider={PROVIDER}"),
        &format!("--wsrep-cluster-address=gcomm://{peer}"),
        &format!("--wsrep-node-address=127.0.0.1:{group}"),
        &format!(
            "--wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{group};\
             ist.recv_addr=127.0.0.1:{catching_up};gcache.size=32M"
        ),
        // With this method, the nodes open no further port when one joins.
        "--wsrep-sst-method=mysqldump",
        &format!("--wsrep-sst-receive-address=127.0.0.1:{}", port.number),
        &format!("--wsrep-sst-auth=onceward:{PASSWORD}"),
        "--binlog-format=ROW",
        "--innodb-autoinc-lock-mode=2",
    ];
    let node = Mysql::launch(program, folder, port, "SET wsrep_on = OFF;\n", &arguments);
    wait_until_synced(&node);
    node
}

fn wait_until_synced(node: &Mysql) {
    let mut ask = client(&url(node.port(), "mysql"), "SHOW STATUS LIKE 'wsrep_local_state_comment'");
    // A node that joins closes its clients' connections.
    node.server.wait_until("it is synced", || try_run(&mut ask).is_ok_and(|state| state.ends_with("Synced")));
}
