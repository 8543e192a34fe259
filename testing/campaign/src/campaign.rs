//! One store's campaign, from the first process to the report.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;

use crate::clients::Clients;
use crate::history::{End, History, Violation};
use crate::proxies::{Proxy, unknown_keys, write_config};
use crate::schedule::{Tally, Targets};
use crate::store::{Kind, Store};
use crate::upstream::Upstream;
use crate::{PROXIES, Settings};

/// How long anything may take before the campaign fails.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
const EXAMPLES: usize = 5;

/// A key is its index here.
pub(crate) type Histories = Arc<Mutex<Vec<History>>>;

pub(crate) struct Report {
    kind: Kind,
    seed: u64,
    took: Duration,
    faults: Tally,
    requests: BTreeMap<&'static str, u64>,
    histories: Vec<History>,
}

pub(crate) fn run(bin: &Path, kind: Kind, settings: &Settings) -> anyhow::Result<Report> {
    let (started, folder) = (Instant::now(), tempfile::TempDir::with_prefix("onceward-campaign-")?);
    let (runtime, histories) = (tokio::runtime::Runtime::new()?, Histories::default());
    let store = Store::start(kind, folder.path().join("onceward.db"));
    let lease = Duration::from_millis(settings.lease_ms);
    let (upstream, port) = runtime.block_on(Upstream::start(histories.clone(), settings.seed, lease))?;
    let config = write_config(folder.path(), port, settings)?;
    let mut proxies: [_; PROXIES] =
        std::array::from_fn(|index| Proxy::start(bin, &config, &store.url_for(index)));
    let ports = proxies.each_ref().map(|proxy| proxy.port);
    let clients = Arc::new(Clients::new(ports, histories.clone(), settings.seed)?);

    let is_calm = Arc::new(AtomicBool::new(false));
    let enough = {
        let (is_calm, least) = (is_calm.clone(), settings.keys as usize);
        move |keys| keys >= least && is_calm.load(Ordering::Relaxed)
    };
    let load = runtime.spawn(clients.clone().load(settings.rate, enough));
    let faults = Targets { proxies: &mut proxies, store: &store, upstream: &upstream, clients: &clients }
        .suffer(settings)?;
    is_calm.store(true, Ordering::Relaxed);
    runtime.block_on(load)?;
    let requests = clients.tally();

    // New processes can replay only what is in the store, and no holder is left to settle an unknown key late.
    proxies.iter_mut().try_for_each(Proxy::drain_and_restart)?;
    runtime.block_on(clients.last_pass());
    let mut histories = histories.lock().clone();
    for key in unknown_keys(bin, &store.url)? {
        histories
            .get_mut(key)
            .with_context(|| format!("key {key} is listed but was never sent"))?
            .is_listed_unknown = true;
    }
    Ok(Report { kind, seed: settings.seed, took: started.elapsed(), faults, requests, histories })
}

impl Report {
    pub(crate) fn is_clean(&self) -> bool {
        Violation::ALL.into_iter().all(|violation| self.count(|history| violation.is_in(history)) == 0)
    }

    fn count(&self, is_wanted: impl Fn(&History) -> bool) -> usize {
        self.histories.iter().filter(|history| is_wanted(history)).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_clean() { "passed" } else { "FAILED" };
        writeln!(f, "{}: {verdict} in {} s, seed {}", self.kind, self.took.as_secs(), self.seed)?;
        writeln!(
            f,
            "  keys: {} ({} done, {} unknown, of which {} had their effect)",
            self.histories.len(),
            self.count(|history| matches!(history.end, End::Replayed(_))),
            self.count(|history| history.end == End::Unknown),
            self.count(|history| history.end == End::Unknown && !history.effects.is_empty()),
        )?;
        let doomed = self.count(|history| history.died_unstored && history.end == End::Unknown);
        writeln!(f, "  answered in an outage, and unknown since the proxy was then killed: {doomed}")?;
        for (title, tally) in [
            ("faults", &self.faults.first),
            ("second faults during those", &self.faults.overlapping),
            ("requests under load", &self.requests),
        ] {
            let parts: Vec<_> = tally.iter().map(|(name, count)| format!("{count} {name}")).collect();
            writeln!(f, "  {title}: {} ({})", tally.values().sum::<u64>(), parts.join(", "))?;
        }
        for violation in Violation::ALL {
            writeln!(f, "  {violation}: {}", self.count(|history| violation.is_in(history)))?;
            let broken = self.histories.iter().enumerate().filter(|(_, history)| violation.is_in(history));
            broken.take(EXAMPLES).try_for_each(|(key, history)| writeln!(f, "    key {key}: {history:?}"))?;
        }
        Ok(())
    }
}
