//! A JetStream consumer that takes a whole batch in one transaction, and acknowledges it after the commit.

use std::time::Duration;

use anyhow::{Context, bail};
use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::{self, AckKind, Message};
use clap::Parser;
use consumers::{Books, Deposit};
use futures_util::StreamExt;
use onceward::{Engine, Inbox, Policy};
use onceward_sql::SqlStore;
use sqlx::Pool;

const BATCH: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Well within the server's `ack_wait` of 30 seconds.
const WAIT_FOR_RIVALS: Duration = Duration::from_secs(2);

/// Books each deposit of a JetStream stream once.
#[derive(Parser)]
struct Options {
    /// The server, such as nats://127.0.0.1:4222
    #[arg(long)]
    server: String,
    /// The stream, which must exist
    #[arg(long)]
    stream: String,
    /// The durable consumer, which is also the inbox's group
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

async fn consume(store: impl Books, Options { server, stream, group, .. }: Options) -> anyhow::Result<()> {
    let pool = store.open_books().await?;
    let inbox = Engine::new(store.clone()).inbox(&group, Policy::new().wait_max_duration(WAIT_FOR_RIVALS))?;

    let jetstream = jetstream::new(async_nats::connect(server).await.context("NATS")?);
    let config = pull::Config { durable_name: Some(group.clone()), ..Default::default() };
    let consumer = jetstream.get_stream(stream).await?.get_or_create_consumer(&group, config).await?;
    let mut batches = consumer.stream().max_messages_per_batch(BATCH).messages().await?.ready_chunks(BATCH);
    eprintln!("consuming");

    while let Some(batch) = batches.next().await {
        let received =
            batch.into_iter().map(|message| message.inspect_err(|error| eprintln!("NATS: {error}")));
        let messages: Vec<_> = received.flatten().collect();
        let answer = match handle(&store, &pool, &inbox, &group, &messages).await {
            Ok(()) => AckKind::Ack,
            // An event is busy, or something failed. If the commit landed after all, the inbox will know.
            Err(error) => {
                eprintln!("will retry: {error}");
                AckKind::Nak(Some(RETRY_PAUSE))
            }
        };
        for message in messages {
            // A lost answer only causes another delivery.
            if let Err(error) = message.ack_with(answer).await {
                eprintln!("NATS: {error}");
            }
        }
    }
    bail!("the server has ended the subscription")
}

/// All of the batch is committed, or none of it.
async fn handle<S: Books>(
    store: &S,
    pool: &Pool<S::Db>,
    inbox: &Inbox,
    group: &str,
    messages: &[Message],
) -> anyhow::Result<()> {
    let mut transaction = pool.begin().await?;
    let mut deposits = Vec::new();
    for message in messages {
        match Deposit::parse(&message.payload) {
            Ok(deposit) => deposits.push(deposit),
            Err(reason) => S::reject(&mut transaction, group, &reason.to_string(), &message.payload).await?,
        }
    }
    for deposit in inbox.mark_batch(store.within(&mut transaction), deposits, |deposit| &deposit.id).await? {
        S::book(&mut transaction, group, &deposit).await?;
    }
    Ok(transaction.commit().await?)
}
