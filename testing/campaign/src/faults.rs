//! What can be broken, and how it is mended.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use onceward_servers::{Relay, Signal};

use crate::PROXIES;
use crate::campaign::WAIT_TIMEOUT;
use crate::proxies::Proxy;
use crate::store::{Servers, Store};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    Kill,
    Freeze,
    Cut,
    Stall,
    /// Of the primary. A replica takes over where there is one.
    Crash,
    ReplicaCrash,
    PoolerCrash,
    Switchover,
}

/// What a fault strikes. Faults that overlap strike different parts, and are mended in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Server,
    Network,
    Proxy,
}

/// Undoes a fault.
pub(crate) type Mend<'a> = Box<dyn FnOnce(&mut [Proxy; PROXIES]) + 'a>;

impl Fault {
    /// The faults that this store can suffer, in their turns.
    pub(crate) fn all_for(store: &Store) -> Vec<Self> {
        let own: &[Self] = match store.servers {
            Servers::PostgresPair(_) => &[Self::ReplicaCrash],
            Servers::Pooled(..) => &[Self::PoolerCrash],
            Servers::Sentinel(_) => &[Self::ReplicaCrash, Self::Switchover],
            _ => &[],
        };
        [&[Self::Kill, Self::Freeze, Self::Cut, Self::Stall, Self::Crash], own].concat()
    }

    pub(crate) fn part(self, store: &Store) -> Part {
        match (self, &store.servers) {
            (Self::Kill | Self::Freeze, _) | (Self::Crash, Servers::File(_)) => Part::Proxy,
            (Self::Cut | Self::Stall, _) => Part::Network,
            _ => Part::Server,
        }
    }

    /// The proxies that it kills.
    pub(crate) fn dead(self, store: &Store, victim: usize) -> Vec<usize> {
        match (self, &store.servers) {
            (Self::Kill, _) => vec![victim],
            (Self::Crash, Servers::File(_)) => (0..PROXIES).collect(),
            _ => Vec::new(),
        }
    }

    /// Breaks something, and gives the name of what it did.
    pub(crate) fn strike<'a>(
        self,
        store: &'a Store,
        proxies: &[Proxy; PROXIES],
        victim: usize,
    ) -> anyhow::Result<(&'static str, Mend<'a>)> {
        let links = &store.links[victim];
        let mend_links = move || links.iter().for_each(Relay::mend);
        macro_rules! crash {
            ($name:literal, $server:expr) => {{
                let server = $server;
                server.kill();
                ($name, by(move || server.restart()))
            }};
        }
        Ok(match (self, &store.servers) {
            (Self::Kill, _) => {
                proxies[victim].process.kill();
                ("proxy killed", Box::new(move |proxies| proxies[victim].restart()))
            }
            (Self::Freeze, _) => {
                proxies[victim].process.signal(Signal::Stop);
                ("proxy frozen", Box::new(move |proxies| proxies[victim].process.signal(Signal::Cont)))
            }
            // A file has no link to break, but a stranger can keep the proxies from writing to it.
            (Self::Cut | Self::Stall, Servers::File(path)) => {
                let lock = write_lock(path)?;
                ("write lock held", by(move || drop(lock)))
            }
            (Self::Cut, _) => {
                links.iter().for_each(Relay::cut);
                ("link cut", by(mend_links))
            }
            (Self::Stall, _) => {
                links.iter().for_each(Relay::stall);
                ("link stalled", by(mend_links))
            }
            // The proxies are SQLite's server: when all die, the next one has to recover the log.
            (_, Servers::File(_)) => {
                proxies.iter().for_each(|proxy| proxy.process.signal(Signal::Kill));
                proxies.iter().for_each(|proxy| _ = proxy.process.wait());
                ("all proxies killed", Box::new(|proxies| proxies.iter_mut().for_each(Proxy::restart)))
            }
            (_, Servers::Postgres(server)) => crash!("store killed", server),
            (_, Servers::Mysql(server)) => crash!("store killed", server),
            (_, Servers::Redis(server)) => crash!("store killed", server),
            (Self::PoolerCrash, Servers::Pooled(pooler, _)) => crash!("pooler killed", pooler),
            (_, Servers::Pooled(_, server)) => crash!("store killed", server),
            (Self::ReplicaCrash, Servers::PostgresPair(pair)) => crash!("standby killed", pair.standby()),
            (_, Servers::PostgresPair(pair)) => {
                pair.primary().kill();
                let promote = move || {
                    pair.promote();
                    pair.rejoin();
                };
                ("primary killed and standby promoted", by(promote))
            }
            (Self::ReplicaCrash, Servers::Sentinel(group)) => {
                let replica = group.replica();
                replica.kill();
                let restart = move || {
                    replica.restart();
                    group.wait_for_rejoin(replica);
                };
                ("replica killed", by(restart))
            }
            (Self::Switchover, Servers::Sentinel(group)) => {
                let old = group.begin_switchover();
                ("planned failover", by(move || group.wait_for_rejoin(old)))
            }
            (_, Servers::Sentinel(group)) => {
                let old = group.primary();
                old.kill();
                let restart = move || {
                    group.wait_for_successor(old);
                    old.restart();
                    group.wait_for_rejoin(old);
                };
                ("primary killed and replica promoted", by(restart))
            }
        })
    }
}

/// A mend that leaves the proxies alone.
fn by<'a>(mend: impl FnOnce() + 'a) -> Mend<'a> {
    Box::new(|_| mend())
}

/// Holds the database's write lock until the connection is dropped.
fn write_lock(path: &Path) -> anyhow::Result<rusqlite::Connection> {
    let mut connection = rusqlite::Connection::open(path)?;
    // SQLite's own waiting backs off, and would starve beside three busy writers.
    connection.busy_handler(Some(|tries: i32| {
        sleep(Duration::from_millis(1));
        u128::from(tries.unsigned_abs()) < WAIT_TIMEOUT.as_millis()
    }))?;
    connection.execute_batch("BEGIN IMMEDIATE")?;
    Ok(connection)
}
