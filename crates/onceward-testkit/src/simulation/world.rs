//! What all parts of one simulation share: the scenario, the dice, the history and the oracle.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::History;
use super::dice::Dice;
use super::oracle::{Checked, Oracle};
use super::scenario::Scenario;
use crate::TokioClock;

pub(super) struct World {
    pub(super) scenario: Scenario,
    pub(super) clock: TokioClock,
    pub(super) dice: Mutex<Dice>,
    pub(super) oracle: Mutex<Oracle>,
    /// Each makes the engines check their canaries before they act on a claim.
    pub(super) reconnections: AtomicU64,
    started: Instant,
    stormy: AtomicBool,
    history: Mutex<History>,
    broken: Mutex<Option<&'static str>>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let (mut dice, clock) = (Dice::new(seed), TokioClock::new());
        let scenario = Scenario::new(&mut dice);
        Self {
            clock,
            dice: Mutex::new(dice),
            oracle: Mutex::new(Oracle::new(&scenario, clock)),
            reconnections: AtomicU64::new(0),
            started: Instant::now(),
            stormy: AtomicBool::new(true),
            history: Mutex::new(History(vec![scenario.to_string()])),
            broken: Mutex::default(),
            scenario,
        }
    }

    pub(super) fn is_stormy(&self) -> bool {
        self.stormy.load(Relaxed)
    }

    pub(super) fn end_storm(&self) {
        self.note(format_args!("faults stop"));
        self.stormy.store(false, Relaxed);
    }

    /// Whether a fault strikes now.
    pub(super) fn strikes(&self) -> bool {
        self.is_stormy() && self.dice.lock().percent(self.scenario.fault_rate)
    }

    /// Adds to the history, which ends at the first broken rule.
    pub(super) fn note(&self, event: fmt::Arguments<'_>) {
        if self.broken.lock().is_none() {
            self.history.lock().0.push(format!("{:>7} {event}", self.started.elapsed().as_millis()));
        }
    }

    pub(super) fn require(&self, holds: bool, rule: &'static str) {
        if !holds {
            self.broken.lock().get_or_insert(rule);
        }
    }

    pub(super) fn check(&self, judge: impl FnOnce(&mut Oracle) -> Checked) {
        if let Err(rule) = judge(&mut self.oracle.lock()) {
            self.require(false, rule);
        }
    }

    pub(super) fn outcome(&self) -> (History, Option<&'static str>) {
        (std::mem::take(&mut self.history.lock()), *self.broken.lock())
    }
}
