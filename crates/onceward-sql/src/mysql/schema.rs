//! Makes and upgrades the schema on MySQL.

use onceward::store::StoreError;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row};

use super::error::{DUPLICATE_KEY, NO_SUCH_TABLE, TABLE_DENIED, error_number, failure};
use crate::common::server::migration_failure;
use crate::common::table::{Schema, Table};

pub(crate) fn schema(table: &Table) -> Schema {
    let migrations =
        [include_str!("v1.sql")].map(|migration| migration.replace("{table}", &table.quoted('`', "")));
    Schema { versions: table.quoted('`', "_schema"), migrations: migrations.into() }
}

/// It takes no named lock, which would apply on only one node of a cluster. Instances that start together run the same
/// harmless script, and one that loses the race for the version's row looks again. The caller bounds the time.
pub(super) async fn prepare(
    connection: &mut MySqlConnection,
    table: &Table,
    volatile: bool,
) -> Result<(), StoreError> {
    let schema = schema(table);
    while let Some(script) = schema.upgrade(version(connection, &schema).await?)? {
        match connection.execute(AssertSqlSafe(script)).await {
            Ok(_) => break,
            Err(error) if error_number(&error) == Some(DUPLICATE_KEY) => {}
            Err(error) => return Err(migration_failure(failure(error))),
        }
    }
    if volatile { Ok(()) } else { check(connection, table).await }
}

/// Fails unless the table is still there, with an engine that keeps what it commits, and a schema that is not newer.
pub(super) async fn check(connection: &mut MySqlConnection, table: &Table) -> Result<(), StoreError> {
    let database = table.schema.as_ref().map_or("DATABASE()".into(), |name| format!("'{name}'"));
    let query = format!(
        "SELECT ENGINE FROM information_schema.TABLES WHERE TABLE_SCHEMA = {database} AND TABLE_NAME = '{}'",
        table.name
    );
    let rows = connection.fetch_all(AssertSqlSafe(query)).await.map_err(failure)?;
    let engine = rows.first().map(|row| row.try_get_unchecked::<Option<&str>, _>(0)).transpose();
    let name = table.quoted('`', "");
    match engine.map_err(failure)?.flatten() {
        Some("InnoDB") => {}
        Some(engine) => {
            return Err(StoreError::setup(format!(
                "the table {name} has the engine {engine}, and only InnoDB is known to keep its records: \
                 run ALTER TABLE {name} ENGINE = InnoDB"
            )));
        }
        None => {
            return Err(StoreError::setup(format!(
                "the table {name} is gone, or this role may not see it: restore it or the grant, or apply the output \
                 of `onceward migrate --print` to go on without its records"
            )));
        }
    }
    let schema = schema(table);
    schema.upgrade(version(connection, &schema).await?).map(drop)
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
