//! Reads the server's settings, and reports whether records survive a crash and a failover.

use onceward::store::{Durability, StoreError};
use tokio_postgres::Row;

use super::error::{failure, mismatched_reply};
use super::pool::ConnectionPool;

/// The settings that decide what a crash or a failover loses.
pub(super) struct Server {
    /// Whether the table is logged, if it is there.
    logged: Option<bool>,
    version: String,
    fsync: bool,
    commit: String,
    /// Whether `synchronous_standby_names` is set.
    waits: bool,
    is_standby: bool,
    /// Those that are connected, and those that have a slot and are away.
    standbys: i64,
    /// How many of them no commit ever waits for. Only a role with `pg_read_all_stats` is told.
    asynchronous: i64,
}

impl Server {
    pub(super) async fn read(pool: &ConnectionPool, table: &str) -> Result<Self, StoreError> {
        // A logical slot feeds a subscriber, and a backup is no standby either.
        let query = format!(
            "SELECT (SELECT relpersistence = 'p' FROM pg_class WHERE oid = to_regclass('{table}')), \
             current_setting('server_version'), current_setting('fsync') = 'on', \
             current_setting('synchronous_commit'), current_setting('synchronous_standby_names') <> '', \
             pg_is_in_recovery(), \
             count(*) + (SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical' AND NOT active), \
             count(*) FILTER (WHERE sync_state = 'async') \
             FROM pg_stat_replication r WHERE application_name <> 'pg_basebackup' AND NOT EXISTS \
             (SELECT FROM pg_replication_slots WHERE active_pid = r.pid AND slot_type = 'logical')"
        );
        let pooled = pool.acquire().await?;
        let rows = pooled.session().query(&query, &[]).await;
        Self::from_row(pooled.finish(rows)?.first().ok_or_else(mismatched_reply)?).map_err(failure)
    }

    fn from_row(row: &Row) -> Result<Self, tokio_postgres::Error> {
        Ok(Self {
            logged: row.try_get(0)?,
            version: row.try_get(1)?,
            fsync: row.try_get(2)?,
            commit: row.try_get(3)?,
            waits: row.try_get(4)?,
            is_standby: row.try_get(5)?,
            standbys: row.try_get(6)?,
            asynchronous: row.try_get(7)?,
        })
    }

    pub(super) fn durability(&self) -> Durability {
        let Self { version, commit, .. } = self;
        let fsync = if self.fsync { "on" } else { "off" };
        let mut detail = format!("PostgreSQL {version} with fsync={fsync} and synchronous_commit={commit}");
        if commit == "off" {
            detail += ", which the leased mode turns on for its own commits; a crash or a failover can undo a \
                       transaction of yours together with its record";
        }
        let (survives_failover, failover) = self.failover();
        let crash = [
            (!self.fsync, "a crash of its machine can lose any record"),
            (self.logged == Some(false), "the table is unlogged, so a crash or a failover empties it"),
        ];
        let losses: Vec<_> =
            crash.into_iter().filter_map(|(applies, loss)| applies.then_some(loss)).collect();
        let durable = survives_failover && losses.is_empty();
        Durability { durable, detail: [&[detail.as_str()], &losses[..], &[failover]].concat().join("; ") }
    }

    /// Whether a failover keeps every record, and why.
    fn failover(&self) -> (bool, &'static str) {
        if self.is_standby {
            (false, "it is a read-only standby, which takes no keys and may lag behind its primary")
        } else if !self.waits && self.standbys == 0 {
            (true, "it shows no standby to fail over to")
        } else if !self.waits {
            (false, "its standbys are asynchronous, so a failover can lose the newest records")
        } else if self.commit == "local" {
            (
                false,
                "commits do not wait for the synchronous standby, so a failover can lose the newest records",
            )
        } else if self.asynchronous > 0 {
            (false, "it also has an asynchronous standby, and a failover to that can lose the newest records")
        } else if self.standbys > 1 {
            (
                true,
                "commits wait for a synchronous standby, and a failover must pick one that has confirmed them",
            )
        } else {
            (true, "commits wait for a synchronous standby")
        }
    }
}

/// Fails if the records are gone, or would be after a crash.
pub(super) async fn check_fitness(
    pool: &ConnectionPool,
    table: &str,
    volatile: bool,
) -> Result<(), StoreError> {
    let rows = pool
        .fetch(&format!("SELECT relpersistence FROM pg_class WHERE oid = to_regclass('{table}')"))
        .await?;
    match rows.first().map(|row| row.try_get(0)).transpose().map_err(failure)? {
        None => Err(StoreError::setup(format!(
            "the table {table} is gone: restore it, or apply the output of `onceward migrate --print` to start \
             with no records, so that earlier keys can run again"
        ))),
        Some(persistence) if persistence != Some("p") && !volatile => Err(StoreError::setup(format!(
            "the table {table} is unlogged, so a crash or a failover empties it: run `ALTER TABLE {table} SET LOGGED`, \
             or accept the loss with volatile=true in the URL"
        ))),
        Some(_) => Ok(()),
    }
}
