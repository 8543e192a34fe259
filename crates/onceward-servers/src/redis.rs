//! One Redis or Valkey process.

use std::process::Command;

use rustix::process::Signal;

use crate::port::Port;
use crate::program::{find, run};
use crate::server::{Server, controls, first_line, shared};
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
        let mut cli = Command::new(find(&["redis-cli", "valkey-cli"], "redis-tools"));
        run(cli.args(["-h", "127.0.0.1", "-p", &self.port().to_string()]).args(arguments))
    }
}
