//! Starts `onceward proxy`.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use onceward_servers::Process;
use tempfile::TempDir;

use super::{Call, Upstream, new_key};

const BINARY: &str = env!("CARGO_BIN_EXE_onceward");

/// The binary, with none of the developer's own `ONCEWARD_*` variables.
pub(crate) fn onceward() -> Command {
    without_settings(Command::new(BINARY))
}

fn without_settings(mut command: Command) -> Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("ONCEWARD_")) {
        command.env_remove(name);
    }
    command
}

/// One test's upstream, folder and store.
pub(crate) struct World {
    pub(crate) upstream: Upstream,
    /// A SQLite file in the folder, unless the test sets another.
    pub(crate) store: String,
    pub(crate) folder: TempDir,
}

impl World {
    pub(crate) fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let store = format!("sqlite://{}", folder.path().join("keys.db").display());
        Self { upstream: Upstream::start(), store, folder }
    }

    pub(crate) fn on(store: &str) -> Self {
        Self { store: store.into(), ..Self::new() }
    }

    /// Makes a file in the folder.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    /// A running proxy whose config is this TOML after `[defaults]`.
    #[track_caller]
    pub(crate) fn proxy(&self, defaults: &str) -> Proxy {
        self.launch().defaults(defaults).start()
    }

    /// A proxy of this upstream and store, yet to be started.
    pub(crate) fn launch(&self) -> Launch<'_> {
        let launch = Launch { world: self, flags: Vec::new(), variables: Vec::new(), under: Vec::new() };
        launch.flag("listen", "127.0.0.1:0").flag("upstream", self.upstream.url()).flag("store", &self.store)
    }
}

#[must_use]
pub(crate) struct Launch<'a> {
    world: &'a World,
    flags: Vec<(&'static str, String)>,
    variables: Vec<(&'static str, String)>,
    under: Vec<String>,
}

impl Launch<'_> {
    /// Sets `--name value`, in place of an earlier one.
    pub(crate) fn flag(self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut launch = self.without(name);
        launch.flags.push((name, value.as_ref().to_str().unwrap().into()));
        launch
    }

    pub(crate) fn without(mut self, flag: &str) -> Self {
        self.flags.retain(|(name, _)| *name != flag);
        self
    }

    pub(crate) fn variable(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name, value.as_ref().to_str().unwrap().into()));
        self
    }

    pub(crate) fn toml(self, config: &str) -> Self {
        let file = self.world.write(&format!("{}.toml", new_key()), config);
        self.flag("config", file)
    }

    pub(crate) fn defaults(self, toml: &str) -> Self {
        self.toml(&format!("[defaults]\n{toml}"))
    }

    /// Runs it through a program that execs its last arguments, such as `prlimit`.
    pub(crate) fn under(self, wrapper: &[&str]) -> Self {
        Self { under: wrapper.iter().map(ToString::to_string).collect(), ..self }
    }

    #[track_caller]
    pub(crate) fn start(self) -> Proxy {
        let process = self.spawn();
        Proxy { port: process.port_in_log("the proxy is ready"), process }
    }

    /// Asserts that it fails at start-up, and gives what it printed.
    #[track_caller]
    pub(crate) fn refusal(self) -> String {
        let process = self.spawn();
        let code = process.wait().code();
        assert!(matches!(code, Some(1 | 2)), "it ended with {code:?}:\n{}", process.log());
        process.log()
    }

    fn spawn(self) -> Process {
        let mut words = self.under.iter().map(String::as_str).chain([BINARY, "proxy"]);
        let mut command = without_settings(Command::new(words.next().unwrap()));
        command.args(words).envs(self.variables).current_dir(self.world.folder.path());
        Process::spawn(command.args(self.flags.iter().map(|(name, value)| format!("--{name}={value}"))))
    }
}

/// Killed when it is dropped.
pub(crate) struct Proxy {
    pub(crate) port: u16,
    pub(crate) process: Process,
}

impl Proxy {
    /// `POST /pay` with a JSON body, under this key.
    pub(crate) fn post(&self, key: &str) -> Call {
        self.keyless().header("idempotency-key", key)
    }

    pub(crate) fn keyless(&self) -> Call {
        Call::post(self.port)
    }

    pub(crate) fn get(&self, path: &str) -> Call {
        Call::get(self.port, path)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the proxy's log:\n{:.4000}", self.process.log());
        }
    }
}
