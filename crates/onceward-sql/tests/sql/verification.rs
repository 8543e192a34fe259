//! The engine's store, the store of its transactions and the pool must all lead to one table.

use std::sync::Arc;

use onceward::store::{Database, MemoryStore, Store, StoreError, StoreErrorKind, Transaction};
use onceward_servers::Relay;
use onceward_testkit::FaultyStore;
use sqlx::Pool;

use crate::fixture::*;
use crate::opening::with_option;

fn assert_refused(outcome: Result<(), StoreError>, places: [String; 2], remedy: &str, url: &str) {
    let error = outcome.unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), StoreErrorKind::Setup, "{text}");
    assert!(places.iter().all(|place| text.contains(place)) && text.contains(remedy), "{text}");
    let url = url::Url::parse(url).unwrap();
    assert!(url.password().is_none_or(|password| !text.contains(password)), "{text}");
}

/// Another way to the same database, through a symbolic link or a relay that lasts as long as the second value.
fn other_spelling(url: &str) -> (String, Option<Relay>) {
    let Some(path) = url.strip_prefix("sqlite://") else {
        let relay = Relay::to(url);
        return (relay.url().replacen("127.0.0.1", "localhost", 1), Some(relay));
    };
    std::os::unix::fs::symlink(path, format!("{path}.link")).unwrap();
    (format!("{url}.link"), None)
}

pub(crate) async fn an_engine_on_another_store_is_refused<S: Subject>() {
    let (fixture, elsewhere) = (Fixture::<S>::new().await, Fixture::<S>::new().await);
    let other_table = S::open(&with_option(&fixture.url, "table=other")).await.unwrap();
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    // One store's success says nothing about the next.
    fixture.database.verify(&fixture.store).await.unwrap();
    for store in [&MemoryStore::new() as &dyn Store, &elsewhere.store, &other_table] {
        for outcome in [
            fixture.database.verify(store).await,
            fixture.database.verify(store).await,
            fixture.store.join(&mut transaction).verify(store),
        ] {
            assert_refused(
                outcome,
                [store.location(), fixture.store.location()],
                "build the engine",
                &fixture.url,
            );
        }
    }
    assert_eq!(elsewhere.sql("SELECT count(*) FROM onceward_records").await, 0);
}

pub(crate) async fn a_pool_on_another_database_is_refused<S: Subject>() {
    let (fixture, elsewhere) = (Fixture::<S>::new().await, Fixture::<S>::new().await);
    for has_table in [true, false] {
        if !has_table {
            elsewhere.sql("DROP TABLE onceward_records").await;
        }
        let outcome = fixture.store.database(elsewhere.store.pool()).verify(&fixture.store).await;
        assert_refused(
            outcome,
            [fixture.store.location(), elsewhere.store.location()],
            "from_pool",
            &fixture.url,
        );
    }
}

pub(crate) async fn a_wrapped_store_is_accepted_without_a_probe<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let wrapped = FaultyStore::new(Arc::new(fixture.store.clone()));
    fixture.database.pool().close().await;
    fixture.database.verify(&wrapped).await.unwrap();
    fixture.database.begin().await.unwrap().verify(&wrapped).unwrap();
}

pub(crate) async fn two_spellings_of_one_database_are_accepted<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let (url, _relay) = other_spelling(&fixture.url);
    let other = S::open(&url).await.unwrap();
    assert_ne!(other.location(), fixture.store.location());
    for (store, pool_url) in [(&other, &fixture.url), (&fixture.store, &url)] {
        let database = fixture.store.database(Pool::connect_lazy(pool_url).unwrap());
        database.verify(store).await.unwrap();
        // The success is remembered, also by clones.
        database.pool().close().await;
        database.clone().verify(store).await.unwrap();
    }
    let mut transaction = fixture.database.pool().begin().await.unwrap();
    fixture.store.join(&mut transaction).verify(&other).unwrap();
    assert_eq!(fixture.sql("SELECT count(*) FROM onceward_records").await, 0);
}

pub(crate) async fn a_store_that_is_down_is_no_mismatch<S: Subject>() {
    let fixture = Fixture::<S>::new().await;
    let (url, _relay) = other_spelling(&fixture.url);
    let store = FaultyStore::new(S::open(&url).await.unwrap());
    store.faults().down();
    assert_eq!(fixture.database.verify(&store).await.unwrap_err().kind(), StoreErrorKind::NotApplied);
    store.faults().up();
    fixture.database.verify(&store).await.unwrap();
}
