//! The service that the ledger test kills: `bank STORE_URL PORT`.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::post;
use onceward::{BoxError, Engine};
use onceward_e2e::Backend;
use onceward_http::{IdempotencyLayer, Tx};
use onceward_sql::{SqlDatabase, SqlStore};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let [_, url, port] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: bank STORE_URL PORT".into());
    };
    match SqlStore::open(url).await? {
        SqlStore::Sqlite(store) => serve(store, port.parse()?).await,
        SqlStore::Postgres(store) => serve(store, port.parse()?).await,
        SqlStore::Mysql(store) => serve(store, port.parse()?).await,
    }
}

async fn serve<S: Backend>(store: S, port: u16) -> Result<(), BoxError> {
    let layer = IdempotencyLayer::new(&Engine::new(store.clone()))?.transactional(store.with_pool(8));
    let app = axum::Router::new().route("/{number}/{from}/{to}/{cents}", post(transfer::<S>)).layer(layer);
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("listening");
    Ok(axum::serve(listener, app).await?)
}

/// Nothing here or in the schema stops a second run, and each run has an answer of its own.
async fn transfer<S: Backend>(
    Path((number, from, to, cents)): Path<(u32, u32, u32, i64)>,
    mut transaction: Tx<SqlDatabase<S>>,
) -> Result<String, (StatusCode, String)> {
    let receipt: u32 = rand::random();
    // Accounts are locked in one order, so that transfers do not deadlock.
    let mut changes = [(from, -cents), (to, cents)];
    changes.sort_unstable();
    let updates = changes
        .map(|(id, change)| format!("UPDATE accounts SET balance = balance + {change} WHERE id = {id}"));
    for statement in
        updates.into_iter().chain([format!("INSERT INTO transfers VALUES ({number}, {receipt})")])
    {
        let outcome = S::query(transaction.connection(), statement).await;
        outcome.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    }
    Ok(receipt.to_string())
}
