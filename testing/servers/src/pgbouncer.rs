//! PgBouncer.

use std::net::{Ipv4Addr, TcpStream};

use rustix::process::Signal;

use crate::port::Port;
use crate::postgres::{hand_over, unprivileged};
use crate::program::find;
use crate::server::{Server, controls};
use crate::watchdog::Folder;
use crate::{PASSWORD, Postgres};

/// A PgBouncer in transaction mode, and otherwise with its default settings, for all databases of one server.
#[derive(Debug)]
pub struct PgBouncer {
    server: Server,
    target: u16,
}

impl PgBouncer {
    /// Starts one in front of this server.
    pub fn start(postgres: &Postgres) -> Self {
        Self::start_with(postgres, &[])
    }

    /// The same, with more lines for its `[pgbouncer]` section, such as `["default_pool_size = 2"]`.
    pub fn start_with(postgres: &Postgres, settings: &[&str]) -> Self {
        let (folder, port, target) = (Folder::new(), Port::reserve(), postgres.port());
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
             unix_socket_dir =\nauth_file = users\npool_mode = transaction\n{}\n",
            port.number,
            settings.join("\n")
        );
        hand_over(folder.path());
        hand_over(&folder.write("users", &format!("\"onceward\" \"{PASSWORD}\"\n")));
        hand_over(&folder.write("pgbouncer.ini", &config));
        let mut command = unprivileged(find(&["pgbouncer"], "pgbouncer"));
        command.arg("pgbouncer.ini");
        let ready = |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
        Self { server: Server::start(command, folder, port, ready, Signal::KILL), target }
    }

    controls!();

    /// The URL that leads through it to this database of its server.
    pub fn url(&self, database_url: &str) -> String {
        let [direct, pooled] = [self.target, self.port()].map(|port| format!("@127.0.0.1:{port}/"));
        assert!(database_url.contains(&direct), "the URL is not one of this PgBouncer's server");
        database_url.replace(&direct, &pooled)
    }
}
