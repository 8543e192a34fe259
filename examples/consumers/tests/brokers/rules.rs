//! What both consumers must do.

use std::process::Command;
use std::time::{Duration, Instant};

use onceward::{Engine, Policy};
use onceward_servers::Process;
use onceward_sql::SqlStore;

use crate::database::Database;

pub trait Broker {
    async fn start() -> Self;

    async fn publish(&self, payload: &[u8]);

    /// The consumer's command, less its group and database.
    fn command(&self) -> Command;

    /// How many messages the group has acknowledged, with none missing in between.
    async fn acknowledged(&self, group: &str) -> u64;

    async fn consumer(&self, group: &str, database: &Database) -> Process {
        let process = Process::spawn(self.command().args(["--group", group, "--database", &database.url]));
        until("the consumer starts", async || {
            assert!(process.status().is_none(), "{}", process.log());
            process.log().contains("consuming")
        })
        .await;
        process
    }
}

pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < Duration::from_secs(120), "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn event(id: &str, cents: i64) -> Vec<u8> {
    serde_json::json!({ "id": id, "cents": cents }).to_string().into()
}

async fn until_acknowledged(broker: &impl Broker, group: &str, count: usize) {
    until("all is acknowledged", async || broker.acknowledged(group).await == count as u64).await;
}

/// Two retries take long enough for a wrong acknowledgement to have reached the broker.
async fn until_retried(consumer: &Process, reason: &str) {
    let is_retry = |line: &&str| line.starts_with("will retry") && line.contains(reason);
    until("it has retried", async || consumer.log().lines().filter(is_retry).count() >= 2).await;
}

pub async fn each_group_books_each_event_once(broker: impl Broker) {
    let database = Database::sqlite().await;
    let payloads =
        [event("a", 1), event("7", 2), event("a", 1), br#"{"cents":2,"id":7}"#.into(), event("A", 3)];
    for payload in &payloads {
        broker.publish(payload).await;
    }
    let _consumers = [broker.consumer("billing", &database).await, broker.consumer("audit", &database).await];
    for group in ["billing", "audit"] {
        until_acknowledged(&broker, group, payloads.len()).await;
        assert_eq!(database.deposits(group).await, [("7".into(), 2), ("A".into(), 3), ("a".into(), 1)]);
    }
}

pub async fn an_event_with_no_usable_id_is_kept_aside(broker: impl Broker) {
    let database = Database::postgres().await;
    let mut unusable = vec![event("", 1), event(" ", 1), event("a\0b", 1), event(&"x".repeat(2000), 1)];
    unusable.extend(
        [r#"{"cents":1}"#, r#"{"id":null,"cents":1}"#, r#"{"id":1e30,"cents":1}"#, ""].map(Vec::from),
    );
    unusable.extend([b"\xff\0".into(), br#"{"id":"a","cents":"\u0000"}"#.into()]);
    for payload in unusable.iter().chain([&event("good", 5)]) {
        broker.publish(payload).await;
    }
    let _consumer = broker.consumer("billing", &database).await;
    until_acknowledged(&broker, "billing", unusable.len() + 1).await;
    unusable.sort();
    assert_eq!(database.rejects().await, unusable);
    assert_eq!(database.deposits("billing").await, [("good".into(), 5)]);
}

pub async fn a_failed_event_is_not_acknowledged(broker: impl Broker) {
    let database = Database::sqlite().await;
    let consumer = broker.consumer("billing", &database).await;
    database.execute("ALTER TABLE deposits RENAME TO away").await;
    broker.publish(&event("a", 1)).await;
    until_retried(&consumer, "deposits").await;
    assert_eq!(broker.acknowledged("billing").await, 0);

    database.execute("ALTER TABLE away RENAME TO deposits").await;
    until_acknowledged(&broker, "billing", 1).await;
    assert_eq!(database.deposits("billing").await, [("a".into(), 1)]);
}

pub async fn an_event_whose_commit_fails_is_not_acknowledged(broker: impl Broker) {
    let database = Database::postgres().await;
    let consumer = broker.consumer("billing", &database).await;
    database.execute("INSERT INTO deposits VALUES ('other', 'b', 1)").await;
    database.execute("ALTER TABLE deposits ADD CONSTRAINT at_commit UNIQUE (cents) INITIALLY DEFERRED").await;
    broker.publish(&event("a", 1)).await;
    until_retried(&consumer, "at_commit").await;
    assert_eq!(broker.acknowledged("billing").await, 0);

    database.execute("DELETE FROM deposits").await;
    until_acknowledged(&broker, "billing", 1).await;
    assert_eq!(database.deposits("billing").await, [("a".into(), 1)]);
}

pub async fn a_busy_event_is_handled_when_its_holder_rolls_back(broker: impl Broker) {
    let database = Database::postgres().await;
    let SqlStore::Postgres(store) = &database.store else { unreachable!() };
    let inbox = Engine::new(store.clone()).inbox("billing", Policy::new()).unwrap();
    let mut rival = store.pool().begin().await.unwrap();
    assert!(inbox.mark_if_first_seen(store.join(&mut rival), "a").await.unwrap());

    broker.publish(&event("a", 1)).await;
    let consumer = broker.consumer("billing", &database).await;
    until_retried(&consumer, "in progress").await;
    assert_eq!(broker.acknowledged("billing").await, 0);

    rival.rollback().await.unwrap();
    until_acknowledged(&broker, "billing", 1).await;
    assert_eq!(database.deposits("billing").await, [("a".into(), 1)]);
}

macro_rules! rules {
    ($broker:ty) => {
        $crate::rules::rules!($broker:
            each_group_books_each_event_once
            an_event_with_no_usable_id_is_kept_aside
            a_failed_event_is_not_acknowledged
            an_event_whose_commit_fails_is_not_acknowledged
            a_busy_event_is_handled_when_its_holder_rolls_back
        );
    };
    ($broker:ty: $($rule:ident)*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $rule() {
            $crate::rules::$rule(<$broker>::start().await).await;
        }
    )*};
}
pub(crate) use rules;
