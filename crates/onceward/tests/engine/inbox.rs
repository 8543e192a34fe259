//! The leased inbox.

use onceward::policy::{OnError, Span};
use onceward::{Doubt, Error, Handled, Inbox, Policy, Refusal};

use crate::support::*;

async fn handle(inbox: &Inbox) -> Handled<u32, &'static str> {
    let handled = inbox.handle_at_least_once("event", async |attempt| Ok(attempt.number())).await;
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
    assert_is!(inbox.handle_at_least_once("event", fails).await, Handled::Failed(Error::Failed("down")));
    assert_is!(handle(&inbox).await, Handled::Processed(1));
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_the_form_decides_whatever_the_policy_says() {
    let inbox = inbox(&Rig::new(), reruns());
    let hangs = inbox.handle_at_most_once("event", |_| std::future::pending::<Result<(), ()>>());
    tokio::time::timeout(SECOND, hangs).await.unwrap_err();
    sleep(MS).await;
    let again = inbox.handle_at_most_once("event", async |_| Ok::<_, ()>(())).await;
    assert_is!(again, Handled::Failed(Error::MayHaveRun(Doubt::Unsettled)));
    assert_is!(handle(&inbox).await, Handled::Processed(2));
}

/// What a second delivery does after the first failed with `error`: the attempt that runs, 0 for a duplicate.
async fn redelivery<E: onceward::Failure>(at_least_once: bool, error: E) -> Option<u32> {
    let inbox = inbox(&Rig::new(), Policy::new().on_error(OnError::Release));
    let deliver = async |outcome: Result<(), E>| {
        let handler = async |attempt: onceward::Attempt| outcome.map(|()| attempt.number());
        match at_least_once {
            true => inbox.handle_at_least_once("event", handler).await,
            false => inbox.handle_at_most_once("event", handler).await,
        }
    };
    assert!(!deliver(Err(error)).await.should_ack());
    match deliver(Ok(())).await {
        Handled::Processed(attempt) => Some(attempt),
        Handled::Duplicate => Some(0),
        _ => None,
    }
}

#[tokio::test(start_paused = true)]
async fn both_forms_honour_a_verdict_and_differ_where_the_effect_is_in_doubt() {
    for (at_least_once, unknown, undeclared) in [(true, Some(2), Some(1)), (false, None, None)] {
        assert_eq!(redelivery(at_least_once, Bank::Declined(1)).await, Some(0));
        assert_eq!(redelivery(at_least_once, Bank::Unreachable).await, Some(1));
        assert_eq!(redelivery(at_least_once, Bank::TimedOut).await, unknown);
        assert_eq!(redelivery(at_least_once, "down").await, undeclared);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_nested_call_is_admitted_during_a_drain() {
    let rig = Rig::new();
    let (inbox, pay) = (inbox(&rig, Policy::new()), rig.pay());
    let handling = inbox.handle_at_most_once("event", async |_| {
        sleep(SECOND * 2).await;
        ends(&pay, "k", Ok(7)).await
    });
    let drain = async {
        sleep(SECOND).await;
        rig.engine.drain(SECOND * 5).await
    };
    assert_is!(tokio::join!(handling, drain), (Handled::Processed(7), true));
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
