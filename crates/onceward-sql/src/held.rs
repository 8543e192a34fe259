//! What the stores with a server share.

use std::sync::Arc;

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

/// A statement that is cheap to clone.
pub(crate) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(text)).into_sql_str()
}

/// A failure that is not the server's own word.
pub(crate) fn driver_failure(server: &str, error: sqlx::Error) -> StoreError {
    use sqlx::Error::*;
    let kind = match error {
        ColumnDecode { .. } => return crate::row::malformed(error),
        Configuration(_) | Tls(_) => StoreErrorKind::Setup,
        _ => StoreErrorKind::Uncertain,
    };
    StoreError::new(kind, format!("{server}: {error}"))
}

/// The error of a migration that the role may not run.
pub(crate) fn may_not_migrate(error: StoreError) -> StoreError {
    StoreError::setup(format!(
        "its schema is missing or out of date, and this role can't make it ({error}): \
         have the database's owner apply the output of `onceward migrate --print`"
    ))
}
