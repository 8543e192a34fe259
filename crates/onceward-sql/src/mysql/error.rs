//! Converts MySQL's errors, by their numbers, into what they mean for a write.

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::mysql::MySqlDatabaseError;

use crate::common::server::driver_failure;

pub(super) const DUPLICATE_KEY: u16 = 1062;
pub(super) const TABLE_DENIED: u16 = 1142;
pub(super) const NO_SUCH_TABLE: u16 = 1146;
pub(super) const LOCK_WAIT_TIMEOUT: u16 = 1205;
pub(super) const DEADLOCK: u16 = 1213;
const TRANSACTION_GONE: u16 = 1305;

pub(super) fn error_number(error: &sqlx::Error) -> Option<u16> {
    Some(error.as_database_error()?.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

pub(super) fn failure(error: sqlx::Error) -> StoreError {
    let (Some(number), Some(refusal)) = (error_number(&error), error.as_database_error()) else {
        return match error {
            sqlx::Error::InvalidArgument(cause) => StoreError::not_applied(format!("MySQL: {cause}")),
            error => driver_failure("MySQL", error),
        };
    };
    let kind = match number {
        // MariaDB's snapshot conflict, a deadlock, and a savepoint that went with its transaction.
        1020 | DEADLOCK | TRANSACTION_GONE => StoreErrorKind::Restart,
        // Login, database, column, privilege, table.
        1044..=1046 | 1049 | 1054 | TABLE_DENIED | NO_SUCH_TABLE | 1698 => StoreErrorKind::Setup,
        // Full disk or table, and a lock wait.
        1021 | 1114 | LOCK_WAIT_TIMEOUT => StoreErrorKind::NotApplied,
        // The server, the transaction or InnoDB is read-only.
        1290 | 1792 | 1836 => StoreErrorKind::NotApplied,
        _ => StoreErrorKind::Uncertain,
    };
    StoreError::new(kind, format!("MySQL: {} ({number})", refusal.message())).with_source(error)
}

/// sqlx reports a certificate that was refused as an I/O error, though no retry will help.
pub(super) fn connect_failure(error: sqlx::Error) -> StoreError {
    match error {
        sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            StoreError::setup(format!(
                "MySQL: TLS failed ({error}): `ssl-ca` must name the server's CA, and the URL a host that is in its certificate"
            )).with_source(error)
        }
        error => failure(error),
    }
}
