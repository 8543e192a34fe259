//! The leased inbox.

use onceward::policy::{OnUnknown, Span};
use onceward::{Doubt, Error, Handled, Inbox, Policy, Refusal};

use crate::support::*;

async fn handle(inbox: &Inbox) -> Handled<u32, &'static str> {
    let handled = inbox.handle("event", async |attempt| Ok(attempt.number())).await;
    assert_eq!(handled.should_ack(), matches!(handled, Handled::Processed(_) | Handled::Duplicate));
    handled
}

fn inbox(rig: &Rig, policy: Policy) -> Inbox {
    rig.engine.inbox("billing", policy).unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_group_handles_each_event_once_and_stores_no_payload() {
    let rig = Rig::new();
    for group in ["billing", "mail"] {
        let inbox = rig.engine.inbox(group, Policy::new()).unwrap();
        assert_is!((handle(&inbox).await, handle(&inbox).await), (Handled::Processed(1), Handled::Duplicate));
    }
    assert_eq!(rig.record("event").await.1.result.unwrap().len(), 1);
    assert!(rig.engine.inbox("", Policy::new()).is_err());
}

#[tokio::test(start_paused = true)]
async fn an_event_that_is_held_is_busy_and_is_handled_if_its_holder_fails() {
    let inbox = inbox(&Rig::new(), Policy::new());
    let fails = async |_| {
        assert_is!(handle(&inbox).await, Handled::Busy);
        Err::<(), _>("down")
    };
    assert_is!(inbox.handle("event", fails).await, Handled::Failed(Error::Failed("down")));
    assert_is!(handle(&inbox).await, Handled::Processed(1));
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_it_reruns_unless_its_own_policy_says_hold() {
    let hold = Policy::new().on_unknown(OnUnknown::Hold);
    let rig = Rig::with(|engine| engine.defaults(hold.clone()));
    let (default, holding) = (inbox(&rig, Policy::new()), inbox(&rig, hold));
    let hangs = default.handle("event", |_| std::future::pending::<Result<(), ()>>());
    tokio::time::timeout(SECOND, hangs).await.unwrap_err();
    sleep(MS).await;
    assert_is!(handle(&holding).await, Handled::Failed(Error::MayHaveRun(Doubt::Unsettled)));
    assert_is!(handle(&default).await, Handled::Processed(2));
}

#[tokio::test(start_paused = true)]
async fn retention_is_seven_days_and_can_be_for_ever() {
    let (week, ever) =
        (inbox(&Rig::new(), Policy::new()), inbox(&Rig::new(), Policy::new().ttl(Span::FOREVER)));
    assert_is!((handle(&week).await, handle(&ever).await), (Handled::Processed(1), Handled::Processed(1)));
    sleep(DAY * 7 - MS).await;
    assert_is!(handle(&week).await, Handled::Duplicate);
    sleep(MS).await;
    assert_is!((handle(&week).await, handle(&ever).await), (Handled::Processed(1), Handled::Duplicate));
}

#[tokio::test(start_paused = true)]
async fn a_store_failure_is_never_acknowledged() {
    let rig = Rig::new();
    rig.faults.down();
    assert_is!(handle(&inbox(&rig, Policy::new())).await, Handled::Failed(Error::NotRun(Refusal::Store(_))));
}
