//! `#[idempotent]`, as its users write it. Its transactional form is tested with the databases, in `onceward-e2e`.

mod calls;
mod fingerprints;
mod settings;

use std::sync::atomic::{AtomicU32, Ordering};

use onceward::Engine;
use onceward::store::MemoryStore;

/// An engine, and a count of the bodies that ran.
struct Shop {
    engine: Engine,
    runs: AtomicU32,
}

impl Shop {
    fn new() -> Self {
        Self::on(Engine::new(MemoryStore::new()))
    }

    fn on(engine: Engine) -> Self {
        Self { engine, runs: AtomicU32::new(0) }
    }

    fn count(&self) -> u32 {
        self.runs.fetch_add(1, Ordering::Relaxed) + 1
    }
}

#[test]
fn misuse_is_a_compile_error_at_its_place() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
