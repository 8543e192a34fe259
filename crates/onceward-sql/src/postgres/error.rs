//! Converts the errors of both drivers into what they mean for a write.

use std::error::Error as _;
use std::io;

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::postgres::{PgDatabaseError, PgSeverity};
use tokio_postgres::error::Severity;

use crate::common::error::not_applied;
use crate::common::server::driver_failure;

/// An error on one of the store's own connections.
pub(super) fn failure(error: tokio_postgres::Error) -> StoreError {
    let converted = match (error.as_db_error(), error.source()) {
        (Some(db), _) => {
            refusal(db.code().code(), db.message(), db.parsed_severity() == Some(Severity::Error))
        }
        (None, Some(cause)) => StoreError::uncertain(format!("PostgreSQL: {error}: {cause}")),
        (None, None) => StoreError::uncertain(format!("PostgreSQL: {error}")),
    };
    converted.with_source(error)
}

/// An error in making such a connection, which has carried no write.
pub(super) fn connect_failure(error: tokio_postgres::Error) -> StoreError {
    let is_setup = match error.source() {
        _ if error.as_db_error().is_some() => false,
        Some(cause) => cause
            .downcast_ref::<io::Error>()
            .is_none_or(|cause| cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())),
        None => false,
    };
    match failure(error) {
        error if is_setup || error.kind() == StoreErrorKind::Setup => error.with_kind(StoreErrorKind::Setup),
        error => not_applied(error),
    }
}

/// An error on a connection of the application's.
pub(super) fn sqlx_failure(error: sqlx::Error) -> StoreError {
    match error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>()) {
        Some(db) => refusal(db.code(), db.message(), db.severity() == PgSeverity::Error).with_source(error),
        None => driver_failure("PostgreSQL", error),
    }
}

/// A reply that does not fit what was sent, and so says nothing of what was written.
pub(super) fn mismatched_reply() -> StoreError {
    StoreError::uncertain(
        "PostgreSQL: the reply is not that of the statement that was sent; behind a pooler that does not track \
         prepared statements, give your pool statement-cache-capacity=0",
    )
}

fn refusal(code: &str, message: &str, session_goes_on: bool) -> StoreError {
    let kind = match code.get(..2) {
        _ if matches!(code, "40001" | "40P01") => StoreErrorKind::Restart,
        // Login, database, schema, and privileges or missing objects.
        Some("28" | "3D" | "3F" | "42") => StoreErrorKind::Setup,
        // A session can be ended, or a pooler can lose its server, after the commit.
        Some("08" | "40") => StoreErrorKind::Uncertain,
        _ if !session_goes_on => StoreErrorKind::Uncertain,
        _ => StoreErrorKind::NotApplied,
    };
    StoreError::new(kind, format!("PostgreSQL: {message} ({code})"))
}
