//! A small payments service whose requests are safe to retry.

mod api;
mod payment;
mod table;

use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::serve::ListenerExt;
use clap::Parser;
use onceward::Engine;
use onceward_sql::SqlStore;
use onceward_stores::Kind;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

/// How long requests in flight have to finish after SIGTERM.
const DRAIN: Duration = Duration::from_secs(25);

/// A small payments service whose requests are safe to retry.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The address to listen on.
    #[arg(long, env = "PAYMENTS_LISTEN", default_value = "127.0.0.1:8080")]
    listen: String,
    /// A sqlite://, postgres://, mysql://, redis:// or memory:// URL. A SQL database holds the payments too.
    #[arg(long, env = "PAYMENTS_STORE", default_value = "sqlite://payments.db", value_name = "URL")]
    #[arg(hide_env_values = true)]
    store: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().init();
    let (engine, app) = open(arguments.store.trim()).await?;
    let listener = TcpListener::bind(&arguments.listen).await;
    serve(listener.with_context(|| format!("can't listen on {}", arguments.listen))?, app, &engine).await
}

async fn open(url: &str) -> anyhow::Result<(Engine, Router)> {
    if Kind::of(url)? != Kind::Sql {
        return api::leased(onceward_stores::open(url).await?);
    }
    match SqlStore::open(url).await? {
        SqlStore::Sqlite(store) => api::transactional(store.database(store.pool()), store).await,
        SqlStore::Postgres(store) => api::transactional(store.database(store.pool()), store).await,
        SqlStore::Mysql(store) => api::transactional(store.database(store.pool()), store).await,
    }
}

/// Serves until SIGTERM or Ctrl-C, and then finishes and records what is in flight.
async fn serve(listener: TcpListener, app: Router, engine: &Engine) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!(
        "listening on http://{}, with keys in {}",
        listener.local_addr()?,
        engine.store().location()
    );

    let (stop, stopped) = oneshot::channel();
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let server = axum::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    let deadline = Instant::now() + DRAIN;
    _ = stop.send(());
    tracing::info!("draining");
    _ = timeout_at(deadline, server).await;
    // A request whose client has left has no connection, and is still running.
    engine.drain(deadline - Instant::now()).await;
    Ok(())
}
