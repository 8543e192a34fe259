//! NATS.

use std::process::Command;

use rustix::process::Signal;

use crate::port::Port;
use crate::program::find;
use crate::server::{Server, controls, first_line, shared};
use crate::watchdog::Folder;

/// A NATS server with JetStream.
#[derive(Debug)]
pub struct Nats {
    server: Server,
}

impl Nats {
    /// Starts a server with no streams.
    pub fn start() -> Self {
        let (folder, port) = (Folder::new(), Port::reserve());
        let mut command = Command::new(find(&["nats-server"], "nats-server"));
        command.args(["--addr", "127.0.0.1", "--port", &port.number.to_string()]);
        command.args(["--jetstream", "--store_dir"]).arg(folder.path());
        let ready = |port| first_line(port, "").is_some_and(|line| line.starts_with("INFO"));
        Self { server: Server::start(command, folder, port, ready, Signal::KILL) }
    }

    shared!(Nats);
    controls!();

    /// `nats://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port())
    }
}
