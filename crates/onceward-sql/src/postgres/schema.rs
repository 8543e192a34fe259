//! Makes and upgrades the schema on PostgreSQL.

use onceward::store::StoreError;
use tokio_postgres::types::FromSqlOwned;

use super::error::{failure, mismatched_reply};
use super::session::Session;
use crate::common::server::migration_failure;
use crate::common::table::{Schema, Table};

/// The advisory lock that migrations share: "once" and "ward" in ASCII. A pair can't collide with a record's lock.
const MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(1869505381, 2002874980)";

pub(crate) fn schema(table: &Table) -> Schema {
    let migrations = [include_str!("v1.sql"), include_str!("v2.sql")].map(|migration| {
        migration
            .replace("{table}", &table.quoted('"', ""))
            .replace("{apply}", &table.quoted('"', "_apply"))
            .replace("{write}", &table.quoted('"', "_write"))
            .replace("{batch}", &table.quoted('"', "_batch"))
            .replace("{name}", &table.name)
    });
    Schema { versions: table.quoted('"', "_schema"), migrations: migrations.into() }
}

/// After an error the connection may be in a transaction, and must be closed.
pub(super) async fn migrate(session: &Session, table: &Table) -> Result<(), StoreError> {
    let schema = schema(table);
    if schema.upgrade(version(session, &schema).await?)?.is_none() {
        return Ok(());
    }
    // Concurrent `CREATE TABLE IF NOT EXISTS` statements can fail, and a snapshot from before the lock would be stale.
    session.run(&format!("BEGIN ISOLATION LEVEL READ COMMITTED; {MIGRATION_LOCK}")).await?;
    if let Some(script) = schema.upgrade(version(session, &schema).await?)? {
        session.run(&script).await.map_err(migration_failure)?;
    }
    session.run("COMMIT").await.map(drop)
}

async fn version(session: &Session, schema: &Schema) -> Result<i64, StoreError> {
    if !value::<bool>(session, &format!("SELECT to_regclass('{}') IS NOT NULL", schema.versions)).await? {
        return Ok(0);
    }
    value(session, &schema.version_query()).await
}

async fn value<T: FromSqlOwned>(session: &Session, query: &str) -> Result<T, StoreError> {
    session.query(query, &[]).await?.first().ok_or_else(mismatched_reply)?.try_get(0).map_err(failure)
}
