//! The store under test.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use onceward_servers::{Mysql, Postgres, Redis, Relay};

use crate::PROXIES;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Kind {
    Sqlite,
    Postgres,
    /// MariaDB or MySQL, whichever is installed
    #[value(alias = "mariadb")]
    Mysql,
    /// With `appendfsync always`
    Redis,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub(crate) enum Store {
    File(PathBuf),
    /// Each proxy reaches the server through a link of its own.
    Remote {
        server: Box<Server>,
        url: String,
        links: Box<[Relay; PROXIES]>,
    },
}

pub(crate) enum Server {
    Postgres(Postgres),
    Mysql(Mysql),
    Redis(Redis),
}

impl Store {
    /// `file` is where a SQLite store goes.
    pub(crate) fn start(kind: Kind, file: PathBuf) -> Self {
        let server = match kind {
            Kind::Sqlite => return Self::File(file),
            Kind::Postgres => Server::Postgres(Postgres::start()),
            Kind::Mysql => Server::Mysql(Mysql::start()),
            Kind::Redis => Server::Redis(Redis::start()),
        };
        let url = match &server {
            Server::Postgres(server) => server.new_database(),
            Server::Mysql(server) => server.new_database(),
            Server::Redis(server) => server.url(),
        };
        Self::Remote {
            links: Box::new(std::array::from_fn(|_| Relay::to(&url))),
            server: Box::new(server),
            url,
        }
    }

    /// The URL that no fault touches.
    pub(crate) fn url(&self) -> String {
        match self {
            Self::File(path) => format!("sqlite://{}", path.display()),
            Self::Remote { url, .. } => url.clone(),
        }
    }

    pub(crate) fn url_for(&self, proxy: usize) -> String {
        match self {
            Self::File(_) => self.url(),
            Self::Remote { links, .. } => links[proxy].url(),
        }
    }
}

impl Server {
    pub(crate) fn kill(&self) {
        match self {
            Self::Postgres(server) => server.kill(),
            Self::Mysql(server) => server.kill(),
            Self::Redis(server) => server.kill(),
        }
    }

    pub(crate) fn restart(&self) {
        match self {
            Self::Postgres(server) => server.restart(),
            Self::Mysql(server) => server.restart(),
            Self::Redis(server) => server.restart(),
        }
    }
}
