//! Starts the servers that a run needs, each on a fresh store.

use std::cell::{LazyCell, RefCell};
use std::collections::HashSet;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use onceward_servers::{Mysql, Postgres, Process, Redis, free_port};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Store {
    Memory,
    Redis,
    Sqlite,
    Postgres,
    Mariadb,
}

impl Store {
    pub(crate) const ALL: [Self; 5] =
        [Self::Memory, Self::Redis, Self::Sqlite, Self::Postgres, Self::Mariadb];
    pub(crate) const SQL: [Self; 3] = [Self::Sqlite, Self::Postgres, Self::Mariadb];
}

impl std::fmt::Display for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["Memory", "Redis", "SQLite", "PostgreSQL", "MariaDB"][*self as usize])
    }
}

/// What the load is aimed at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Bare,
    BareActix,
    Layer(Store),
    /// One of `bench-server`'s other modes.
    Mode(Store, &'static str),
    Peer(Store),
    Nginx,
    Proxy(Store),
    /// The proxy, with load that has a key only under a name that it does not look for.
    UnguardedProxy,
}

pub(crate) struct Rig {
    redis: LazyCell<Redis>,
    postgres: LazyCell<Postgres>,
    mariadb: LazyCell<Mysql>,
    built: RefCell<HashSet<&'static str>>,
    binaries: PathBuf,
}

/// An empty store. Dropping it frees its space, so that one run's data does not slow the next.
pub(crate) struct Fresh<'a> {
    pub(crate) url: String,
    pub(crate) folder: TempDir,
    store: Store,
    rig: &'a Rig,
}

pub(crate) struct Running {
    pub(crate) port: u16,
    app_port: u16,
    /// The one that the load is aimed at comes first.
    processes: Vec<Process>,
    _folder: TempDir,
}

pub(crate) fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

impl Rig {
    pub(crate) fn new() -> anyhow::Result<Self> {
        Ok(Self {
            redis: LazyCell::new(|| Redis::start_with(&["--appendonly", "no", "--save", ""])),
            postgres: LazyCell::new(Postgres::start),
            mariadb: LazyCell::new(Mysql::start),
            built: RefCell::default(),
            binaries: binaries()?,
        })
    }

    pub(crate) fn fresh(&self, store: Store) -> anyhow::Result<Fresh<'_>> {
        let folder = tempfile::tempdir()?;
        let url = match store {
            Store::Memory => "memory://".into(),
            Store::Redis => format!("{}?volatile=true", self.redis.url()),
            Store::Sqlite => format!("sqlite://{}/bench.db", folder.path().display()),
            Store::Postgres => self.postgres.new_database(),
            Store::Mariadb => self.mariadb.new_database(),
        };
        Ok(Fresh { url, folder, store, rig: self })
    }

    /// Builds a server by itself, as its users would, beside this program.
    fn command(&self, program: &'static str) -> anyhow::Result<Command> {
        if let ("onceward", Some(given)) = (program, std::env::var_os("ONCEWARD_BIN")) {
            return Ok(Command::new(given));
        }
        if self.built.borrow_mut().insert(program) {
            let package: &[_] = match program {
                "peer-server" => &["--manifest-path", "bench/peer/Cargo.toml", "--ignore-rust-version"],
                "onceward" => &["-p", "onceward-cli"],
                _ => &["-p", "onceward-bench", "--bin", program],
            };
            let mut cargo = Command::new(env!("CARGO"));
            cargo.current_dir(repository()).args(["build", "--release", "--quiet", "--target-dir"]);
            ensure!(
                cargo.arg(self.binaries.join("..")).args(package).status()?.success(),
                "{program} could not be built"
            );
        }
        Ok(Command::new(self.binaries.join(program)))
    }

    /// Starts `subject` on the store at `url`.
    pub(crate) fn start(&self, subject: Subject, url: &str) -> anyhow::Result<Running> {
        let (folder, app_port, front_port) = (tempfile::tempdir()?, free_port(), free_port());
        let (program, variant, mode) = match subject {
            Subject::BareActix => ("bench-server", "bare", Some("actix")),
            Subject::Layer(_) => ("bench-server", url, None),
            Subject::Mode(_, mode) => ("bench-server", url, Some(mode)),
            Subject::Peer(_) => ("peer-server", url.trim_end_matches("?volatile=true"), None),
            _ => ("bench-server", "bare", None),
        };
        let mut processes =
            vec![Process::spawn(self.command(program)?.args([variant, &app_port.to_string()]).args(mode))];
        processes[0].wait_for_port(app_port);
        let front = match subject {
            Subject::Nginx => Some(nginx(folder.path(), front_port, app_port)?),
            Subject::Proxy(_) | Subject::UnguardedProxy => {
                let config = folder.path().join("proxy.toml");
                let header =
                    if subject == Subject::UnguardedProxy { "Another-Key" } else { "Idempotency-Key" };
                std::fs::write(&config, format!("defaults.key.header = {header:?}"))?;
                let (listen, upstream) =
                    (format!("127.0.0.1:{front_port}"), format!("http://127.0.0.1:{app_port}"));
                let arguments =
                    ["proxy", "--listen", &listen, "--upstream", &upstream, "--store", url, "--config"];
                Some(Process::spawn(self.command("onceward")?.args(arguments).arg(config)))
            }
            _ => None,
        };
        let port = front.as_ref().map_or(app_port, |_| front_port);
        processes.splice(..0, front);
        processes[0].wait_for_port(port);
        Ok(Running { port, app_port, processes, _folder: folder })
    }
}

impl Subject {
    pub(crate) fn store(self) -> Store {
        match self {
            Self::Layer(store) | Self::Mode(store, _) | Self::Peer(store) | Self::Proxy(store) => store,
            Self::UnguardedProxy => Store::Sqlite,
            Self::Bare | Self::BareActix | Self::Nginx => Store::Memory,
        }
    }
}

impl Fresh<'_> {
    /// The bytes that a SQLite or PostgreSQL store takes on disk.
    pub(crate) fn size(&self) -> anyhow::Result<u64> {
        if self.store == Store::Postgres {
            return Ok(self
                .rig
                .postgres
                .sql(&self.url, "SELECT pg_total_relation_size('onceward_records')")
                .trim()
                .parse()?);
        }
        std::fs::read_dir(&self.folder)?.map(|file| Ok(file?.metadata()?.len())).sum()
    }

    /// Lets a database finish the background work that loading it has left.
    pub(crate) fn settle(&self) {
        if self.store == Store::Postgres {
            ["VACUUM ANALYZE", "CHECKPOINT"]
                .iter()
                .for_each(|statement| drop(self.rig.postgres.sql(&self.url, statement)));
        }
    }
}

impl Drop for Fresh<'_> {
    fn drop(&mut self) {
        let (server, name) = self.url.rsplit_once('/').unwrap_or_default();
        match self.store {
            Store::Redis => drop(self.rig.redis.cli(&["FLUSHALL"])),
            Store::Postgres => drop(
                self.rig
                    .postgres
                    .sql(&format!("{server}/postgres"), &format!("DROP DATABASE {name} (FORCE)")),
            ),
            Store::Mariadb => drop(self.rig.mariadb.sql(&self.url, &format!("DROP DATABASE {name}"))),
            Store::Memory | Store::Sqlite => {}
        }
    }
}

impl Running {
    /// How often the handler has run.
    pub(crate) fn executions(&self) -> anyhow::Result<u64> {
        let (mut stream, mut answer) =
            (std::net::TcpStream::connect(("127.0.0.1", self.app_port))?, String::new());
        stream.write_all(b"GET /count HTTP/1.1\r\nHost: bench\r\nConnection: close\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        answer.rsplit('\n').next().and_then(|count| count.parse().ok()).context("the count is not a number")
    }

    /// The resident memory of the process that the load is aimed at.
    pub(crate) fn resident_bytes(&self) -> anyhow::Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.processes[0].id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
    }

    pub(crate) fn log(&self) -> String {
        self.processes[0].log()
    }
}

fn binaries() -> anyhow::Result<PathBuf> {
    Ok(std::env::current_exe()?.parent().context("the benchmark is in no folder")?.into())
}

fn nginx(folder: &Path, port: u16, upstream: u16) -> anyhow::Result<Process> {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temp;"))
        .join(" ");
    let config = format!(
        "daemon off; worker_processes auto; pid nginx.pid; events {{ worker_connections 4096; }}
         http {{ access_log off; keepalive_requests 1000000000; {temporary}
           upstream app {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 1000000000; }}
           server {{ listen 127.0.0.1:{port} reuseport;
             location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection \"\"; }} }} }}"
    );
    std::fs::write(folder.join("nginx.conf"), config)?;
    let program = Some("/usr/sbin/nginx").filter(|path| Path::new(path).exists()).unwrap_or("nginx");
    Ok(Process::spawn(Command::new(program).args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder)))
}
