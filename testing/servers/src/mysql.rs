//! MySQL and MariaDB.

use std::path::Path;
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
    pub(crate) server: Server,
    databases: AtomicU32,
}

impl Mysql {
    /// Starts a server with no data.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// The same, with more arguments for `mysqld`.
    pub fn start_with(arguments: &[&str]) -> Self {
        let chosen = std::env::var("ONCEWARD_TEST_MYSQL").ok();
        let program =
            find(&chosen.as_deref().map_or(vec!["mariadbd", "mysqld"], |name| vec![name]), "mariadb-server");
        let folder = Folder::new();
        install(&program, &folder);
        Self::launch(&program, folder, Port::reserve(), "", arguments)
    }

    /// Starts a server on the data in this folder. At each start it runs `preamble`, and makes the account.
    pub(crate) fn launch(
        program: &Path,
        folder: Folder,
        port: Port,
        preamble: &str,
        arguments: &[&str],
    ) -> Self {
        let path = |option, name| path_option(&folder, option, name);
        let account = format!(
            "{preamble}CREATE USER IF NOT EXISTS onceward IDENTIFIED BY '{PASSWORD}';\n\
             GRANT ALL ON *.* TO onceward WITH GRANT OPTION;\n"
        );
        folder.write("account.sql", &account);
        let mut mysqld = Command::new(program);
        mysqld
            .args(common_arguments(&folder))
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

    /// Makes it an asynchronous replica of `source`, unless their arguments say otherwise. Both need a `--server-id`, and
    /// the source a binary log.
    pub fn follow(&self, source: &Self) {
        let (admin, port) = (url(self.port(), "mysql"), source.port());
        let change = format!(
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'onceward', \
             MASTER_PASSWORD = '{PASSWORD}'"
        );
        let change = if self.is_mariadb() {
            change
        } else {
            change.replace("CHANGE MASTER", "CHANGE REPLICATION SOURCE").replace("MASTER_", "SOURCE_")
                + ", SOURCE_SSL = 1"
        };
        self.sql(&admin, &format!("{change}; START REPLICA"));
    }

    /// Whether it is MariaDB, and not Oracle's MySQL.
    pub fn is_mariadb(&self) -> bool {
        self.sql(&url(self.port(), "mysql"), "SELECT VERSION()").contains("MariaDB")
    }

    /// Runs statements through the command-line client, and gives a line for each row, with tabs between columns.
    /// An error panics.
    #[track_caller]
    pub fn sql(&self, url: &str, statement: &str) -> String {
        run(&mut client(url, statement))
    }
}

/// Makes the system tables in the folder's `data`.
pub(crate) fn install(program: &Path, folder: &Folder) {
    let common = common_arguments(folder);
    if run(Command::new(program).arg("--version")).contains("MariaDB") {
        let installer = find(&["mariadb-install-db"], "mariadb-server");
        run(Command::new(installer).args(common).args(["--skip-test-db", "--skip-name-resolve"]));
    } else {
        run(Command::new(program).args(common).arg("--initialize-insecure"));
    }
}

fn common_arguments(folder: &Folder) -> Vec<String> {
    // Servers that share a folder for temporary files delete each other's.
    let mut common = vec![
        "--no-defaults".to_owned(),
        path_option(folder, "datadir", "data"),
        path_option(folder, "tmpdir", ""),
    ];
    common.extend(is_root().then(|| "--user=root".to_owned()));
    common
}

fn path_option(folder: &Folder, option: &str, name: &str) -> String {
    format!("--{option}={}", folder.join(name).display())
}

pub(crate) fn url(port: u16, database: &str) -> String {
    format!("mysql://onceward:{PASSWORD}@127.0.0.1:{port}/{database}")
}

pub(crate) fn client(url: &str, statement: &str) -> Command {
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
