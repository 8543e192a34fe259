//! What a seed decides before anything runs.

use std::time::Duration;

use super::dice::Dice;
use crate::Fault;

/// How many different requests use each key.
pub(super) const REQUESTS: usize = 2;
/// Scopes and keys that a careless identity would run together.
const IDENTITIES: [(&str, &str); 3] = [("a", "b:c"), ("a:b", "c"), ("a", "c")];

pub(super) struct Scenario {
    pub(super) processes: usize,
    pub(super) lanes: usize,
    pub(super) batch: usize,
    pub(super) lease: Duration,
    pub(super) cache: Option<Sharing>,
    /// The percentage of batches and cache calls that meet a fault. With 0 there is no mishap or cancelling either.
    pub(super) fault_rate: usize,
    pub(super) keys: Vec<Key>,
    pub(super) events: Vec<(Duration, Event)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sharing {
    PerProcess,
    Shared,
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
    Effect(Guard),
    /// One step under each guard.
    Steps {
        resumable: bool,
    },
}

/// What is done about an effect whose outcome is unknown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Guard {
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
    pub(super) patience: Option<Patience>,
    /// Made alone, after the faults have stopped.
    pub(super) is_probe: bool,
}

/// When a caller drops its future.
#[derive(Clone, Copy, Debug)]
pub(super) enum Patience {
    Time(Duration),
    /// In place of the next poll, which reaches awaits that take no time.
    Polls(usize),
}

impl Scenario {
    pub(super) fn new(dice: &mut Dice) -> Self {
        let lease = Duration::from_millis(dice.pick(&[200, 1000, 5000, 30_000]));
        let mut scenario = Self {
            processes: 2 + dice.below(2),
            lanes: 1 + dice.below(3),
            batch: dice.pick(&[1, 3, 512]),
            lease,
            cache: dice.pick(&[None, Some(Sharing::PerProcess), Some(Sharing::Shared)]),
            fault_rate: dice.pick(&[0, 3, 10, 10, 25, 25, 50]),
            keys: IDENTITIES[dice.below(IDENTITIES.len())..].iter().map(|id| key(dice, *id, lease)).collect(),
            events: Vec::new(),
        };
        let horizon = lease * 4 + Duration::from_secs(2);
        for _ in 0..3 + dice.below(5) {
            let burst = dice.span(horizon);
            for _ in 0..1 + dice.below(4) {
                let call = (burst + dice.skewed_span(lease), Event::Call(scenario.call(dice)));
                scenario.events.push(call);
            }
            if scenario.fault_rate > 0 && dice.percent(35) {
                let mishap = (burst + dice.skewed_span(lease), scenario.mishap(dice));
                scenario.events.push(mishap);
            }
        }
        scenario.events.sort_by_key(|(at, _)| *at);
        scenario
    }

    fn call(&self, dice: &mut Dice) -> Call {
        let patience = [Patience::Time(dice.skewed_span(self.lease)), Patience::Polls(1 + dice.below(6))];
        Call {
            key: dice.below(self.keys.len()),
            request: if dice.percent(85) { 0 } else { dice.below(REQUESTS) },
            process: dice.below(self.processes),
            patience: (self.fault_rate > 0 && dice.percent(15)).then(|| dice.pick(&patience)),
            is_probe: false,
        }
    }

    fn mishap(&self, dice: &mut Dice) -> Event {
        let (process, span) = (dice.below(self.processes), dice.span(self.lease * 3));
        let outage = Event::Outage(span, dice.pick(&[Fault::Refuse, Fault::Hang, Fault::LoseReply]));
        dice.pick(&[Event::Crash(process), Event::Pause(process, span), Event::Pause(process, span), outage])
    }
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { lanes, batch, lease, cache, fault_rate, keys, .. } = self;
        write!(
            f,
            "{lanes} lanes of {batch}, lease {lease:?}, cache {cache:?}, {fault_rate}% faults, {keys:?}"
        )
    }
}

fn key(dice: &mut Dice, (scope, name): (&'static str, &'static str), lease: Duration) -> Key {
    let kind = match dice.below(6) {
        0 | 1 => Kind::Effect(Guard::Hold),
        2 => Kind::Effect(Guard::Rerun),
        3 => Kind::Effect(Guard::Recover),
        other => Kind::Steps { resumable: other == 4 },
    };
    let expires = kind == Kind::Effect(Guard::Hold) && dice.percent(50);
    let short_ttl = expires.then(|| Duration::from_millis(1) + dice.skewed_span(lease * 2));
    Key { scope, name, kind, waits: dice.percent(50), short_ttl }
}
