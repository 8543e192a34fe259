//! A holder that has lost its lease can see so, and its late result is reported.

use std::sync::Arc;

use onceward::admin::KeyState;
use onceward::{Attempt, Event, Listener, Outcome};
use onceward_testkit::Fault;
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::support::*;

#[derive(Clone, Default)]
struct Outcomes(Arc<Mutex<Vec<Outcome>>>);

impl Listener for Outcomes {
    fn on_outcome(&self, event: &Event<'_>) {
        self.0.lock().push(event.outcome);
    }
}

/// The outcome of a holder whose result comes after its lease has lapsed, and after `meanwhile`.
async fn late_outcome(meanwhile: impl AsyncFnOnce(Rig)) -> Vec<Outcome> {
    let outcomes = Outcomes::default();
    let rig = Rig::with(|engine| engine.listener(outcomes.clone()));
    let holder = Holder::start(&rig.pay(), "k").await;
    rig.faults.down();
    sleep(LEASE).await;
    meanwhile(rig.peer()).await;
    rig.faults.up();
    assert_is!(holder.end(Ok(1)).await, Ok(1));
    outcomes.0.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_result_that_comes_after_a_takeover_or_a_release_is_no_success() {
    let taken_over = async |peer: Rig| assert_is!(attempt(&peer.pay_with(reruns()), "k").await, Ok(2));
    let released = async |peer: Rig| peer.engine.admin().release(&peer.info("k").await).await.unwrap();
    assert_eq!(late_outcome(taken_over).await, [Outcome::Superseded]);
    assert_eq!(late_outcome(released).await, [Outcome::Superseded]);
}

#[tokio::test(start_paused = true)]
async fn a_late_result_that_nothing_ran_after_is_a_success() {
    let resolved =
        async |peer: Rig| peer.engine.admin().resolve(&peer.info("k").await, &json("1"), DAY).await.unwrap();
    assert_eq!(late_outcome(resolved).await, [Outcome::Success]);
    assert_eq!(late_outcome(async |_| ()).await, [Outcome::Success]);
}

#[tokio::test(start_paused = true)]
async fn a_completion_that_is_sent_twice_is_a_success() {
    let outcomes = Outcomes::default();
    let rig = Rig::with(|engine| engine.listener(outcomes.clone()));
    rig.faults.once(Fault::LoseReply, is_completion);
    ends(&rig.pay(), "k", Ok(1)).await.unwrap();
    assert_eq!((rig.ops_sent(is_completion), &outcomes.0.lock()[..]), (2, &[Outcome::Success][..]));
}

#[tokio::test(start_paused = true)]
async fn an_operation_sees_its_lease_go_no_later_than_a_rival_does() {
    let rig = Rig::new();
    let work = async |attempt: Attempt| {
        timeout(LEASE * 5, attempt.lease_lost()).await.unwrap_err();
        assert!(!attempt.is_lease_lost());
        rig.faults.down();
        let peer = rig.peer();
        while !attempt.is_lease_lost() {
            assert_eq!(peer.state("k").await, Some(KeyState::Running));
            let _ = timeout(SECOND, attempt.lease_lost()).await;
        }
        Ok::<u32, Bank>(1)
    };
    timeout(LEASE * 7, rig.pay().call("k").run(work)).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_operation_is_told_when_a_drain_ends_its_lease() {
    let rig = Rig::new();
    let (pay, started) = (rig.pay(), Instant::now());
    let work = pay.call("k").run(async |attempt| {
        attempt.lease_lost().await;
        Ok::<_, Bank>(started.elapsed().as_secs())
    });
    let drain = async {
        sleep(SECOND).await;
        rig.engine.drain(SECOND).await
    };
    assert_is!(tokio::join!(work, drain), (Ok(2), false));
}
