//! Makes and upgrades the schema on MySQL.

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row};

use super::{NO_SUCH_TABLE, TABLE_DENIED, error_number, failure};
use crate::Table;
use crate::held::may_not_migrate;
use crate::table::Schema;
use crate::target::OPEN_TIMEOUT;

pub(crate) fn schema(table: &Table) -> Schema {
    let migrations = [include_str!("v1.sql")].map(|step| step.replace("{table}", &table.quoted('`', "")));
    Schema { versions: table.quoted('`', "_schema"), migrations: migrations.into() }
}

/// After an error the connection must be closed, which frees the lock.
pub(super) async fn migrate(connection: &mut MySqlConnection, table: &Table) -> Result<(), StoreError> {
    let schema = schema(table);
    if schema.upgrade(version(connection, &schema).await?)?.is_none() {
        return Ok(());
    }
    // The wait outlasts the timeout of the whole opening, so it never ends without the lock.
    let lock = format!("DO GET_LOCK('onceward migration', {})", 2 * OPEN_TIMEOUT.as_secs());
    connection.execute(AssertSqlSafe(lock)).await.map_err(failure)?;
    if let Some(script) = schema.upgrade(version(connection, &schema).await?)? {
        connection.execute(AssertSqlSafe(script)).await.map_err(|error| match failure(error) {
            error if error.kind() == StoreErrorKind::Setup => may_not_migrate(error),
            error => error,
        })?;
    }
    connection.execute("DO RELEASE_LOCK('onceward migration')").await.map(drop).map_err(failure)
}

async fn version(connection: &mut MySqlConnection, schema: &Schema) -> Result<i64, StoreError> {
    match connection.fetch_all(AssertSqlSafe(schema.version_query())).await {
        // A role with no right to a table is not told whether it exists.
        Err(error) if matches!(error_number(&error), Some(NO_SUCH_TABLE | TABLE_DENIED)) => Ok(0),
        rows => {
            rows.and_then(|rows| rows.first().map_or(Ok(0), |row| row.try_get_unchecked(0))).map_err(failure)
        }
    }
}
