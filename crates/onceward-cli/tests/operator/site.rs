//! One installation: a store and a namespace, with its proxy, its application code and its operator's shell.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use onceward::admin::KeyInfo;
use onceward::{Engine, Error, Failure, Policy, Verdict};
use onceward_servers::PASSWORD;
use serde_json::Value;

use crate::support::{Call, Launch, Proxy, RUNTIME, Script, World, new_key, onceward};

pub(crate) struct Site {
    pub(crate) world: World,
    pub(crate) namespace: String,
}

/// An error that leaves its key unknown.
#[derive(Debug)]
pub(crate) struct TimedOut;

impl Failure for TimedOut {
    fn verdict(&self) -> Verdict {
        Verdict::Unknown
    }
}

impl Site {
    pub(crate) fn sqlite() -> Self {
        Self { world: World::new(), namespace: new_key() }
    }

    pub(crate) fn on(store: &str) -> Self {
        Self { world: World::on(store), namespace: new_key() }
    }

    pub(crate) fn launch(&self) -> Launch<'_> {
        self.world.launch().flag("namespace", &self.namespace)
    }

    /// The engine of an application that uses the library.
    pub(crate) fn engine(&self) -> Engine {
        RUNTIME.block_on(async {
            let store = onceward_stores::open(&self.world.store).await.unwrap();
            Engine::builder(store).namespace(&self.namespace).sweeps(false).build().unwrap()
        })
    }

    /// The binary, in the site's folder and with its store and namespace.
    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = onceward();
        command.args(arguments).current_dir(self.world.folder.path());
        command.env("ONCEWARD_STORE", &self.world.store).env("ONCEWARD_NAMESPACE", &self.namespace);
        command
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments), b"")
    }

    /// Runs a command that must succeed, with `--json`.
    #[track_caller]
    pub(crate) fn json(&self, arguments: &[&str]) -> Value {
        self.run(&[arguments, &["--json"]].concat()).exits(0).json()
    }

    /// The keys that `keys list` gives with these flags, sorted.
    #[track_caller]
    pub(crate) fn keys(&self, flags: &[&str]) -> Vec<String> {
        keys_in(&self.json(&[&["keys", "list"], flags].concat())["keys"])
    }

    /// The only record of this key.
    #[track_caller]
    pub(crate) fn record(&self, key: &str) -> Value {
        let [record] = &self.json(&["keys", "show", key])["keys"].as_array().unwrap().clone()[..] else {
            panic!("{key} has several records");
        };
        record.clone()
    }

    pub(crate) fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.world.folder.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

pub(crate) fn keys_in(records: &Value) -> Vec<String> {
    let records = records.as_array().unwrap().iter();
    let mut keys = Vec::from_iter(records.map(|record| record["key"].as_str().unwrap().to_owned()));
    keys.sort();
    keys
}

/// Sends a request whose outcome stays unknown.
#[track_caller]
pub(crate) fn lose(call: Call) {
    call.script(Script::new().status(504)).send().fresh(504);
}

/// Calls the function `charge` under each key, and leaves its outcome unknown.
pub(crate) fn lose_calls(engine: &Engine, policy: Policy, keys: impl IntoIterator<Item: AsRef<str>>) {
    let charge = engine.operation("charge", policy).unwrap();
    let calls = keys.into_iter().map(async |key| {
        let outcome = charge.call(key.as_ref()).run(async |_| Err::<(), _>(TimedOut)).await;
        assert!(matches!(outcome, Err(Error::MayHaveRun(_))), "{outcome:?}");
    });
    RUNTIME.block_on(futures_util::future::join_all(calls));
    onceward_servers::wait_until("all is recorded", || engine.is_idle());
}

pub(crate) fn info(engine: &Engine, key: &str) -> KeyInfo {
    RUNTIME.block_on(engine.admin().find(key)).unwrap().pop().unwrap()
}

/// A proxy with an admin listener.
pub(crate) struct Watched {
    pub(crate) proxy: Proxy,
    admin_port: u16,
}

impl Watched {
    pub(crate) fn start(launch: Launch<'_>) -> Self {
        let proxy = launch.flag("admin", "127.0.0.1:0").start();
        Self { admin_port: proxy.process.port_in_log("serving /live"), proxy }
    }

    pub(crate) fn admin(&self, path: &str) -> Call {
        Call::get(self.admin_port, path)
    }

    pub(crate) fn metrics(&self) -> String {
        self.admin("/metrics").send().fresh(200).text()
    }

    #[track_caller]
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let page = self.metrics();
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("there is no {series} in\n{page}")).parse().unwrap()
    }
}

/// A command that has ended.
#[derive(Debug)]
pub(crate) struct Ran {
    code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command, input: &[u8]) -> Self {
        let mut child = piped(command).spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        // A command that refuses early reads nothing.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert!(!self.out.contains(PASSWORD) && !self.err.contains(PASSWORD), "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.out.contains(text) || self.err.contains(text), "{text:?} is not in {self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: status.code(), out: text(stdout), err: text(stderr) }
    }
}

pub(crate) fn piped(command: &mut Command) -> &mut Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped())
}
