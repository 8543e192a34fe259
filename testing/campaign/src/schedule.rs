//! When the faults strike: each while a request is between its effect and its record, and some on top of another.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::campaign::WAIT_TIMEOUT;
use crate::clients::Clients;
use crate::faults::{Fault, Part};
use crate::proxies::Proxy;
use crate::store::{Servers, Store};
use crate::upstream::Upstream;
use crate::{PROXIES, Settings};

/// Longer than a proxy lets a client wait for its store, so results are acknowledged before they are stored.
const LONG_OUTAGE: Duration = Duration::from_secs(6);
/// A write that failed is retried at most this much later.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Targets<'a> {
    pub(crate) proxies: &'a mut [Proxy; PROXIES],
    pub(crate) store: &'a Store,
    pub(crate) upstream: &'a Upstream,
    pub(crate) clients: &'a Clients,
}

/// The faults by name: those that took their turn, and those that overlapped them.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) first: BTreeMap<&'static str, u64>,
    pub(crate) overlapping: BTreeMap<&'static str, u64>,
}

/// One turn.
struct Round {
    fault: Fault,
    /// The proxy whose request is caught.
    victim: usize,
    length: Duration,
    second: Option<Second>,
}

struct Second {
    fault: Fault,
    victim: usize,
    delay: Duration,
}

impl Targets<'_> {
    /// Spreads the faults over the keys.
    pub(crate) fn suffer(&mut self, settings: &Settings) -> anyhow::Result<Tally> {
        let (mut random, mut tally) = (SmallRng::seed_from_u64(settings.seed), Tally::default());
        for number in 0..settings.faults as usize {
            let due = settings.keys as usize * (number + 1) / (settings.faults as usize + 1);
            // The clients bound this wait: they start a new key or give up.
            while self.clients.keys() < due && !self.clients.has_given_up() {
                sleep(Duration::from_millis(10));
            }
            if self.clients.has_given_up() {
                break;
            }
            let round = self.draw(settings, number, &mut random);
            self.endure(&round, Duration::from_millis(random.random_range(0..20)), &mut tally)?;
        }
        Ok(tally)
    }

    fn draw(&self, settings: &Settings, number: usize, random: &mut SmallRng) -> Round {
        let turns = Fault::all_for(self.store);
        let (fault, victim) = (turns[number % turns.len()], random.random_range(0..PROXIES));
        let is_long =
            matches!(fault, Fault::Cut | Fault::Stall | Fault::ReplicaCrash) && number / turns.len() % 5 == 4;
        let length = Duration::from_millis(settings.lease_ms).mul_f64(random.random_range(1.2..2.0));
        let length = if is_long { length.max(LONG_OUTAGE) } else { length };

        // A proxy that is frozen while it writes to SQLite keeps the lock from everyone.
        let is_file = matches!(self.store.servers, Servers::File(_));
        let can_join = |other: &&Fault| {
            other.part(self.store) != fault.part(self.store) && !(is_file && fault == Fault::Freeze)
        };
        let others: Vec<_> = turns.iter().filter(can_join).collect();
        let is_joined = random.random_ratio(settings.overlap, 100);
        let second = others.choose(random).filter(|_| is_joined).map(|&&fault| Second {
            fault,
            victim: if random.random_bool(0.5) { victim } else { random.random_range(0..PROXIES) },
            delay: length.mul_f64(random.random()),
        });
        Round { fault, victim, length, second }
    }

    /// Catches a request, breaks something, lets the caught answer go, and mends all in the end.
    fn endure(&mut self, round: &Round, jitter: Duration, tally: &mut Tally) -> anyhow::Result<()> {
        let (store, mut mends, mut dead) = (self.store, Vec::new(), Vec::new());
        let mut strike = |fault: Fault, victim, tally: &mut BTreeMap<_, u64>| {
            let (name, mend) = fault.strike(store, self.proxies, victim)?;
            *tally.entry(name).or_default() += 1;
            mends.push((fault.part(store), mend));
            dead.extend(fault.dead(store, victim));
            anyhow::Ok(())
        };
        let caught = self.upstream.catch(round.victim)?;
        // The other requests would otherwise always be caught just after a batch of claims.
        sleep(jitter);
        let struck = Instant::now();
        strike(round.fault, round.victim, &mut tally.first)?;
        drop(caught);
        if let Some(second) = &round.second {
            sleep(second.delay);
            strike(second.fault, second.victim, &mut tally.overlapping)?;
        }
        sleep(round.length);

        mends.sort_by_key(|(part, _)| *part);
        let is_store_struck = mends[0].0 == Part::Server;
        for (part, mend) in mends {
            if part == Part::Proxy && is_store_struck {
                // A proxy does not start without its store.
                self.wait_for_service(1)?;
            }
            mend(self.proxies);
        }
        self.wait_for_service(PROXIES)?;
        // After a long outage a proxy holds results that only it knows, and they would die with it.
        if struck.elapsed() > LONG_OUTAGE / 2 {
            sleep(RETRY_PAUSE);
        }
        self.clients.settle_late_results(|proxy| round.second.is_some() && dead.contains(&proxy));
        Ok(())
    }

    /// Waits until so many proxies have run a new request.
    fn wait_for_service(&self, proxies: usize) -> anyhow::Result<()> {
        let mended = Instant::now();
        while self.clients.serving_since(mended) < proxies && !self.clients.has_given_up() {
            if proxies == PROXIES {
                self.proxies.iter().try_for_each(Proxy::ensure_alive)?;
            }
            ensure!(
                mended.elapsed() < WAIT_TIMEOUT,
                "a proxy has not recovered {WAIT_TIMEOUT:?} after a fault"
            );
            sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}
