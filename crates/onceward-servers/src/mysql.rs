//! MySQL and MariaDB.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;

use crate::PASSWORD;
use crate::port::Port;
use crate::program::{find, is_root, run, try_run};
use crate::server::{Server, controls, shared};
use crate::watchdog::Folder;

/// A MySQL or MariaDB server, whichever is found first, that allows 500 connections.
#[derive(Debug)]
pub struct Mysql {
    server: Server,
    databases: AtomicU32,
}

impl Mysql {
    /// Starts a server with no data.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more arguments for `mysqld`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let (folder, port) = (Folder::new(), Port::reserve());
        let program = find(&["mariadbd", "mysqld"], "mariadb-server");
        let path = |option, name| format!("--{option}={}", folder.join(name).display());
        // Servers that share a folder for temporary files delete each other's.
        let mut common = vec!["--no-defaults".to_owned(), path("datadir", "data"), path("tmpdir", "")];
        common.extend(is_root().then(|| "--user=root".to_owned()));

        if run(Command::new(&program).arg("--version")).contains("MariaDB") {
            let installer = find(&["mariadb-install-db"], "mariadb-server");
            run(Command::new(installer).args(&common).args(["--skip-test-db", "--skip-name-resolve"]));
        } else {
            run(Command::new(&program).args(&common).arg("--initialize-insecure"));
        }

        let account = format!(
            "CREATE USER IF NOT EXISTS onceward IDENTIFIED BY '{PASSWORD}';\n\
             GRANT ALL ON *.* TO onceward WITH GRANT OPTION;\n"
        );
        folder.write("account.sql", &account);
        let mut mysqld = Command::new(program);
        mysqld
            .args(common)
            .args([path("init-file", "account.sql"), path("socket", "socket"), path("pid-file", "pid")])
            .args(["--bind-address=127.0.0.1", &format!("--port={}", port.number), "--loose-mysqlx=OFF"])
            .args(["--skip-name-resolve", "--max-connections=500", "--innodb-flush-log-at-trx-commit=1"])
            .args(arguments);
        let ready = |port| try_run(&mut client(&url(port, "mysql"), "SELECT 1")).is_ok();
        Self {
            server: Server::start(mysqld, folder, port, ready, Signal::KILL),
            databases: AtomicU32::new(0),
        }
    }

    shared!(Mysql);
    controls!();

    /// Makes an empty database, and gives its URL with a superuser and password in it.
    pub fn new_database(&self) -> String {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.sql(&url(self.port(), "mysql"), &format!("CREATE DATABASE {name}"));
        url(self.port(), &name)
    }

    /// Runs statements through the command-line client, and gives a line for each row, with tabs between columns.
    /// An error panics.
    #[track_caller]
    pub fn sql(&self, url: &str, statement: &str) -> String {
        run(&mut client(url, statement))
    }
}

fn url(port: u16, database: &str) -> String {
    format!("mysql://onceward:{PASSWORD}@127.0.0.1:{port}/{database}")
}

fn client(url: &str, statement: &str) -> Command {
    let [user, password, port, database] =
        parts(url).unwrap_or_else(|| panic!("{url} is not mysql://USER:PASSWORD@127.0.0.1:PORT/DATABASE"));
    let mut client = Command::new(find(&["mariadb", "mysql"], "mariadb-client"));
    client.args(["--no-defaults", "--batch", "--skip-column-names", "--default-character-set=utf8mb4"]);
    client.args(["--host=127.0.0.1", "--port", port, "--user", user, &format!("--password={password}")]);
    client.args(["--execute", statement, database]);
    client
}

fn parts(url: &str) -> Option<[&str; 4]> {
    let (account, place) = url.split_once("://")?.1.split_once("@127.0.0.1:")?;
    let (user, password) = account.split_once(':').unwrap_or((account, ""));
    let (port, database) = place.split('?').next()?.split_once('/')?;
    Some([user, password, port, database])
}
