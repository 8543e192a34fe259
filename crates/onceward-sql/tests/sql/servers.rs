//! Many writers, and a network in between.

use std::time::Duration;

use onceward::store::{Action, Database, Op, Reply, Rivals, StoreErrorKind, Transaction, Write};
use onceward_servers::Relay;

use crate::fixture::*;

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

pub(crate) async fn a_surprise_among_updates_changes_only_its_own_reply<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for surprise in ["none", "missing", "another's", "done", "expired", "held", "duplicate"] {
        let store = S::open(&fixture.url).await.unwrap();
        let (usual, new, mut odd) = (claim(), claim(), claim());
        fixture.leased(&usual).await;
        if matches!(surprise, "expired" | "held") {
            let keep = if surprise == "held" { HOUR } else { Duration::from_millis(1) };
            odd.action = Action::Claim(Write { lease: Duration::ZERO, keep, ..running() });
        }
        if surprise != "missing" {
            fixture.leased(&odd).await;
        }
        let mut holder = None;
        match (surprise, fixture.read(&odd).await) {
            ("done", _) => drop(fixture.leased(&completion(&odd)).await),
            ("expired", _) => while fixture.read(&odd).await != Reply::Absent {},
            ("held", Reply::Found(record)) => {
                let takeover = Op { id: odd.id, action: Action::TakeOver(record.version(), running()) };
                holder = Some(fixture.holding(&takeover).await);
            }
            _ => {}
        }
        let last = match surprise {
            "another's" => completion(&duplicate(&odd)),
            "duplicate" => duplicate(&odd),
            _ => completion(&odd),
        };
        let replies = store.apply(&[completion(&usual), new.clone(), last]).await.unwrap();
        assert_eq!(replies[..2], [Reply::Applied, Reply::Applied], "{surprise}");
        match surprise {
            "none" => assert_eq!(replies[2], Reply::Applied),
            "held" => assert_eq!(replies[2], Reply::Locked),
            "duplicate" => assert!(matches!(replies[2], Reply::Found(_))),
            _ => assert_eq!(replies[2], Reply::Refused, "{surprise}"),
        }
        drop(holder);
        assert!(is_done(&fixture.read(&usual).await) && fixture.read(&new).await != Reply::Absent);
        assert_eq!(is_done(&fixture.read(&odd).await), matches!(surprise, "none" | "done"), "{surprise}");
    }
}

pub(crate) async fn a_lone_write_does_not_wait_for_an_open_transaction<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let _holder = fixture.holding(&op).await;
    let [leased, transactional] =
        [S::open(&fixture.url).await.unwrap(), S::open(&fixture.url).await.unwrap()];
    assert_eq!(leased.apply(&[duplicate(&op)]).await.unwrap(), [Reply::Locked]);
    let mut rival = transactional.database(transactional.pool()).begin().await.unwrap();
    assert_eq!(try_one(&mut rival, &duplicate(&op), Rivals::Report).await.unwrap(), Reply::Locked);
}

pub(crate) async fn a_replay_gives_its_connection_back<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, mark(new_id()));
    fixture.leased(&op).await;
    let options = (*fixture.database.pool().connect_options()).clone();
    let pool = sqlx::pool::PoolOptions::new().max_connections(1).connect_lazy_with(options);
    let temporary = "CREATE TEMPORARY TABLE mine (n BIGINT)".into();
    S::sql(&mut pool.acquire().await.unwrap(), temporary).await.unwrap();
    for _ in 0..2 {
        let mut unit = fixture.store.database(pool.clone()).begin().await.unwrap();
        assert!(is_done(&try_one(&mut unit, &duplicate(&op), Rivals::Report).await.unwrap()));
        unit.rollback().await.unwrap();
    }
    let same_session = "SELECT count(*) FROM mine".into();
    assert_eq!(S::sql(&mut pool.acquire().await.unwrap(), same_session).await.unwrap(), 0);
}

pub(crate) async fn a_unit_that_ran_gives_its_connection_back<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let options = (*fixture.database.pool().connect_options()).clone();
    let pool = sqlx::pool::PoolOptions::new().max_connections(1).connect_lazy_with(options);
    let temporary = "CREATE TEMPORARY TABLE mine (n BIGINT)".into();
    S::sql(&mut pool.acquire().await.unwrap(), temporary).await.unwrap();
    for ending in ["commit", "discard", "rollback"] {
        let (mut unit, op) = (fixture.store.database(pool.clone()).begin().await.unwrap(), claim());
        assert_eq!(try_one(&mut unit, &op, Rivals::Report).await.unwrap(), Reply::Applied);
        work::<S>(unit.connection(), 1).await;
        if ending == "discard" {
            unit.discard_writes().await.unwrap();
        }
        if ending == "rollback" { unit.rollback().await } else { unit.commit(Some(&completion(&op))).await }
            .unwrap();
        let mut connection = pool.acquire().await.unwrap();
        assert!(!sqlx::Connection::is_in_transaction(&*connection), "{ending}");
        assert_eq!(S::sql(&mut connection, "SELECT count(*) FROM mine".into()).await.unwrap(), 0, "{ending}");
    }
}

pub(crate) async fn a_pool_that_is_down_is_no_mismatch<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let relay = Relay::to(&fixture.url);
    let options = sqlx::pool::PoolOptions::new().acquire_timeout(Duration::from_secs(5));
    let database = fixture.store.database(options.connect_lazy(&relay.url()).unwrap());
    relay.cut();
    assert_eq!(database.verify(&fixture.store).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
    relay.mend();
    database.verify(&fixture.store).await.unwrap();
}

pub(crate) async fn a_lost_reply_is_uncertain<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, mark(new_id()));
    let relay = Relay::to(&fixture.url);
    let store = S::open(&relay.url_in_the_clear()).await.unwrap();
    relay.drop_reply_to_any(&[&op.id.0, b";COMMIT"]);
    assert_eq!(store.apply(std::slice::from_ref(&op)).await.unwrap_err().kind(), StoreErrorKind::Uncertain);
    assert!(is_done(&store.apply(&[op]).await.unwrap()[0]));
}

pub(crate) async fn an_unconfirmed_commit_is_uncertain<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, claim());
    let relay = Relay::to(&fixture.url);
    let store = S::open(&relay.url_in_the_clear()).await.unwrap();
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
