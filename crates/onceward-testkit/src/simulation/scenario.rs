//! The scenario that a seed generates before anything runs: the settings, the keys and a schedule of events.

use std::time::Duration;

use super::random::Random;
use crate::faulty::Fault;

/// How many different requests use each key.
pub(super) const REQUESTS: usize = 2;
/// Scopes and keys that would collide if they were simply joined.
const IDENTITIES: [(&str, &str); 3] = [("a", "b:c"), ("a:b", "c"), ("a", "c")];

pub(super) struct Scenario {
    pub(super) processes: usize,
    pub(super) lanes: usize,
    pub(super) batch: usize,
    pub(super) lease: Duration,
    /// Whether the processes share one cache, or `None` if they have none.
    pub(super) shared_cache: Option<bool>,
    /// The percentage of batches and cache calls that meet a fault. 0 also turns disruptions and cancelling off.
    pub(super) fault_rate: usize,
    pub(super) keys: Vec<Key>,
    pub(super) events: Vec<(Duration, Event)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    pub(super) scope: &'static str,
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) waits: bool,
    /// A `ttl` that runs out during the simulation.
    pub(super) short_ttl: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Effect(OnDoubt),
    /// One step for each kind of `OnDoubt`.
    Steps {
        resumable: bool,
    },
}

/// What is done about an effect whose outcome is unknown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OnDoubt {
    Hold,
    Rerun,
    Recover,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    Call(Call),
    /// The process dies, and another starts in its place.
    Crash(usize),
    Pause(usize, Duration),
    Outage(Duration, Fault),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub(super) key: usize,
    pub(super) request: usize,
    pub(super) process: usize,
    pub(super) cancel: Option<Cancel>,
    /// Made alone, after the faults have stopped.
    pub(super) is_probe: bool,
}

/// When a caller drops its future.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cancel {
    Time(Duration),
    /// After this many polls. This also cancels at awaits that take no time.
    Polls(usize),
}

impl Scenario {
    pub(super) fn new(rng: &mut Random) -> Self {
        let lease = Duration::from_millis(rng.pick(&[200, 1000, 5000, 30_000]));
        let mut scenario = Self {
            processes: 2 + rng.below(2),
            lanes: 1 + rng.below(3),
            batch: rng.pick(&[1, 3, 512]),
            lease,
            shared_cache: rng.pick(&[None, Some(false), Some(true)]),
            fault_rate: rng.pick(&[0, 3, 10, 10, 25, 25, 50]),
            keys: IDENTITIES[rng.below(IDENTITIES.len())..].iter().map(|id| key(rng, *id, lease)).collect(),
            events: Vec::new(),
        };
        let horizon = lease * 4 + Duration::from_secs(2);
        for _ in 0..3 + rng.below(5) {
            let burst = rng.span(horizon);
            for _ in 0..1 + rng.below(4) {
                let call = (burst + rng.skewed_span(lease), Event::Call(scenario.call(rng)));
                scenario.events.push(call);
            }
            if scenario.fault_rate > 0 && rng.percent(35) {
                let disruption = (burst + rng.skewed_span(lease), scenario.disruption(rng));
                scenario.events.push(disruption);
            }
        }
        scenario.events.sort_by_key(|(at, _)| *at);
        scenario
    }

    fn call(&self, rng: &mut Random) -> Call {
        let cancel = [Cancel::Time(rng.skewed_span(self.lease)), Cancel::Polls(1 + rng.below(6))];
        Call {
            key: rng.below(self.keys.len()),
            request: if rng.percent(85) { 0 } else { rng.below(REQUESTS) },
            process: rng.below(self.processes),
            cancel: (self.fault_rate > 0 && rng.percent(15)).then(|| rng.pick(&cancel)),
            is_probe: false,
        }
    }

    fn disruption(&self, rng: &mut Random) -> Event {
        let (process, span) = (rng.below(self.processes), rng.span(self.lease * 3));
        let outage = Event::Outage(span, rng.pick(&[Fault::Refuse, Fault::Hang, Fault::LoseReply]));
        rng.pick(&[Event::Crash(process), Event::Pause(process, span), Event::Pause(process, span), outage])
    }
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { lanes, batch, lease, shared_cache, fault_rate, keys, .. } = self;
        write!(f, "{lanes} lanes of {batch}, lease {lease:?}, shared cache {shared_cache:?}, ")?;
        write!(f, "{fault_rate}% faults, {keys:?}")
    }
}

fn key(rng: &mut Random, (scope, name): (&'static str, &'static str), lease: Duration) -> Key {
    let kind = match rng.below(6) {
        0 | 1 => Kind::Effect(OnDoubt::Hold),
        2 => Kind::Effect(OnDoubt::Rerun),
        3 => Kind::Effect(OnDoubt::Recover),
        other => Kind::Steps { resumable: other == 4 },
    };
    let expires = kind == Kind::Effect(OnDoubt::Hold) && rng.percent(50);
    let short_ttl = expires.then(|| Duration::from_millis(1) + rng.skewed_span(lease * 2));
    Key { scope, name, kind, waits: rng.percent(50), short_ttl }
}
