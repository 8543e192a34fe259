//! The proxy processes, and the operator's command.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use onceward_servers::{Process, Signal, free_port};

use crate::Settings;

pub(crate) struct Proxy {
    pub(crate) process: Process,
    pub(crate) port: u16,
    command: Command,
}

impl Proxy {
    pub(crate) fn start(bin: &Path, config: &Path, store: &str) -> Self {
        let (port, mut command) = (free_port(), onceward(bin, store));
        command.args(["proxy", "--listen", &format!("127.0.0.1:{port}"), "--config"]).arg(config);
        Self { process: launch(&mut command, port), port, command }
    }

    /// Starts it again on its port, once it has ended.
    pub(crate) fn restart(&mut self) {
        self.process = launch(&mut self.command, self.port);
    }

    /// Restarts it as a deployment would, so that it first records what it holds.
    pub(crate) fn drain_and_restart(&mut self) -> anyhow::Result<()> {
        self.process.signal(Signal::Term);
        let status = self.process.wait();
        ensure!(status.success(), "a proxy ended with {status} after SIGTERM:\n{}", self.process.log());
        self.restart();
        Ok(())
    }

    /// A proxy may end only when a fault ends it.
    pub(crate) fn ensure_alive(&self) -> anyhow::Result<()> {
        ensure!(self.process.status().is_none(), "a proxy ended by itself:\n{}", self.process.log());
        Ok(())
    }
}

fn launch(command: &mut Command, port: u16) -> Process {
    let process = Process::spawn(command);
    process.wait_for_port(port);
    process
}

/// The caller's `ONCEWARD_*` variables could point it at a store or a cache that is in real use.
fn onceward(bin: &Path, store: &str) -> Command {
    let mut command = Command::new(bin);
    command.env_clear().env("ONCEWARD_STORE", store);
    command
}

/// Writes the file that all proxies share. All else is at its default.
pub(crate) fn write_config(
    folder: &Path,
    upstream_port: u16,
    settings: &Settings,
) -> anyhow::Result<PathBuf> {
    let Settings { lease_ms, on_unknown, .. } = settings;
    let settings = format!(
        "upstream = 'http://127.0.0.1:{upstream_port}'\n\
         [defaults]\n\
         lease = '{lease_ms}ms'\n\
         on_unknown = '{on_unknown}'\n"
    );
    let path = folder.join("onceward.toml");
    std::fs::write(&path, settings)?;
    Ok(path)
}

/// The keys that an operator is shown as unknown.
pub(crate) fn unknown_keys(bin: &Path, store: &str) -> anyhow::Result<HashSet<usize>> {
    let output =
        onceward(bin, store).args(["keys", "list", "--state", "unknown", "--all", "--json"]).output()?;
    ensure!(output.status.success(), "keys list failed: {}", String::from_utf8_lossy(&output.stderr));
    let listing: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let number = |entry: &serde_json::Value| {
        let key = entry["key"].as_str().and_then(|key| key.parse().ok());
        key.with_context(|| format!("keys list shows a key that was never sent: {entry}"))
    };
    listing["keys"].as_array().context("keys list printed no keys")?.iter().map(number).collect()
}
