//! The variants that use a sqlx pool: the unbatched baseline, and handlers that write in a transaction.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use onceward::Engine;
use onceward_http::{IdempotencyLayer, Tx};
use onceward_sql::{MysqlStore, PostgresStore, SqlDatabase, SqlStore, SqliteStore};
use rand::random_range;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Mode, app};

const ACCOUNTS: i32 = 10_000;

struct Statements {
    tables: &'static str,
    begin: &'static str,
    claim: &'static str,
    complete: &'static str,
    pay: &'static str,
    book: &'static str,
}

const SQLITE: Statements = Statements {
    tables: "CREATE TABLE claims (id TEXT PRIMARY KEY, fingerprint BLOB, response BLOB); CREATE TABLE payments (id TEXT)",
    begin: "BEGIN IMMEDIATE",
    claim: "INSERT INTO claims (id, fingerprint) VALUES (?, ?) ON CONFLICT DO NOTHING",
    complete: "UPDATE claims SET response = ? WHERE id = ?",
    pay: "INSERT INTO payments (id) VALUES (?)",
    book: "UPDATE accounts SET balance = balance + ? WHERE id = ?",
};
const POSTGRES: Statements = Statements {
    tables: "CREATE TABLE claims (id text PRIMARY KEY, fingerprint bytea, response bytea); CREATE TABLE payments (id text PRIMARY KEY)",
    begin: "BEGIN",
    claim: "INSERT INTO claims (id, fingerprint) VALUES ($1, $2) ON CONFLICT DO NOTHING",
    complete: "UPDATE claims SET response = $1 WHERE id = $2",
    pay: "INSERT INTO payments (id) VALUES ($1)",
    book: "UPDATE accounts SET balance = balance + $1 WHERE id = $2",
};
const MYSQL: Statements = Statements {
    tables: "CREATE TABLE claims (id VARBINARY(255) PRIMARY KEY, fingerprint BINARY(32), response BLOB); \
             CREATE TABLE payments (id VARBINARY(64) PRIMARY KEY)",
    begin: "BEGIN",
    claim: "INSERT IGNORE INTO claims (id, fingerprint) VALUES (?, ?)",
    ..SQLITE
};

/// A macro, since code that is generic over sqlx's databases needs more bounds than it has lines.
macro_rules! routes {
    ($store:ident: $kind:ty, $connection:ty, $sql:ident, $mode:ident) => {{
        let pool = $store.pool();
        sqlx::raw_sql($sql.tables).execute(&pool).await.map_err(anyhow::Error::from)?;
        sqlx::raw_sql(accounts()).execute(&pool).await.map_err(anyhow::Error::from)?;
        async fn work(
            db: &mut $connection,
            transfers: bool,
        ) -> Result<(StatusCode, Json<Value>), StatusCode> {
            let receipt = app::execute();
            if transfers {
                // Rows that are locked in the order of their ids can't deadlock.
                let half = ACCOUNTS / 2;
                for (amount, account) in [(-1, random_range(0..half)), (1, random_range(half..ACCOUNTS))] {
                    sqlx::query($sql.book)
                        .bind(amount)
                        .bind(account)
                        .execute(&mut *db)
                        .await
                        .map_err(failed)?;
                }
            }
            sqlx::query($sql.pay).bind(receipt["id"].as_str()).execute(db).await.map_err(failed)?;
            Ok((StatusCode::CREATED, Json(receipt)))
        }
        let transfers = matches!($mode, Mode::Transfer | Mode::TransferAlone);
        match $mode {
            Mode::Baseline => app::routes().layer(from_fn(move |request: Request, next: Next| {
                let pool = pool.clone();
                async move {
                    let (head, body) = request.into_parts();
                    let key = head
                        .headers
                        .get("idempotency-key")
                        .and_then(|key| key.to_str().ok())
                        .unwrap_or_default()
                        .to_owned();
                    let body = to_bytes(body, usize::MAX).await.map_err(failed)?;
                    let claim = sqlx::query($sql.claim).bind(&key).bind(Sha256::digest(&body).to_vec());
                    if claim.execute(&pool).await.map_err(failed)?.rows_affected() == 0 {
                        return Err(StatusCode::CONFLICT);
                    }
                    let (head, body) = next.run(Request::from_parts(head, body.into())).await.into_parts();
                    let body = to_bytes(body, usize::MAX).await.map_err(failed)?;
                    sqlx::query($sql.complete)
                        .bind(&body[..])
                        .bind(&key)
                        .execute(&pool)
                        .await
                        .map_err(failed)?;
                    Ok(Response::from_parts(head, Body::from(body)))
                }
            })),
            Mode::InsertAlone | Mode::TransferAlone => Router::new().route(
                "/pay",
                post(async move |Json(_): Json<Value>| {
                    // SQLite's writers queue as the layer's do, since its own waiting sleeps.
                    static TURNS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
                    let _turn = if $sql.begin == SQLITE.begin { Some(TURNS.lock().await) } else { None };
                    let mut transaction = pool.begin_with($sql.begin).await.map_err(failed)?;
                    let response = work(&mut transaction, transfers).await?;
                    transaction.commit().await.map(|()| response).map_err(failed)
                }),
            ),
            _ => {
                let pay = async move |mut transaction: Tx<SqlDatabase<$kind>>, Json(_): Json<Value>| {
                    work(transaction.connection(), transfers).await
                };
                let layer =
                    IdempotencyLayer::new(&Engine::new($store.clone()))?.transactional($store.database(pool));
                Router::new().route("/pay", post(pay)).layer(layer)
            }
        }
    }};
}

pub(crate) async fn routes(url: &str, mode: Mode) -> anyhow::Result<Router> {
    Ok(match SqlStore::open(url).await? {
        SqlStore::Sqlite(store) => routes!(store: SqliteStore, sqlx::SqliteConnection, SQLITE, mode),
        SqlStore::Postgres(store) => routes!(store: PostgresStore, sqlx::PgConnection, POSTGRES, mode),
        SqlStore::Mysql(store) => routes!(store: MysqlStore, sqlx::MySqlConnection, MYSQL, mode),
    })
}

fn accounts() -> sqlx::AssertSqlSafe<String> {
    let rows: Vec<_> = (0..ACCOUNTS).map(|id| format!("({id}, 0)")).collect();
    let table = "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance BIGINT NOT NULL)";
    sqlx::AssertSqlSafe(format!("{table}; INSERT INTO accounts VALUES {}", rows.join(",")))
}

fn failed(error: impl std::fmt::Display) -> StatusCode {
    eprintln!("{error}");
    StatusCode::INTERNAL_SERVER_ERROR
}
