//! What all parts of one simulation share: the scenario, the random numbers, the history and the oracle.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::oracle::{Checked, Oracle};
use super::random::Random;
use super::scenario::Scenario;
use crate::clock::TokioClock;

pub(super) struct World {
    pub(super) scenario: Scenario,
    pub(super) clock: TokioClock,
    pub(super) rng: Mutex<Random>,
    pub(super) oracle: Mutex<Oracle>,
    /// The store's generation. Each increase makes the engines check their canaries before they act on a claim.
    pub(super) reconnections: AtomicU64,
    started: Instant,
    faults_enabled: AtomicBool,
    history: Mutex<Vec<String>>,
    broken: Mutex<Option<&'static str>>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let (mut rng, clock) = (Random::new(seed), TokioClock::new());
        let scenario = Scenario::new(&mut rng);
        Self {
            clock,
            rng: Mutex::new(rng),
            oracle: Mutex::new(Oracle::new(&scenario, clock)),
            reconnections: AtomicU64::new(0),
            started: Instant::now(),
            faults_enabled: AtomicBool::new(true),
            history: Mutex::new(vec![scenario.to_string()]),
            broken: Mutex::default(),
            scenario,
        }
    }

    pub(super) fn faults_enabled(&self) -> bool {
        self.faults_enabled.load(Relaxed)
    }

    pub(super) fn disable_faults(&self) {
        self.log(format_args!("faults stop"));
        self.faults_enabled.store(false, Relaxed);
    }

    /// Draws whether the next call meets a fault.
    pub(super) fn injects_fault(&self) -> bool {
        self.faults_enabled() && self.rng.lock().percent(self.scenario.fault_rate)
    }

    /// Adds to the history, which ends at the first broken rule.
    pub(super) fn log(&self, event: fmt::Arguments<'_>) {
        if self.broken.lock().is_none() {
            self.history.lock().push(format!("{:>7} {event}", self.started.elapsed().as_millis()));
        }
    }

    pub(super) fn require(&self, is_kept: bool, rule: &'static str) {
        if !is_kept {
            self.broken.lock().get_or_insert(rule);
        }
    }

    pub(super) fn check(&self, judge: impl FnOnce(&mut Oracle) -> Checked) {
        if let Err(rule) = judge(&mut self.oracle.lock()) {
            self.require(false, rule);
        }
    }

    pub(super) fn outcome(&self) -> (Vec<String>, Option<&'static str>) {
        (std::mem::take(&mut self.history.lock()), *self.broken.lock())
    }
}
