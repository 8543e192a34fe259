//! Claims that land long after their callers were told that nothing ran.

use std::time::Duration;

use futures_util::future::join_all;
use onceward::admin::KeyState;
use onceward::store::Op;
use onceward::{Error, Refusal};
use onceward_testkit::Fault;

use crate::support::*;

/// Has a call refused, and all copies of its write land `late`. Undos are answered meanwhile, and find nothing.
async fn refuse(rig: &Rig, key: &str, write: fn(&Op) -> bool, late: Duration) {
    rig.faults.decide(move |ops| if ops.iter().any(write) { Fault::ApplyLate(late) } else { Fault::Pass });
    assert_is!(retry(&rig.pay(), key).await, Err(Error::NotRun(Refusal::Store(_))));
    rig.faults.heal();
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_lands_many_leases_late_never_shows_as_unknown() {
    let (rig, late) = (Rig::new(), LEASE * 20);
    refuse(&rig, "k", is_claim, late).await;
    sleep(late - SECOND).await;
    for _ in 0..100 {
        assert_ne!(rig.state("k").await, Some(KeyState::Unknown));
        sleep(SECOND).await;
    }
    assert_eq!(attempt(&rig.peer().pay(), "k").await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_retry_on_this_process_runs_however_late_its_refused_claim_has_landed() {
    for since_landing in [SECOND, LEASE * 2] {
        let rig = Rig::new();
        refuse(&rig, "k", is_claim, DAY * 3).await;
        sleep(DAY * 3 + since_landing).await;
        assert!(rig.state("k").await.is_some());
        assert_eq!(attempt(&rig.pay(), "k").await.unwrap(), 1);
        sleep(DAY / 2).await;
        assert_eq!(retry(&rig.pay(), "k").await.unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_runs_after_a_refused_takeover_has_landed() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    rig.engine.admin().release(&rig.info("k").await).await.unwrap();
    refuse(&rig, "k", is_takeover, DAY).await;
    sleep(DAY + LEASE * 2).await;
    assert_eq!(attempt(&rig.pay(), "k").await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn claims_that_land_when_a_long_outage_ends_are_undone_at_once() {
    let (rig, outage) = (Rig::new(), DAY / 12);
    refuse(&rig, "k", is_claim, outage).await;
    rig.faults.down();
    sleep(outage + LEASE * 2).await;
    rig.faults.up();
    sleep(SECOND * 2).await;
    assert_eq!((rig.state("k").await, rig.engine.is_idle()), (None, true));
}

#[tokio::test(start_paused = true)]
async fn undoing_takes_no_room_in_flight_and_a_stalled_store_gets_a_bounded_number_of_claims() {
    let rig = Rig::with(|engine| engine.max_in_flight(100));
    let pay = rig.pay();
    rig.faults.decide(|_| Fault::LoseReply);
    for wave in 0..50 {
        let keys = Vec::from_iter((0..100).map(|key| format!("{wave} {key}")));
        for answer in join_all(keys.iter().map(|key| retry(&pay, key))).await {
            assert_is!(answer, Err(Error::NotRun(Refusal::Store(_))));
        }
        assert_eq!(rig.engine.in_flight(), 0);
        sleep(SECOND).await;
    }
    let (sent, start) = (rig.ops_sent(is_claim), Instant::now());
    assert_is!(retry(&pay, "last").await, Err(Error::NotRun(Refusal::Store(_))));
    assert_eq!((rig.ops_sent(is_claim), start.elapsed()), (sent, Duration::ZERO));
    assert!(sent < 4000, "{sent}");

    rig.faults.heal();
    sleep(SECOND * 2).await;
    assert_eq!(attempt(&pay, "0 0").await.unwrap(), 1);
    sleep(LEASE * 2).await;
    assert_eq!(rig.engine.admin().count_unknown().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_claim_that_was_never_sent_or_met_a_record_is_not_undone() {
    let rig = Rig::new();
    ends(&rig.pay(), "done", Ok(1)).await.unwrap();
    rig.faults.once(Fault::Delay(SECOND), is_claim);
    for key in ["done", "queued"] {
        tokio::time::timeout(MS, retry(&rig.pay(), key)).await.unwrap_err();
    }
    sleep(LEASE).await;
    assert_eq!(rig.faults.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_drain_waits_until_refused_claims_are_undone() {
    for store_returns in [true, false] {
        let rig = Rig::new();
        rig.faults.decide(|_| Fault::LoseReply);
        retry(&rig.pay(), "k").await.unwrap_err();
        rig.faults.down();
        let mend = async {
            sleep(SECOND * 5).await;
            if store_returns {
                rig.faults.heal();
            }
        };
        assert_eq!(tokio::join!(rig.engine.drain(LEASE), mend).0, store_returns);
        rig.faults.heal();
        assert_eq!(rig.state("k").await.is_none(), store_returns);
    }
}
