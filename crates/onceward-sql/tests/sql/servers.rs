//! Many writers, and a network in between.

use std::time::Duration;

use onceward::store::{Database, Reply, Rivals, StoreErrorKind, Transaction};
use onceward_servers::Relay;

use crate::fixture::*;

/// Without TLS, so that the relay can see what is sent.
pub(crate) fn in_the_clear(relay: &Relay) -> String {
    let mut url = url::Url::parse(&relay.url()).unwrap();
    let off = if url.scheme() == "mysql" { "sslmode=disabled" } else { "sslmode=disable" };
    url.set_query(Some(off));
    url.into()
}

pub(crate) async fn an_open_transaction_stalls_no_other_key<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let elsewhere = S::open(&fixture.url).await.unwrap();
    expired(&fixture, op.id).await;
    for _ in 0..20 {
        expired(&fixture, new_id()).await;
    }
    let fresh = claim();
    let _holders = (fixture.holding(&op).await, fixture.holding(&fresh).await);

    let replies = elsewhere.apply(&[claim(), duplicate(&op), duplicate(&fresh), claim()]).await.unwrap();
    assert_eq!(replies, [Reply::Applied, Reply::Locked, Reply::Locked, Reply::Applied]);
    assert_eq!(elsewhere.sweep(100).await.unwrap(), 20);
    let mut rival = elsewhere.database(elsewhere.pool()).begin().await.unwrap();
    let replies = rival.apply(&[duplicate(&op), duplicate(&fresh), claim()], Rivals::Report).await.unwrap();
    assert_eq!(replies, [Reply::Locked, Reply::Locked, Reply::Applied]);
}

pub(crate) async fn an_open_poll_is_locked_to_others<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let poll: Vec<_> = (0..300).map(|_| mark(new_id())).collect();
    let mut holder = fixture.database.begin().await.unwrap();
    holder.apply(&poll, PATIENT).await.unwrap();

    let replies = fixture.store.apply(&[claim(), duplicate(&poll[7]), claim()]).await.unwrap();
    assert_eq!(replies, [Reply::Applied, Reply::Locked, Reply::Applied]);
    let mut rival = fixture.database.begin().await.unwrap();
    assert_eq!(try_one(&mut rival, &duplicate(&poll[7]), Rivals::Report).await.unwrap(), Reply::Locked);
}

pub(crate) async fn unrelated_keys_do_not_conflict_at_any_level<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for level in LEVELS {
        let mut open = Vec::new();
        for op in [claim(), claim(), claim(), claim()] {
            let mut unit = fixture.database.clone().isolation(level).begin().await.unwrap();
            assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
            open.push((unit, op));
        }
        for (unit, op) in open {
            unit.commit(Some(&completion(&op))).await.unwrap();
        }
    }
}

pub(crate) async fn a_lost_reply_is_uncertain<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, mark(new_id()));
    let relay = Relay::to(&fixture.url);
    let store = S::open(&in_the_clear(&relay)).await.unwrap();
    relay.drop_reply_to(if fixture.url.starts_with("mysql") { b";COMMIT" } else { &op.id.0 });
    assert_eq!(store.apply(std::slice::from_ref(&op)).await.unwrap_err().kind(), StoreErrorKind::Uncertain);
    assert!(is_done(&store.apply(&[op]).await.unwrap()[0]));
}

pub(crate) async fn an_unconfirmed_commit_is_uncertain<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let relay = Relay::to(&fixture.url);
    let store = S::open(&in_the_clear(&relay)).await.unwrap();
    let mut unit = store.database(store.pool()).begin().await.unwrap();
    try_one(&mut unit, &op, Rivals::Report).await.unwrap();
    relay.drop_reply_to(b"COMMIT");
    assert_eq!(unit.commit(Some(&completion(&op))).await.unwrap_err().kind(), StoreErrorKind::Uncertain);
    assert!(is_done(&fixture.read(&op).await));
}

pub(crate) async fn the_store_resumes_after_an_outage<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let relay = Relay::to(&fixture.url);
    let store = S::open(&relay.url()).await.unwrap();
    relay.cut();
    store.apply(&[claim()]).await.unwrap_err();
    assert_eq!(store.apply(&[claim()]).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
    relay.mend();
    assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);

    // A connection that was closed while it was idle costs no error.
    relay.cut();
    relay.mend();
    tokio::time::sleep(Duration::from_millis(600)).await;
    assert_eq!(store.apply(&[claim()]).await.unwrap(), [Reply::Applied]);
}

pub(crate) async fn a_wrong_password_is_named_and_not_shown<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let mut url = url::Url::parse(&fixture.url).unwrap();
    let shown = format!("{:?} {:?} {}", fixture.store, fixture.database, fixture.store.location());
    assert!(!shown.contains(url.password().unwrap()), "{shown}");

    url.set_password(Some("hunter2")).unwrap();
    let error = S::open(url.as_str()).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Setup);
    assert!(error.to_string().contains("password") && !error.to_string().contains("hunter2"), "{error}");
}
