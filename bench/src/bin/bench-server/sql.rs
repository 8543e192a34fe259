//! The variants that use a sqlx pool: the unbatched baseline, and a handler that writes a row.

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
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Mode, app};

struct Statements {
    tables: &'static str,
    claim: &'static str,
    complete: &'static str,
    pay: &'static str,
}

const SQLITE: Statements = Statements {
    tables: "CREATE TABLE claims (id TEXT PRIMARY KEY, fingerprint BLOB, response BLOB); CREATE TABLE payments (id TEXT)",
    claim: "INSERT INTO claims (id, fingerprint) VALUES (?, ?) ON CONFLICT DO NOTHING",
    complete: "UPDATE claims SET response = ? WHERE id = ?",
    pay: "INSERT INTO payments (id) VALUES (?)",
};
const POSTGRES: Statements = Statements {
    tables: "CREATE TABLE claims (id text PRIMARY KEY, fingerprint bytea, response bytea); CREATE TABLE payments (id text PRIMARY KEY)",
    claim: "INSERT INTO claims (id, fingerprint) VALUES ($1, $2) ON CONFLICT DO NOTHING",
    complete: "UPDATE claims SET response = $1 WHERE id = $2",
    pay: "INSERT INTO payments (id) VALUES ($1)",
};
const MYSQL: Statements = Statements {
    tables: "CREATE TABLE claims (id VARBINARY(255) PRIMARY KEY, fingerprint BINARY(32), response BLOB); \
             CREATE TABLE payments (id VARBINARY(64) PRIMARY KEY)",
    claim: "INSERT IGNORE INTO claims (id, fingerprint) VALUES (?, ?)",
    ..SQLITE
};

/// A macro, since code that is generic over sqlx's databases needs more bounds than it has lines.
macro_rules! routes {
    ($store:ident: $kind:ty, $sql:ident, $mode:ident) => {{
        let pool = $store.pool();
        sqlx::raw_sql($sql.tables).execute(&pool).await.map_err(anyhow::Error::from)?;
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
            Mode::Transaction => Router::new().route(
                "/pay",
                post(async move |Json(_): Json<Value>| {
                    let (mut transaction, receipt) = (pool.begin().await.map_err(failed)?, app::execute());
                    sqlx::query($sql.pay)
                        .bind(receipt["id"].as_str())
                        .execute(&mut *transaction)
                        .await
                        .map_err(failed)?;
                    transaction.commit().await.map_err(failed)?;
                    Ok::<_, StatusCode>((StatusCode::CREATED, Json(receipt)))
                }),
            ),
            _ => {
                let pay = async |mut transaction: Tx<SqlDatabase<$kind>>, Json(_): Json<Value>| {
                    let receipt = app::execute();
                    sqlx::query($sql.pay)
                        .bind(receipt["id"].as_str())
                        .execute(transaction.connection())
                        .await
                        .map_err(failed)?;
                    Ok::<_, StatusCode>((StatusCode::CREATED, Json(receipt)))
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
        SqlStore::Sqlite(store) => routes!(store: SqliteStore, SQLITE, mode),
        SqlStore::Postgres(store) => routes!(store: PostgresStore, POSTGRES, mode),
        SqlStore::Mysql(store) => routes!(store: MysqlStore, MYSQL, mode),
    })
}

fn failed(error: impl std::fmt::Display) -> StatusCode {
    eprintln!("{error}");
    StatusCode::INTERNAL_SERVER_ERROR
}
