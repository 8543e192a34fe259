//! What operators do.

use std::collections::HashSet;

use onceward::admin::{AdminError, Filter, KeyState};
use onceward::{Clock, Policy};

use crate::support::*;

async fn keys(rig: &Rig, filter: Filter) -> Vec<String> {
    let page = rig.engine.admin().list(&filter, None, 100).await.unwrap();
    let mut keys = Vec::from_iter(page.keys.into_iter().map(|info| info.key));
    keys.sort();
    keys
}

#[tokio::test(start_paused = true)]
async fn a_listing_is_of_one_namespace_and_is_filtered_by_state_and_time() {
    let rig = Rig::new();
    make_unknown(&rig.peer_with(|engine| engine.namespace("other")).pay(), "theirs").await;
    ends(&rig.pay(), "done", Ok(1)).await.unwrap();
    sleep(SECOND).await;
    let now = Some(rig.clock.now());
    make_unknown(&rig.pay(), "unknown").await;
    let _holder = Holder::start(&rig.pay(), "running").await;
    for state in [KeyState::Done, KeyState::Unknown, KeyState::Running] {
        assert_eq!(keys(&rig, Filter { state: Some(state), ..Filter::default() }).await, [state.name()]);
    }
    assert_eq!(keys(&rig, Filter { since: now, ..Filter::default() }).await, ["running", "unknown"]);
    assert_eq!(keys(&rig, Filter { until: now, ..Filter::default() }).await, ["done"]);
}

#[tokio::test(start_paused = true)]
async fn pages_give_every_key_once() {
    let rig = Rig::new();
    for key in 0..1100 {
        make_unknown(&rig.pay(), &key.to_string()).await;
    }
    let (mut seen, mut cursor, mut pages) = (HashSet::new(), None, 0);
    while pages == 0 || cursor.is_some() {
        let page = rig.engine.admin().list(&Filter::default(), cursor, 100).await.unwrap();
        assert!(page.keys.into_iter().all(|info| seen.insert(info.key)));
        (cursor, pages) = (page.next, pages + 1);
    }
    assert!(pages > 5);
    assert_eq!((seen.len(), rig.engine.admin().count_unknown().await.unwrap()), (1100, 1100));
}

#[tokio::test(start_paused = true)]
async fn a_key_is_shown_with_its_operation_attempt_and_times() {
    let rig = Rig::new();
    for _ in 0..2 {
        sleep(SECOND).await;
        make_unknown(&rig.pay_with(reruns()), "k").await;
    }
    let info = rig.engine.admin().get(rig.info("k").await.id).await.unwrap().unwrap();
    let shown = serde_json::to_value(info).unwrap();
    let fields = ["key", "operation", "state", "attempt", "claimed_at", "expires_at"];
    let expected = r#""k" "pay" "unknown" 2 "2030-01-01T00:00:02.000Z" "2030-01-08T00:00:02.000Z""#;
    assert_eq!(fields.map(|field| shown[field].to_string()).join(" "), expected);
}

#[tokio::test(start_paused = true)]
async fn release_lets_a_retry_run_and_resolve_gives_it_the_answer() {
    let rig = Rig::new();
    let (pay, admin) = (rig.pay(), rig.engine.admin());
    make_unknown(&pay, "released").await;
    make_unknown(&pay, "resolved").await;
    admin.release(&rig.info("released").await).await.unwrap();
    admin.resolve(&rig.info("resolved").await, &json("7"), DAY).await.unwrap();
    assert_is!((attempt(&pay, "released").await, retry(&pay, "resolved").await), (Ok(2), Ok(7)));
}

#[tokio::test(start_paused = true)]
async fn each_change_is_refused_in_the_wrong_state() {
    let rig = Rig::new();
    let (admin, _holder) = (rig.engine.admin(), Holder::start(&rig.pay(), "running").await);
    ends(&rig.pay(), "done", Ok(1)).await.unwrap();
    make_unknown(&rig.pay(), "unknown").await;
    let (running, done) = (rig.info("running").await, rig.info("done").await);
    for info in [&running, &done] {
        assert_is!(admin.release(info).await, Err(AdminError::WrongState { .. }));
        assert_is!(admin.resolve(info, &json("7"), DAY).await, Err(AdminError::WrongState { .. }));
    }
    for info in [&running, &rig.info("unknown").await] {
        assert_is!(admin.forget(info).await, Err(AdminError::WrongState { .. }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_is_refused_if_the_record_has_changed() {
    let rig = Rig::new();
    make_unknown(&rig.pay(), "k").await;
    let (admin, stale) = (rig.engine.admin(), rig.info("k").await);
    make_unknown(&rig.pay_with(reruns()), "k").await;
    assert_is!(admin.release(&stale).await, Err(AdminError::Changed));
    assert_is!(admin.resolve(&stale, &json("7"), DAY).await, Err(AdminError::Changed));
    assert_eq!(rig.state("k").await, Some(KeyState::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_frees_only_what_has_expired() {
    let rig = Rig::new();
    for (key, ttl) in [("1", SECOND), ("2", SECOND), ("live", DAY)] {
        ends(&rig.pay_with(Policy::new().ttl(ttl)), key, Ok(1)).await.unwrap();
    }
    sleep(SECOND).await;
    let mut progress = Vec::new();
    assert_eq!(rig.engine.admin().sweep(|count| progress.push(count)).await.unwrap(), 2);
    assert_eq!((progress, keys(&rig, Filter::default()).await), (vec![2], vec!["live".to_owned()]));
}

#[tokio::test(start_paused = true)]
async fn ping_says_whether_the_store_answers() {
    let rig = Rig::new();
    rig.engine.admin().ping().await.unwrap();
    rig.faults.decide(|_| onceward_testkit::Fault::Hang);
    rig.engine.admin().ping().await.unwrap_err();
}
