//! The one source of chance in a simulation.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

/// A named generator and plain remainders, so that a seed means the same on every platform and `rand` version.
pub(super) struct Dice(Xoshiro256PlusPlus);

impl Dice {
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

    /// Whole milliseconds, up to and including `longest`.
    pub(super) fn span(&mut self, longest: Duration) -> Duration {
        Duration::from_millis(self.below(longest.as_millis() as usize + 1) as u64)
    }

    /// Often nothing or a moment, and sometimes up to `longest`.
    pub(super) fn skewed_span(&mut self, longest: Duration) -> Duration {
        let longest = self.pick(&[Duration::ZERO, Duration::from_millis(30), longest]);
        self.span(longest)
    }
}
