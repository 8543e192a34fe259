//! The store under test.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use onceward_servers::{Mysql, PgBouncer, Postgres, PostgresPair, Redis, RedisSentinel, Relay};

use crate::PROXIES;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Kind {
    Sqlite,
    Postgres,
    /// PostgreSQL with a synchronous standby
    PostgresStandby,
    /// PostgreSQL behind PgBouncer in transaction mode
    Pgbouncer,
    /// MariaDB or MySQL, whichever is installed
    #[value(alias = "mariadb")]
    Mysql,
    /// With `appendfsync always`
    Redis,
    /// A primary and a replica under three sentinels
    RedisSentinel,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub(crate) struct Store {
    /// Each proxy reaches each host in the URL through a link of its own.
    pub(crate) links: [Vec<Relay>; PROXIES],
    pub(crate) servers: Servers,
    /// The URL that passes through no link.
    pub(crate) url: String,
    /// The ports in it, in the order of the links.
    ports: Vec<u16>,
}

pub(crate) enum Servers {
    File(PathBuf),
    Postgres(Postgres),
    PostgresPair(Box<PostgresPair>),
    Pooled(PgBouncer, Box<Postgres>),
    Mysql(Mysql),
    Redis(Redis),
    Sentinel(Box<RedisSentinel>),
}

impl Store {
    /// `file` is where a SQLite store goes.
    pub(crate) fn start(kind: Kind, file: PathBuf) -> Self {
        let servers = match kind {
            Kind::Sqlite => Servers::File(file),
            Kind::Postgres => Servers::Postgres(Postgres::start()),
            Kind::PostgresStandby => Servers::PostgresPair(PostgresPair::start().into()),
            Kind::Pgbouncer => {
                let postgres = Postgres::start();
                // By default it leaves a server that was down alone for 15 s.
                Servers::Pooled(
                    PgBouncer::start_with(&postgres, &["server_login_retry = 1"]),
                    postgres.into(),
                )
            }
            Kind::Mysql => Servers::Mysql(Mysql::start()),
            Kind::Redis => Servers::Redis(Redis::start()),
            Kind::RedisSentinel => {
                let group = RedisSentinel::start();
                group.hurry();
                Servers::Sentinel(group.into())
            }
        };
        let (url, ports) = match &servers {
            Servers::File(path) => (format!("sqlite://{}", path.display()), Vec::new()),
            Servers::Postgres(server) => (server.new_database(), vec![server.port()]),
            Servers::PostgresPair(pair) => (pair.url(), vec![pair.primary().port(), pair.standby().port()]),
            Servers::Pooled(pooler, server) => (pooler.url(&server.new_database()), vec![pooler.port()]),
            Servers::Mysql(server) => (server.new_database(), vec![server.port()]),
            Servers::Redis(server) => (server.url(), vec![server.port()]),
            Servers::Sentinel(group) => (group.url(), group.sentinels().iter().map(Redis::port).collect()),
        };
        let link = |port: &u16| Relay::to(&format!("tcp://{}", address(*port)));
        Self { links: std::array::from_fn(|_| ports.iter().map(link).collect()), servers, url, ports }
    }

    pub(crate) fn url_for(&self, proxy: usize) -> String {
        let links = self.ports.iter().zip(&self.links[proxy]);
        links.fold(self.url.clone(), |url, (port, link)| url.replace(&address(*port), &address(link.port())))
    }
}

fn address(port: u16) -> String {
    format!("127.0.0.1:{port}")
}
