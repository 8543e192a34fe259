//! PostgreSQL.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;

use crate::port::Port;
use crate::program::{find, is_root, run, try_run};
use crate::server::{Server, controls, shared};
use crate::watchdog::Folder;
use crate::{PASSWORD, wait_until};

/// The user and group to run as, since PostgreSQL and PgBouncer refuse to run as root.
static ACCOUNT: LazyLock<Option<(u32, u32)>> =
    LazyLock::new(|| is_root().then(|| (nobody("-u"), nobody("-g"))));

/// A PostgreSQL server that allows 500 connections.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    folder: PathBuf,
    databases: AtomicU32,
}

impl Postgres {
    /// Starts a server with no data.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more arguments for `postgres`, such as `["-c", "fsync=off"]`.
    pub fn start_with(arguments: &[&str]) -> Self {
        Self::start_with_files(arguments, &[])
    }

    /// The same, with these names and texts as files in its data folder, such as `pg_hba.conf` or `server.key`.
    pub fn start_with_files(arguments: &[&str], files: &[(&str, &str)]) -> Self {
        let folder = Folder::new();
        hand_over(folder.path());
        hand_over(&folder.write("password", PASSWORD));
        run(command("initdb", folder.path())
            .args(["--username=onceward", "--pwfile=password", "--auth=scram-sha-256"])
            .args(["--encoding=UTF8", "--no-sync"]));
        for (name, text) in files {
            hand_over(&folder.write(&format!("data/{name}"), text));
        }
        Self::launch(folder, arguments)
    }

    /// Starts a standby of this server. It is asynchronous unless `synchronous_standby_names` is set here.
    pub fn start_standby(&self) -> Self {
        let folder = Folder::new();
        hand_over(folder.path());
        self.copy_to(folder.path());
        Self::launch(folder, &[])
    }

    /// Throws its data away, and starts again on its port as a standby of `primary`.
    pub(crate) fn follow(&self, primary: &Self) {
        self.kill();
        fs::remove_dir_all(self.folder.join("data")).expect("the data can't be removed");
        primary.copy_to(&self.folder);
        self.restart();
    }

    fn copy_to(&self, folder: &Path) {
        run(command("pg_basebackup", folder)
            .args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"])
            .args(["--dbname", &url(self.port(), "postgres")]));
    }

    fn launch(folder: Folder, arguments: &[&str]) -> Self {
        let port = Port::reserve();
        let mut postgres = command("postgres", folder.path());
        postgres
            .args(["-h", "127.0.0.1", "-p", &port.number.to_string(), "-k", "", "-N", "500"])
            .args(arguments);
        let ready = |port| try_run(&mut psql(&url(port, "postgres"), "SELECT 1")).is_ok();
        Self {
            folder: folder.path().into(),
            // Unlike SIGKILL, SIGQUIT lets it free its shared memory.
            server: Server::start(postgres, folder, port, ready, Signal::QUIT),
            databases: AtomicU32::new(0),
        }
    }

    shared!(Postgres);
    controls!();

    /// Makes an empty database, and gives its URL with a superuser and password in it.
    pub fn new_database(&self) -> String {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.admin(&format!("CREATE DATABASE {name}"));
        url(self.port(), &name)
    }

    /// Runs statements as [`sql`](Self::sql) does, in the database `postgres`.
    #[track_caller]
    pub fn admin(&self, statement: &str) -> String {
        self.sql(&url(self.port(), "postgres"), statement)
    }

    /// Changes a setting of the whole server, and waits until new sessions have it. `SHOW` must give the same text.
    pub fn set(&self, name: &str, value: &str) {
        self.admin(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.admin("SELECT pg_reload_conf()");
        wait_until("the setting is in force", || self.admin(&format!("SHOW {name}")) == value);
    }

    /// Runs statements through `psql`, and gives a line for each row, with tabs between columns. An error panics.
    #[track_caller]
    pub fn sql(&self, url: &str, statement: &str) -> String {
        run(&mut psql(url, statement))
    }
}

/// One of PostgreSQL's programs, on the data in this folder.
fn command(name: &str, folder: &Path) -> Command {
    let mut command = unprivileged(find(&[name], "postgresql"));
    command.current_dir(folder).env("LC_ALL", "C").args(["-D", "data"]);
    command
}

pub(crate) fn unprivileged(program: PathBuf) -> Command {
    let mut command = Command::new(program);
    if let Some((user, group)) = *ACCOUNT {
        command.uid(user).gid(group);
    }
    command
}

/// Makes a file or folder private to the account of [`unprivileged`].
pub(crate) fn hand_over(path: &Path) {
    let mode = if path.is_dir() { 0o700 } else { 0o600 };
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).expect("the file's mode can't be set");
    if let Some((user, group)) = *ACCOUNT {
        chown(path, Some(user), Some(group)).expect("the file can't be given to `nobody`");
    }
}

fn url(port: u16, database: &str) -> String {
    format!("postgres://onceward:{PASSWORD}@127.0.0.1:{port}/{database}")
}

fn psql(url: &str, statement: &str) -> Command {
    let mut psql = Command::new(find(&["psql"], "postgresql-client"));
    psql.args(["--no-psqlrc", "--no-password", "--quiet", "--tuples-only", "--no-align"]);
    psql.args(["--field-separator=\t", "--dbname", url, "--command", statement]);
    psql
}

fn nobody(which_id: &str) -> u32 {
    run(Command::new("id").args([which_id, "nobody"])).parse().expect("`id` printed no number")
}
