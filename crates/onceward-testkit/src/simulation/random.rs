//! The only source of randomness in a simulation.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

/// It uses a fixed algorithm and plain remainders, so that a seed means the same on every platform and `rand` version.
pub(super) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub(super) fn below(&mut self, bound: usize) -> usize {
        (self.0.next_u64() % bound as u64) as usize
    }

    pub(super) fn percent(&mut self, share: usize) -> bool {
        self.below(100) < share
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Whole milliseconds, up to and including `max`.
    pub(super) fn span(&mut self, max: Duration) -> Duration {
        Duration::from_millis(self.below(max.as_millis() as usize + 1) as u64)
    }

    /// Often zero or a few milliseconds, and sometimes up to `max`.
    pub(super) fn skewed_span(&mut self, max: Duration) -> Duration {
        let max = self.pick(&[Duration::ZERO, Duration::from_millis(30), max]);
        self.span(max)
    }
}
