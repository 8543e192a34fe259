//! PostgreSQL.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;

use crate::PASSWORD;
use crate::port::Port;
use crate::program::{find, is_root, run, try_run};
use crate::server::{Server, controls, shared};
use crate::watchdog::Folder;

/// A PostgreSQL server that allows 500 connections.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
    databases: AtomicU32,
}

impl Postgres {
    /// Starts a server with no data.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more arguments for `postgres`, such as `["-c", "fsync=off"]`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let (folder, port) = (Folder::new(), Port::reserve());
        let password_file = folder.write("password", PASSWORD);
        // PostgreSQL refuses to run as root.
        let account = is_root().then(|| (nobody("-u"), nobody("-g")));
        let command = |name| {
            let mut command = Command::new(find(&[name], "postgresql"));
            command.current_dir(folder.path()).env("LC_ALL", "C").args(["-D", "data"]);
            if let Some((user, group)) = account {
                command.uid(user).gid(group);
            }
            command
        };
        if let Some((user, group)) = account {
            for path in [folder.path(), &password_file] {
                chown(path, Some(user), Some(group)).expect("the folder can't be given to `nobody`");
            }
        }
        run(command("initdb")
            .args(["--username=onceward", "--pwfile=password", "--auth=scram-sha-256"])
            .args(["--encoding=UTF8", "--no-sync"]));

        let mut postgres = command("postgres");
        postgres
            .args(["-h", "127.0.0.1", "-p", &port.number.to_string(), "-k", "", "-N", "500"])
            .args(arguments);
        let ready = |port| try_run(&mut psql(&url(port, "postgres"), "SELECT 1")).is_ok();
        // Unlike SIGKILL, SIGQUIT lets it free its shared memory.
        Self {
            server: Server::start(postgres, folder, port, ready, Signal::QUIT),
            databases: AtomicU32::new(0),
        }
    }

    shared!(Postgres);
    controls!();

    /// Makes an empty database, and gives its URL with a superuser and password in it.
    pub fn new_database(&self) -> String {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.sql(&url(self.port(), "postgres"), &format!("CREATE DATABASE {name}"));
        url(self.port(), &name)
    }

    /// Runs statements through `psql`, and gives a line for each row, with tabs between columns. An error panics.
    #[track_caller]
    pub fn sql(&self, url: &str, statement: &str) -> String {
        run(&mut psql(url, statement))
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
