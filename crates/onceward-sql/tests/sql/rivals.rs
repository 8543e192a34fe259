//! Transactions that want the same record.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::raw::{Ending, InTransaction, Mode, Request, Start, Stored};
use onceward::store::{Action, Database, Op, Reply, Rivals, StoreError, StoreErrorKind, Transaction, Write};
use onceward::{ConflictAction, Engine, Error, Fingerprint, Handled, Policy, Refusal};
use onceward_sql::{Isolation, SqlDatabase};

use crate::fixture::*;

pub(crate) async fn an_open_rival_is_reported<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for level in LEVELS {
        let op = claim();
        let holder = fixture.holding(&op).await;
        let mut rival = fixture.database.clone().isolation(level).begin().await.unwrap();
        assert_eq!(try_one(&mut rival, &duplicate(&op), Rivals::Report).await.unwrap(), Reply::Locked);
        rival.rollback().await.unwrap();
        assert_eq!(fixture.leased(&duplicate(&op)).await, Reply::Locked);
        holder.commit(Some(&completion(&op))).await.unwrap();
    }
}

pub(crate) async fn a_waiter_gets_what_the_rival_left<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for commits in [true, false] {
        let op = mark(new_id());
        let holder = fixture.holding(&op).await;
        let (mut waiter, again) = (fixture.database.begin().await.unwrap(), mark(op.id));
        let mut waiting = Box::pin(try_one(&mut waiter, &again, PATIENT));
        tokio::time::timeout(Duration::from_millis(300), &mut waiting).await.unwrap_err();
        if commits { holder.commit(None).await } else { holder.rollback().await }.unwrap();
        let reply = waiting.await.unwrap();
        assert!(if commits { is_done(&reply) } else { reply == Reply::Applied }, "{reply:?}");
        waiter.commit(None).await.unwrap();
    }
}

pub(crate) async fn a_wait_that_runs_out_is_locked<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, mark(new_id()));
    let (_holder, elsewhere) = (fixture.holding(&op).await, S::open(&fixture.url).await.unwrap());
    for database in [fixture.database.clone(), elsewhere.database(elsewhere.pool())] {
        let mut waiter = database.begin().await.unwrap();
        let outcome = try_one(&mut waiter, &mark(op.id), Rivals::Await(Duration::from_millis(50))).await;
        assert_eq!(outcome.unwrap(), Reply::Locked);
    }
}

pub(crate) async fn an_inbox_whose_wait_runs_out_is_busy<S: Subject>() {
    let (fixture, brief) =
        (Fixture::<S>::new().await, Policy::new().wait_max_duration(Duration::from_millis(50)));
    let (store, inbox) =
        (&fixture.store, Engine::new(fixture.store.clone()).inbox("billing", brief).unwrap());
    let mut rival = fixture.database.pool().begin().await.unwrap();
    assert!(inbox.mark_if_first_seen(store.join(&mut rival), "held").await.unwrap());

    let mut transaction = fixture.database.pool().begin().await.unwrap();
    let handled = inbox.process(store.join(&mut transaction), "held", async |_| Ok::<_, ()>(())).await;
    assert!(matches!(handled, Handled::Busy), "{handled:?}");
    let batch = inbox.mark_batch(store.join(&mut transaction), ["a", "held", "z"], |id| id).await;
    assert!(matches!(batch, Err(Error::NotRun(Refusal::InProgress))), "{batch:?}");
    rival.rollback().await.unwrap();
    transaction.commit().await.unwrap();
    let page = store.scan(&onceward::store::Scan { limit: 1000, ..Default::default() }).await.unwrap();
    assert!(page.records.iter().all(|(id, _)| id.is_canary()));
}

/// A transaction of the caller's that has its snapshot.
async fn reading_at<S: Subject>(fixture: &Fixture<S>, level: Isolation) -> sqlx::Transaction<'static, S::Db> {
    let begin = match fixture.url.split(':').next() {
        Some("sqlite") => "BEGIN".to_owned(),
        Some("mysql") => format!("SET TRANSACTION ISOLATION LEVEL {level}; BEGIN"),
        _ => format!("BEGIN ISOLATION LEVEL {level}"),
    };
    let mut transaction = fixture.database.pool().begin_with(sqlx::AssertSqlSafe(begin)).await.unwrap();
    S::sql(&mut transaction, "SELECT count(*) FROM work".into()).await.unwrap();
    transaction
}

pub(crate) async fn a_waiter_lets_the_lease_holder_finish<S: Subject>() {
    let (fixture, none) = (Fixture::<S>::new().await, Fingerprint::none());
    let engine = Engine::new(fixture.store.clone());
    for level in LEVELS {
        let (key, store) = (level.to_string(), fixture.store.clone());
        let (holder, request) = (engine.operation("pay", Policy::new()).unwrap(), Request::new(&key, &none));
        let Start::Run(lease) = holder.begin(&request).await.unwrap() else { panic!("it is no replay") };
        let lease = Arc::new(std::sync::Mutex::new(Some(lease)));
        // The holder finishes while the waiter waits.
        let finish = move |_| {
            let (lease, store) = (lease.lock().unwrap().take(), store.clone());
            async move {
                lease.expect("one wait is enough").end(Ending::Keep(Stored::Value("1".into()))).await;
                let page =
                    store.scan(&onceward::store::Scan { limit: 10, ..Default::default() }).await.unwrap();
                assert!(page.records.iter().all(|(_, record)| record.result.is_some()), "{level}");
                ConflictAction::RetryIn(Duration::ZERO)
            }
        };
        let waiter = engine.operation("pay", Policy::new()).unwrap().on_conflict(finish);
        let mut transaction = reading_at(&fixture, level).await;
        match InTransaction::new(fixture.store.join(&mut transaction)).begin(&waiter, &request).await {
            Ok(start) => assert!(matches!(start, Start::Replay(_)), "{level}"),
            Err(error) => {
                assert!(matches!(error, Error::NotRun(Refusal::Restart(_))), "{level}: {error}");
                assert_eq!(level, Isolation::Serializable);
            }
        }
    }
}

pub(crate) async fn a_stale_snapshot_shows_no_lapsed_lease<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for (level, ending) in LEVELS.into_iter().flat_map(|level| [0, 1, 2].map(|ending| (level, ending))) {
        let write = Write { lease: Duration::ZERO, ..running() };
        let op = Op { id: new_id(), action: Action::Claim(write.clone()) };
        fixture.leased(&op).await;
        let mut transaction = reading_at(&fixture, level).await;
        let renewal = Action::Update(Write { lease: HOUR, ..write.clone() });
        let action = [completion(&op).action, renewal, Action::Release(write.owner)][ending].clone();
        assert_eq!(fixture.leased(&Op { id: op.id, action }).await, Reply::Applied);

        match try_one(&mut fixture.store.join(&mut transaction), &duplicate(&op), Rivals::Report).await {
            Ok(Reply::Found(record)) => assert!(ending < 2 && !record.lapsed(), "{level}, {ending}"),
            Ok(reply) => assert_eq!((ending, reply), (2, Reply::Applied), "{level}"),
            Err(error) => assert_eq!(error.kind(), StoreErrorKind::Restart, "{level}: {error}"),
        }
        transaction.rollback().await.unwrap();
    }
}

pub(crate) async fn concurrent_replays_both_find_the_record<S: Subject>() {
    let (fixture, op) = (Fixture::<S>::new().await, mark(new_id()));
    fixture.leased(&op).await;
    let again = duplicate(&op);
    for level in LEVELS {
        let mut open = Vec::new();
        for rivals in [Rivals::Report, Rivals::Report, PATIENT, PATIENT] {
            let mut unit = fixture.database.clone().isolation(level).begin().await.unwrap();
            let reply =
                tokio::time::timeout(Duration::from_secs(30), try_one(&mut unit, &again, rivals)).await;
            assert!(is_done(&reply.expect("a replay waits for another").unwrap()));
            open.push(unit);
        }
        for unit in open {
            unit.commit(None).await.unwrap();
        }
    }
}

pub(crate) async fn a_stale_snapshot_never_claims<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for (level, rivals) in LEVELS.into_iter().flat_map(|level| [(level, Rivals::Report), (level, PATIENT)]) {
        let mut transaction = reading_at(&fixture, level).await;
        let op = claim();
        fixture.holding(&op).await.commit(Some(&completion(&op))).await.unwrap();

        match try_one(&mut fixture.store.join(&mut transaction), &duplicate(&op), rivals).await {
            Ok(reply) => assert!(is_done(&reply), "{level}: {reply:?}"),
            Err(error) => assert_eq!(error.kind(), StoreErrorKind::Restart, "{level}: {error}"),
        }
        transaction.rollback().await.unwrap();
    }
}

/// Says whether the key is done.
async fn attempt<S: Subject>(database: &SqlDatabase<S>, key: &Op, n: usize) -> Result<bool, StoreError> {
    let (mut unit, op) = (database.begin().await?, duplicate(key));
    let reply = try_one(&mut unit, &op, Rivals::Report).await?;
    if reply != Reply::Applied {
        return unit.rollback().await.map(|()| is_done(&reply));
    }
    work::<S>(unit.connection(), n).await;
    unit.commit(Some(&completion(&op))).await.map(|()| true)
}

pub(crate) async fn racing_transactions_run_each_key_once<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let keys: Arc<[Op]> = (0..30).map(|_| claim()).collect();
    let mut racers = Vec::new();
    for level in LEVELS.repeat(2) {
        // A store of its own, as another process has.
        let (store, keys) = (S::open(&fixture.url).await.unwrap(), keys.clone());
        let database = store.database(store.pool()).isolation(level);
        racers.push(tokio::spawn(async move {
            for (n, key) in keys.iter().enumerate() {
                loop {
                    match attempt(&database, key, n).await {
                        Ok(true) => break,
                        Ok(false) => {}
                        Err(error) => assert_eq!(error.kind(), StoreErrorKind::Restart, "{error}"),
                    }
                }
            }
        }));
    }
    join_all(racers).await.into_iter().for_each(Result::unwrap);
    assert_eq!(fixture.sql("SELECT count(*) FROM work").await, 30);
    assert_eq!(fixture.sql("SELECT count(DISTINCT n) FROM work").await, 30);
}

pub(crate) async fn overlapping_polls_take_each_event_once<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    for size in [20, 1200] {
        let mut ids: Vec<_> = (0..size).map(|_| new_id()).collect();
        let consumers = (0..4).map(|_| {
            ids.reverse();
            ids.rotate_left(7);
            let poll: Vec<_> = ids.iter().copied().map(mark).collect();
            let (store, pool) = (fixture.store.clone(), fixture.database.pool().clone());
            tokio::spawn(async move {
                let mut transaction = pool.begin().await.unwrap();
                let mut unit = store.join(&mut transaction);
                let replies = unit.apply(&poll, PATIENT).await.unwrap();
                unit.commit(None).await.unwrap();
                transaction.commit().await.unwrap();
                assert!(replies.iter().all(|reply| *reply == Reply::Applied || is_done(reply)));
                replies.iter().filter(|reply| **reply == Reply::Applied).count()
            })
        });
        assert_eq!(join_all(consumers).await.into_iter().map(Result::unwrap).sum::<usize>(), size);
    }
}
