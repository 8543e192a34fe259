//! What the tests share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use onceward::store::{
    Action, Bytes, Op, Owner, Record, RecordId, Reply, Scan, Store, StoreError, StoreErrorKind, Write,
};
use onceward_redis::RedisStore;
use onceward_redis::redis::{self, FromRedisValue};
use onceward_servers::Redis;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const OWNER: Owner = Owner([7; 16]);

pub(crate) fn new_id() -> RecordId {
    RecordId([Owner::random().0, Owner::random().0].concat().try_into().unwrap())
}

pub(crate) fn key(id: RecordId) -> String {
    format!("onceward:r:{id}")
}

pub(crate) fn running() -> Write {
    Write { owner: OWNER, head: Bytes::from("head"), result: None, lease: HOUR, keep: HOUR }
}

pub(crate) fn done() -> Write {
    Write { result: Some(Bytes::from("result")), lease: Duration::ZERO, ..running() }
}

pub(crate) fn claim() -> Action {
    Action::Claim(running())
}

pub(crate) fn complete() -> Action {
    Action::Update(done())
}

pub(crate) async fn open(url: &str) -> RedisStore {
    RedisStore::open(url).await.unwrap()
}

/// The text of the set-up error that opening gives.
pub(crate) async fn refusal(url: &str) -> String {
    let error = RedisStore::open(url).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Setup, "{error}");
    error.to_string()
}

pub(crate) async fn try_one(store: &RedisStore, id: RecordId, action: Action) -> Result<Reply, StoreError> {
    Ok(store.apply(&[Op { id, action }]).await?.remove(0))
}

pub(crate) async fn one(store: &RedisStore, id: RecordId, action: Action) -> Reply {
    try_one(store, id, action).await.unwrap()
}

pub(crate) async fn try_each(
    store: &RedisStore,
    ids: &[RecordId],
    action: Action,
) -> Result<Vec<Reply>, StoreError> {
    let ops: Vec<_> = ids.iter().map(|&id| Op { id, action: action.clone() }).collect();
    store.apply(&ops).await
}

pub(crate) async fn each(store: &RedisStore, ids: &[RecordId], action: Action) -> Vec<Reply> {
    try_each(store, ids, action).await.unwrap()
}

#[track_caller]
pub(crate) fn found(reply: Reply) -> Record {
    let Reply::Found(record) = reply else { panic!("expected a record, not {reply:?}") };
    record
}

/// Claims, completes and replays a new record, and gives its id.
pub(crate) async fn serves(store: &RedisStore) -> RecordId {
    let id = new_id();
    assert_eq!(one(store, id, claim()).await, Reply::Applied);
    assert_eq!(one(store, id, complete()).await, Reply::Applied);
    assert_eq!(found(one(store, id, claim()).await).result, done().result);
    id
}

/// Calls as the engine does, dropping a slow call, until there is a value.
pub(crate) async fn eventually<T>(mut call: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Ok(Some(value)) = tokio::time::timeout(Duration::from_secs(3), call()).await {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(crate) async fn list(store: &RedisStore, mut scan: Scan) -> BTreeMap<RecordId, Record> {
    let mut records = BTreeMap::new();
    loop {
        let page = store.scan(&scan).await.unwrap();
        records.extend(page.records);
        scan.cursor = page.next;
        if scan.cursor.is_none() {
            return records;
        }
    }
}

/// For commands whose arguments or replies are not text.
pub(crate) fn raw<T: FromRedisValue>(server: &Redis, command: &redis::Cmd) -> T {
    command.query(&mut redis::Client::open(server.url()).unwrap()).unwrap()
}

#[track_caller]
pub(crate) fn order(server: &Redis, command: &[&str]) {
    assert_eq!(server.cli(command), "OK", "{command:?}");
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
