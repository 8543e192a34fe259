//! Events through NATS while consumers are killed. `ONCEWARD_EVENTS`, `ONCEWARD_KILLS` and `ONCEWARD_SEED` size it.

use std::time::Duration;

use async_nats::jetstream::consumer::pull;
use futures_util::future::join_all;

use crate::database::Database;
use crate::nats::JetStream;
use crate::rules::{Broker, event, until};

const GROUPS: [&str; 2] = ["billing", "audit"];

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

async fn no_event_is_lost_or_doubled(database: Database) {
    let (events, kills) = (setting("ONCEWARD_EVENTS", 600), setting("ONCEWARD_KILLS", 6));
    let seed = setting("ONCEWARD_SEED", 1);
    assert!((1..=events).contains(&kills), "ONCEWARD_KILLS must be from 1 to ONCEWARD_EVENTS");
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let broker = JetStream::start().await;
    let mut consumers = Vec::new();
    for group in GROUPS {
        // What a killed consumer held comes again after this long.
        let ack_wait = Duration::from_secs(2);
        let config = pull::Config { durable_name: Some(group.into()), ack_wait, ..Default::default() };
        broker.stream.create_consumer(config).await.unwrap();
        for _ in 0..2 {
            consumers.push((group, broker.consumer(group, &database).await));
        }
    }

    // Each event is published twice, so the two consumers of a group meet on the same ids.
    let mut expected: Vec<_> =
        (0..events).map(|number| (format!("evt_{number}"), random.i64(1..100_000))).collect();
    for kill in 0..kills {
        let share = &expected[events * kill / kills..events * (kill + 1) / kills];
        let mut payloads: Vec<_> = share.iter().chain(share).map(|(id, cents)| event(id, *cents)).collect();
        random.shuffle(&mut payloads);
        let (before, after) = payloads.split_at(random.usize(1..=payloads.len()));
        let victim = random.usize(..consumers.len());
        let (group, process) = &mut consumers[victim];
        let publish = async |payloads: &[Vec<u8>]| {
            for some in payloads.chunks(500) {
                join_all(some.iter().map(|payload| broker.publish(payload))).await;
            }
        };
        publish(before).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..20))).await;
        assert!(process.status().is_none(), "a consumer ended by itself:\n{}", process.log());
        process.kill();
        publish(after).await;
        *process = broker.consumer(group, &database).await;
    }

    expected.sort();
    let messages = 2 * events as u64;
    let info = async |group| broker.stream.consumer_info(group).await.unwrap();
    for group in GROUPS {
        until("all is acknowledged", async || {
            let info = info(group).await;
            info.num_pending == 0 && info.num_ack_pending == 0
        })
        .await;
        let booked = database.deposits(group).await;
        assert!(booked == expected, "seed {seed}: {group} has {} rows for {events} events", booked.len());
        let again = info(group).await.delivered.consumer_sequence - messages;
        println!("{group}: {events} events booked once, from {messages} messages and {again} redeliveries");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_event_is_lost_or_doubled_on_sqlite() {
    no_event_is_lost_or_doubled(Database::sqlite().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_event_is_lost_or_doubled_on_postgres() {
    no_event_is_lost_or_doubled(Database::postgres().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_event_is_lost_or_doubled_on_mysql() {
    no_event_is_lost_or_doubled(Database::mysql().await).await;
}
