//! The routes, in one mode for SQL stores and in another for the rest.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use onceward::store::Store;
use onceward::{Engine, Policy};
use onceward_http::{Code, IdempotencyLayer, Tx};
use onceward_sql::SqlDatabase;
use serde_json::{Value, json};

use crate::payment::Payment;
use crate::table::PaymentsTable;

/// A payment's row and its key's record are one commit, so not even a crash parts them.
pub(crate) async fn transactional<S: PaymentsTable>(
    database: SqlDatabase<S>,
    store: S,
) -> anyhow::Result<(Engine, Router)> {
    // Of two instances that make the table at once, PostgreSQL fails one, which then finds it there.
    if S::create(database.pool()).await.is_err() {
        S::create(database.pool()).await?;
    }
    let (engine, layer) = guard(store)?;
    let payments = post(create_in_table::<S>).route_layer(layer.transactional(database));
    Ok((engine.clone(), router(engine, payments)))
}

/// With no SQL database, a payment's effect is its line in the log, and a lease guards that.
pub(crate) fn leased(store: impl Store) -> anyhow::Result<(Engine, Router)> {
    let (engine, layer) = guard(store)?;
    Ok((engine.clone(), router(engine, post(create_in_log).route_layer(layer))))
}

fn guard(store: impl Store) -> anyhow::Result<(Engine, IdempotencyLayer)> {
    let engine = Engine::builder(store).namespace("payments").build()?;
    let policy = Policy::new()
        .status(Code::RequestMismatch, 409)
        .status(Code::InProgress, 425)
        .limits_request(64 << 10);
    let layer = IdempotencyLayer::builder(&engine).policy(policy).build()?;
    Ok((engine, layer))
}

fn router(engine: Engine, payments: MethodRouter<Engine>) -> Router {
    Router::new()
        .route("/api/payments", payments)
        .route("/health", get(health))
        .route("/info", get(info))
        .with_state(engine)
}

async fn create_in_table<S: PaymentsTable>(
    mut transaction: Tx<SqlDatabase<S>>,
    body: Bytes,
) -> Result<(StatusCode, Json<Payment>), Refused> {
    let payment = Payment::from_request(&body)?;
    S::insert(transaction.connection(), &payment).await?;
    Ok((StatusCode::CREATED, Json(payment)))
}

async fn create_in_log(body: Bytes) -> Result<(StatusCode, Json<Payment>), Refused> {
    let payment = Payment::from_request(&body)?;
    tracing::info!(id = payment.payment_id, sum = %payment.sum.value, currency = payment.currency.value, "payment made");
    Ok((StatusCode::CREATED, Json(payment)))
}

async fn health(State(engine): State<Engine>) -> (StatusCode, Json<Value>) {
    match engine.admin().health().await {
        Ok(()) => (StatusCode::OK, Json(json!({ "status": "up" }))),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "down" }))),
    }
}

async fn info(State(engine): State<Engine>) -> Json<Value> {
    let location = engine.store().location();
    // Anyone may ask, so it names the kind of store and not its address.
    let kind = location.split(':').next();
    Json(json!({ "name": env!("CARGO_PKG_NAME"), "version": env!("CARGO_PKG_VERSION"), "store": kind }))
}

/// An answer after which a retry runs: a 4xx, or any failure that rolls the transaction back.
struct Refused(StatusCode, String);

impl From<serde_json::Error> for Refused {
    fn from(error: serde_json::Error) -> Self {
        Self(StatusCode::BAD_REQUEST, format!("the body is not a payment: {error}"))
    }
}

impl From<sqlx::Error> for Refused {
    fn from(error: sqlx::Error) -> Self {
        tracing::error!(%error, "a payment could not be saved");
        Self(StatusCode::SERVICE_UNAVAILABLE, "the payment was not made; retry with the same key".into())
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let Self(status, detail) = self;
        let problem =
            json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
        (status, [(CONTENT_TYPE, "application/problem+json")], Json(problem)).into_response()
    }
}
