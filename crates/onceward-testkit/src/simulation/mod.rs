//! A seeded simulation: several real engines over one faulty store, on paused time.
//!
//! A seed decides the keys and their settings, the calls, and every fault. The same seed gives the same history.
//!
//! ```
//! let history = onceward_testkit::simulation::run(7)?;
//! assert_eq!(history, onceward_testkit::simulation::run(7)?);
//! # Ok::<(), onceward_testkit::simulation::Violation>(())
//! ```

mod cache;
mod network;
mod oracle;
mod process;
mod random;
mod scenario;
mod workload;
mod world;

use std::sync::Arc;
use std::time::Duration;

use onceward::admin::{Filter, KeyState};
use onceward::store::{MemoryStore, Store};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::process::{Backend, Process};
use self::scenario::{Call, Event};
use self::world::World;
use crate::clock::TokioClock;

/// Longer than any call's waits, steps and store timeouts together.
const CALL_TIMEOUT: Duration = Duration::from_secs(1800);
/// Covers a batch that hangs, and the undoing of its claims.
const SETTLING_TIME: Duration = Duration::from_secs(10);

/// A history that broke a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}\nseed {seed} broke the rule: {rule}", .history.join("\n"))]
#[non_exhaustive]
pub struct Violation {
    /// The seed that repeats it.
    pub seed: u64,
    /// The first rule that was broken.
    pub rule: &'static str,
    /// The events that led to it, one for each line.
    pub history: Vec<String>,
}

/// Runs one seed over the memory store, and returns a line for each event. It makes its own runtime, so don't call
/// it inside one.
pub fn run(seed: u64) -> Result<Vec<String>, Violation> {
    run_on(seed, |clock| MemoryStore::new().with_clock(clock))
}

/// Runs one seed over an empty store of your own, which must follow the given clock and do no I/O.
pub fn run_on<S: Store>(seed: u64, store: impl FnOnce(TokioClock) -> S) -> Result<Vec<String>, Violation> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let (history, broken) = runtime.expect("a tokio runtime does not start").block_on(async {
        let world = Arc::new(World::new(seed));
        let backend = Backend::new(&world, store(world.clock));
        let mut processes = play_scenario(&world, &backend).await;
        check_settled(&world, &mut processes).await;
        world.outcome()
    });
    match broken {
        None => Ok(history),
        Some(rule) => Err(Violation { seed, rule, history }),
    }
}

/// Plays the scenario's calls and disruptions, and returns the processes that are alive at its end.
async fn play_scenario(world: &Arc<World>, backend: &Backend) -> Vec<Process> {
    let (scenario, start) = (&world.scenario, Instant::now());
    let mut processes = Vec::from_iter((0..scenario.processes).map(|number| Process::start(backend, number)));
    for &(at, event) in &scenario.events {
        sleep_until(start + at).await;
        world.log(format_args!("{event:?}"));
        match event {
            Event::Call(call) => processes[call.process].call(call),
            Event::Crash(number) => {
                std::mem::replace(&mut processes[number], Process::start(backend, number)).crash();
            }
            Event::Pause(number, span) => processes[number].network.pause(span),
            Event::Outage(span, fault) => {
                processes.iter().for_each(|process| process.network.cut(span, fault))
            }
        }
    }
    sleep(scenario.lease).await;
    world.disable_faults();
    processes
}

/// Once faults stop, nothing stays in progress, and each key has an answer or a reason to be unknown.
async fn check_settled(world: &World, processes: &mut [Process]) {
    finish_calls(world, processes).await;
    // A claim that is applied late can block its key for one more lease.
    let lease = world.scenario.lease;
    sleep(network::max_claim_delay(lease) + lease + SETTLING_TIME).await;
    for process in &*processes {
        // An engine still looks for its lost claims now and then.
        let idle = async {
            while !process.engine.is_idle() {
                sleep(Duration::from_millis(7)).await;
            }
        };
        world.require(timeout(Duration::from_secs(1), idle).await.is_ok(), "an engine at rest holds nothing");
    }
    let running = Filter { state: Some(KeyState::Running), ..Filter::default() };
    let listed = processes[0].engine.admin().list(&running, None, 1).await;
    world.require(listed.is_ok_and(|page| page.keys.is_empty()), "no key stays in progress");
    let admin = processes[0].engine.admin();
    for (number, key) in world.scenario.keys.iter().enumerate() {
        let records = admin.find(key.name).await.unwrap_or_default();
        let state =
            records.iter().find(|info| admin.is_in_scope(info, key.scope.as_bytes())).map(|info| info.state);
        world.check(|oracle| oracle.shows_doubts(number, state));
    }
    for request in 0..scenario::REQUESTS {
        for key in 0..world.scenario.keys.len() {
            processes[0].call(Call { key, request, process: 0, cancel: None, is_probe: true });
        }
        finish_calls(world, processes).await;
    }
}

async fn finish_calls(world: &World, processes: &mut [Process]) {
    for caller in processes.iter_mut().flat_map(|process| process.callers.drain(..)) {
        match timeout(CALL_TIMEOUT, caller).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                let was_planned =
                    error.try_into_panic().is_ok_and(|cause| cause.is::<workload::PlannedPanic>());
                world.require(was_planned, "the engine does not panic");
            }
            Err(_) => world.require(false, "every call ends"),
        }
    }
}
