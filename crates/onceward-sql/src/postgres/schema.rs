//! Makes and upgrades the schema on PostgreSQL.

use onceward::store::{StoreError, StoreErrorKind};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::failure;
use crate::Table;
use crate::held::may_not_migrate;
use crate::table::Schema;

/// The advisory lock that migrations share: "once" and "ward" in ASCII. A pair can't collide with a record's lock.
const MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(1869505381, 2002874980)";

pub(crate) fn schema(table: &Table) -> Schema {
    let migrations = [include_str!("v1.sql")].map(|step| {
        step.replace("{table}", &table.quoted('"', ""))
            .replace("{apply}", &table.quoted('"', "_apply"))
            .replace("{write}", &table.quoted('"', "_write"))
            .replace("{name}", &table.name)
    });
    Schema { versions: table.quoted('"', "_schema"), migrations: migrations.into() }
}

pub(super) async fn migrate(connection: &mut PgConnection, table: &Table) -> Result<(), StoreError> {
    let schema = schema(table);
    if schema.upgrade(version(connection, &schema).await?)?.is_none() {
        return Ok(());
    }
    // Concurrent `CREATE TABLE IF NOT EXISTS` statements can fail, and a snapshot from before the lock would be stale.
    let mut transaction =
        connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await.map_err(failure)?;
    transaction.execute(MIGRATION_LOCK).await.map_err(failure)?;
    if let Some(script) = schema.upgrade(version(&mut transaction, &schema).await?)? {
        transaction.execute(AssertSqlSafe(script)).await.map_err(|error| match failure(error) {
            error if error.kind() == StoreErrorKind::Setup => may_not_migrate(error),
            error => error,
        })?;
    }
    transaction.commit().await.map_err(failure)
}

async fn version(connection: &mut PgConnection, schema: &Schema) -> Result<i64, StoreError> {
    let exists = sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(&schema.versions);
    if !exists.fetch_one(&mut *connection).await.map_err(failure)? {
        return Ok(0);
    }
    sqlx::query_scalar(AssertSqlSafe(schema.version_query())).fetch_one(connection).await.map_err(failure)
}
