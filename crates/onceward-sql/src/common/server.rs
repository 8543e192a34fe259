//! Limits and error conversions that the PostgreSQL and MySQL stores share.

use std::sync::Arc;
use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{FOREVER, StoreError, StoreErrorKind};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::batch::Batch;
use super::error::not_applied;

/// A connection that was idle for longer may have been closed, and is pinged before it carries a write.
pub(crate) const MAX_IDLE_WITHOUT_PING: Duration = Duration::from_millis(500);
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn millis(span: Duration) -> i64 {
    (Timestamp(0) + span.min(FOREVER)).0
}

/// A statement that is cheap to clone.
pub(crate) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(text)).into_sql_str()
}

/// Converts an error that comes from the driver or the network, and not from the server.
pub(crate) fn driver_failure(server: &str, error: sqlx::Error) -> StoreError {
    use sqlx::Error::*;
    let kind = match error {
        ColumnDecode { .. } => return super::row::malformed(error),
        Configuration(_) | Tls(_) => StoreErrorKind::Setup,
        _ => StoreErrorKind::Uncertain,
    };
    StoreError::new(kind, format!("{server}: {error}")).with_source(error)
}

/// Converts the error of a leased batch, which has no transaction to restart. Its earlier rounds may have written.
pub(crate) fn batch_failure(batch: &Batch<'_>, error: StoreError) -> StoreError {
    match error.kind() {
        _ if batch.has_written() => error.with_kind(StoreErrorKind::Uncertain),
        StoreErrorKind::Restart => not_applied(error),
        _ => error,
    }
}

/// Adds the remedy to the error of a migration that the role is not allowed to run.
pub(crate) fn migration_failure(error: StoreError) -> StoreError {
    if error.kind() != StoreErrorKind::Setup {
        return error;
    }
    StoreError::setup(format!(
        "its schema is missing or out of date, and this role can't make it ({error}): \
         have the database's owner apply the output of `onceward migrate --print`"
    ))
    .with_source(error)
}
