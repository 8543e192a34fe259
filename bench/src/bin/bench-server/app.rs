//! The service under test. The peer's server includes this file too.

use std::sync::atomic::{AtomicU64, Ordering};

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};

static EXECUTIONS: AtomicU64 = AtomicU64::new(0);

/// Counts one execution, and gives its receipt.
pub(crate) fn execute() -> Value {
    EXECUTIONS.fetch_add(1, Ordering::Relaxed);
    json!({ "id": uuid::Uuid::new_v4() })
}

pub(crate) async fn count() -> String {
    EXECUTIONS.load(Ordering::Relaxed).to_string()
}

/// `POST /pay` parses its body, and `POST /upload` only takes it, so that any body can be sent.
pub(crate) fn routes() -> Router {
    let pay = async |Json(_): Json<Value>| (StatusCode::CREATED, Json(execute()));
    let upload = async |_: axum::body::Bytes| (StatusCode::CREATED, Json(execute()));
    Router::new().route("/pay", post(pay)).route("/upload", post(upload).layer(DefaultBodyLimit::disable()))
}

pub(crate) async fn serve(routes: Router, port: u16) -> std::io::Result<()> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(([127, 0, 0, 1], port).into())?;
    let listener = socket.listen(4096)?.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, routes.route("/count", get(count))).await
}
