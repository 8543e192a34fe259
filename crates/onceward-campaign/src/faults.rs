//! The faults, one after the other. Each strikes while a request is between its effect and its record.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use onceward_servers::Signal;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::campaign::PATIENCE;
use crate::clients::Clients;
use crate::proxies::Proxy;
use crate::store::Store;
use crate::upstream::{Caught, Upstream};
use crate::{PROXIES, Plan};

/// Longer than a proxy lets a client wait for its store, so results are acknowledged before they are stored.
const LONG_OUTAGE: Duration = Duration::from_secs(6);
/// A write that failed is retried at most this much later.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    Cut,
    Stall,
    Crash,
}

const TURNS: [Fault; 5] = [Fault::Kill, Fault::Freeze, Fault::Cut, Fault::Stall, Fault::Crash];

pub(crate) struct Targets<'a> {
    pub(crate) proxies: &'a mut [Proxy; PROXIES],
    pub(crate) store: &'a Store,
    pub(crate) upstream: &'a Upstream,
    pub(crate) clients: &'a Clients,
}

impl Targets<'_> {
    /// Spreads the plan's faults over its keys, and counts them by name.
    pub(crate) fn suffer(&mut self, plan: &Plan) -> anyhow::Result<BTreeMap<&'static str, u64>> {
        let (mut random, mut tally) = (SmallRng::seed_from_u64(plan.seed), BTreeMap::new());
        for (number, fault) in (0..plan.faults as usize).zip(TURNS.into_iter().cycle()) {
            let due = plan.keys as usize * (number + 1) / (plan.faults as usize + 1);
            // The clients bound this wait: they start a new key or give up.
            while self.clients.keys() < due && !self.clients.has_given_up() {
                sleep(Duration::from_millis(10));
            }
            if self.clients.has_given_up() {
                break;
            }
            let is_long = matches!(fault, Fault::Cut | Fault::Stall) && number / TURNS.len() % 5 == 4;
            let length = Duration::from_millis(plan.lease_ms).mul_f64(random.random_range(1.2..2.0));
            let length = if is_long { length.max(LONG_OUTAGE) } else { length };
            let victim = random.random_range(0..PROXIES);

            let caught = self.upstream.catch(victim)?;
            // The other requests would otherwise always be caught just after a batch of claims.
            sleep(Duration::from_millis(random.random_range(0..20)));
            let struck = Instant::now();
            *tally.entry(self.strike(fault, victim, length, caught)?).or_default() += 1;
            self.recover(struck)?;
        }
        Ok(tally)
    }

    /// Breaks something, lets the caught answer go, and mends it after `length`.
    fn strike(
        &mut self,
        fault: Fault,
        victim: usize,
        length: Duration,
        caught: Caught,
    ) -> anyhow::Result<&'static str> {
        let endure = || {
            drop(caught);
            sleep(length);
        };
        Ok(match (fault, self.store) {
            (Fault::Kill, _) => {
                self.proxies[victim].process.kill();
                endure();
                self.proxies[victim].restart();
                "proxy killed"
            }
            (Fault::Freeze, _) => {
                self.proxies[victim].process.signal(Signal::Stop);
                endure();
                self.proxies[victim].process.signal(Signal::Cont);
                "proxy frozen"
            }
            (Fault::Cut, Store::Remote { links, .. }) => {
                links[victim].cut();
                endure();
                links[victim].mend();
                "link cut"
            }
            (Fault::Stall, Store::Remote { links, .. }) => {
                links[victim].stall();
                endure();
                links[victim].mend();
                "link stalled"
            }
            (Fault::Crash, Store::Remote { server, .. }) => {
                server.kill();
                endure();
                server.restart();
                "store killed"
            }
            // A file has no link to break, but a stranger can keep the proxies from writing to it.
            (Fault::Cut | Fault::Stall, Store::File(path)) => {
                let _lock = write_lock(path)?;
                endure();
                "write lock held"
            }
            // The proxies are SQLite's server: when all die, the next one has to recover the log.
            (Fault::Crash, Store::File(_)) => {
                self.proxies.iter().for_each(|proxy| proxy.process.signal(Signal::Kill));
                self.proxies.iter().for_each(|proxy| _ = proxy.process.wait());
                endure();
                self.proxies.iter_mut().for_each(Proxy::restart);
                "all proxies killed"
            }
        })
    }

    /// Waits until every proxy works again, so that faults do not overlap.
    fn recover(&self, struck: Instant) -> anyhow::Result<()> {
        let mended = Instant::now();
        while !self.clients.all_served_since(mended) && !self.clients.has_given_up() {
            self.proxies.iter().try_for_each(Proxy::ensure_alive)?;
            ensure!(mended.elapsed() < PATIENCE, "a proxy has not recovered {PATIENCE:?} after a fault");
            sleep(Duration::from_millis(10));
        }
        // After a long outage a proxy holds results that only it knows, and they would die with it.
        if struck.elapsed() > LONG_OUTAGE / 2 {
            sleep(RETRY_PAUSE);
        }
        Ok(())
    }
}

/// Holds the database's write lock until the connection is dropped.
fn write_lock(path: &Path) -> anyhow::Result<rusqlite::Connection> {
    let mut connection = rusqlite::Connection::open(path)?;
    // SQLite's own waiting backs off, and would starve beside three busy writers.
    connection.busy_handler(Some(|tries: i32| {
        sleep(Duration::from_millis(1));
        u128::from(tries.unsigned_abs()) < PATIENCE.as_millis()
    }))?;
    connection.execute_batch("BEGIN IMMEDIATE")?;
    Ok(connection)
}
