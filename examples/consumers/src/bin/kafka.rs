//! A Kafka consumer that takes each event in a transaction of its own, and stores its offset after the commit.

use std::time::Duration;

use anyhow::{Context, bail};
use clap::Parser;
use consumers::{Books, Deposit};
use onceward::{Engine, Handled, Inbox, Policy};
use onceward_sql::SqlStore;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure, PollExceeded, Resolve};
use rdkafka::{ClientConfig, Message};
use sqlx::Pool;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const WAIT_FOR_RIVALS: Duration = Duration::from_secs(2);

/// Books each deposit of a Kafka topic once.
#[derive(Parser)]
struct Options {
    /// The bootstrap servers, such as 127.0.0.1:9092
    #[arg(long)]
    brokers: String,
    /// The topic, which must exist
    #[arg(long)]
    topic: String,
    /// The consumer group, which is also the inbox's group
    #[arg(long)]
    group: String,
    /// A sqlite://, postgres:// or mysql:// URL
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    match SqlStore::open(&options.database).await? {
        SqlStore::Sqlite(store) => consume(store, options).await,
        SqlStore::Postgres(store) => consume(store, options).await,
        SqlStore::Mysql(store) => consume(store, options).await,
    }
}

async fn consume(store: impl Books, Options { brokers, topic, group, .. }: Options) -> anyhow::Result<()> {
    let pool = store.open_books().await?;
    let inbox = Engine::new(store.clone()).inbox(&group, Policy::new().wait_max_duration(WAIT_FOR_RIVALS))?;

    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", &group)
        .set("auto.offset.reset", "earliest")
        // By default an offset is stored on receipt, and a crash then loses the event.
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", "500")
        .create()?;
    consumer.subscribe(&[&topic])?;
    eprintln!("consuming");

    loop {
        let message = match consumer.recv().await {
            Ok(message) => message,
            Err(error) => match error.rdkafka_error_code() {
                Some(AllBrokersDown | BrokerTransportFailure | PollExceeded | Resolve) => {
                    eprintln!("Kafka: {error}");
                    continue;
                }
                // Going on could skip a message that was not readable.
                _ => return Err(error).context("Kafka"),
            },
        };
        // A later offset would acknowledge this event too, so it is retried in place.
        while let Err(error) =
            handle(&store, &pool, &inbox, &group, message.payload().unwrap_or_default()).await
        {
            eprintln!("will retry: {error}");
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        // This fails if the partition has moved. Its new owner then finds a duplicate.
        if let Err(error) = consumer.store_offset_from_message(&message) {
            eprintln!("Kafka: {error}");
        }
    }
}

/// Succeeds only when the message may be acknowledged.
async fn handle<S: Books>(
    store: &S,
    pool: &Pool<S::Db>,
    inbox: &Inbox,
    group: &str,
    payload: &[u8],
) -> anyhow::Result<()> {
    let mut transaction = pool.begin().await?;
    match Deposit::parse(payload) {
        Ok(deposit) => {
            let book = async |connection: &mut _| S::book(connection, group, &deposit).await;
            match inbox.process(store.within(&mut transaction), &deposit.id, book).await {
                Handled::Processed(()) | Handled::Duplicate => {}
                Handled::Busy => bail!("event {:?} is still in progress elsewhere", deposit.id),
                Handled::Failed(error) => return Err(error.into()),
            }
        }
        Err(reason) => S::reject(&mut transaction, group, &reason.to_string(), payload).await?,
    }
    Ok(transaction.commit().await?)
}
