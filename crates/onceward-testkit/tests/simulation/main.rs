//! The seeded simulation, and proof that it can fail.

mod planted;

use std::collections::HashSet;
use std::thread;

use onceward_testkit::simulation::run;

fn setting(name: &str, default: u64) -> u64 {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number: {text:?}"));
    std::env::var(name).map_or(default, parse)
}

#[test]
fn every_history_keeps_the_promise() {
    let (first, count) = (setting("ONCEWARD_SIM_FIRST_SEED", 0), setting("ONCEWARD_SIM_SEEDS", 2000));
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let share = |offset: usize| {
        let mut seeds = (offset as u64..count).step_by(threads).map(|index| first.wrapping_add(index));
        seeds.try_fold(0, |events, seed| run(seed).map(|history| events + history.len()))
    };
    let events = thread::scope(|scope| {
        let shares = Vec::from_iter((0..threads).map(|offset| scope.spawn(move || share(offset))));
        shares.into_iter().map(|share| share.join().unwrap()).sum::<Result<usize, _>>()
    });
    match events {
        Ok(events) => println!("{count} seeds from {first} kept every rule, in {events} events"),
        Err(violation) => {
            panic!(
                "{violation}\nrepeat it with ONCEWARD_SIM_FIRST_SEED={} ONCEWARD_SIM_SEEDS=1",
                violation.seed
            )
        }
    }
}

#[test]
fn a_seed_repeats_its_history_on_any_thread() {
    let histories = || Vec::from_iter((0..150).map(run));
    let (here, there) = (histories(), thread::spawn(histories).join().unwrap());
    for (seed, (here, there)) in here.iter().zip(&there).enumerate() {
        assert_eq!(here, there, "seed {seed}");
    }
    assert_eq!(here.into_iter().map(|history| history.unwrap()).collect::<HashSet<_>>().len(), 150);
}

#[test]
fn the_seeds_reach_every_fault_and_outcome() {
    let faults =
        "Refuse,LoseRequest,LoseReply,Hang,Delay(,DelayReply(,ApplyLate(,Crash(,Pause(,Outage(,Time(,Polls(";
    let outcomes = "gets Final,gets Failed,gets Mismatch,gets InProgress,gets StoreFailed,gets Unknown,finds Done,\
                    finds NotDone,attempt 3 starts,store: step,store: renewal,store: takeover,sound copy,damaged copy";
    let mut missing = Vec::from_iter(faults.split(',').chain(outcomes.split(',')));
    for seed in 0..300 {
        let history = run(seed).unwrap().join("\n");
        missing.retain(|text| !history.contains(text));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no history has {missing:?}");
}
