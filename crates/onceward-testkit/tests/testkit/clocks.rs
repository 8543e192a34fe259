use std::time::Duration;

use onceward::Clock;
use onceward_testkit::{ManualClock, TokioClock};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[test]
fn clones_of_a_manual_clock_move_together() {
    let clock = ManualClock::new();
    let (clone, start) = (clock.clone(), clock.now());
    assert_eq!(start.to_string(), "2030-01-01T00:00:00.000Z");
    clock.advance(DAY);
    assert_eq!(clone.now(), start + DAY);
}

#[tokio::test(start_paused = true)]
async fn a_tokio_clock_follows_paused_time() {
    let clock = TokioClock::new();
    let start = clock.now();
    tokio::time::advance(DAY).await;
    assert_eq!(clock.now(), start + DAY);
}
