//! Scans and sweeps.

use onceward::Timestamp;
use onceward::store::{Page, Record, RecordId, Scan, StoreError};
use tokio_postgres::SimpleQueryRow;

use super::error::mismatched_reply;
use super::pool::ConnectionPool;
use crate::common::row::{self, COLUMNS, LISTED_COLUMNS, ScanRange};

/// The server's time in milliseconds. `now()` would stand still in a transaction.
pub(super) const NOW: &str = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint";

/// Starts a script of several statements, which is one transaction, so that none of this outlives it. A sweep that a
/// failover loses is made again, so it waits for no standby.
const PREAMBLE: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '30s';
    SET LOCAL lock_timeout = '1s'; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off; SET LOCAL synchronous_commit = local;";

pub(super) async fn scan(pool: &ConnectionPool, table: &str, scan: &Scan) -> Result<Page, StoreError> {
    let range = ScanRange::of(scan);
    let source = if scan.lapsed_only {
        // OFFSET keeps the planner from walking all ids for the sake of their order.
        format!("(SELECT {COLUMNS} FROM {table} WHERE result IS NULL AND lease_until <= {NOW} OFFSET 0) r")
    } else {
        table.into()
    };
    let (after, last, limit) = (hex::encode(&range.after), hex::encode(&range.last), range.limit);
    let script = format!(
        "{PREAMBLE} SELECT encode(id, 'hex'), encode(owner, 'hex'), encode(head, 'hex'), encode(result, 'hex'), \
         lease_until, expires_at, {NOW} FROM (SELECT {LISTED_COLUMNS} FROM {source} WHERE expires_at > {NOW} \
         AND length(id) = 32 AND id > decode('{after}', 'hex') AND id <= decode('{last}', 'hex') \
         ORDER BY id LIMIT {limit}) AS page ({COLUMNS}) ORDER BY id"
    );
    let rows = pool.fetch(&script).await?;
    Ok(range.page(rows.iter().map(record).collect::<Result<_, _>>()?))
}

pub(super) async fn sweep(pool: &ConnectionPool, table: &str, limit: usize) -> Result<usize, StoreError> {
    let limit = limit.min(i32::MAX as usize);
    let [done, open] = ["NOT NULL", "NULL"].map(|state| {
        format!(
            "SELECT ctid FROM {table} WHERE result IS {state} AND expires_at <= {NOW} \
             ORDER BY expires_at LIMIT {limit} FOR UPDATE SKIP LOCKED"
        )
    });
    let script = format!(
        "{PREAMBLE} WITH done AS ({done}), open AS ({open}), gone AS (DELETE FROM {table} \
         WHERE ctid = ANY (ARRAY(TABLE open UNION ALL TABLE done LIMIT {limit})) RETURNING 1) \
         SELECT count(*) FROM gone"
    );
    let rows = pool.fetch(&script).await?;
    rows.first().and_then(|row| text(row, 0)?.parse().ok()).ok_or_else(mismatched_reply)
}

fn record(found: &SimpleQueryRow) -> Result<(RecordId, Record), StoreError> {
    let bytes = |index| hex::decode(text(found, index)?).ok();
    let number = |index| text(found, index)?.parse::<i64>().ok();
    let read = || Some(((bytes(0)?, bytes(1)?, bytes(2)?, bytes(3), number(4)?, number(5)?), number(6)?));
    let (row, now) = read().ok_or_else(mismatched_reply)?;
    row::record(row, Timestamp(now))
}

fn text(row: &SimpleQueryRow, index: usize) -> Option<&str> {
    row.try_get(index).ok().flatten()
}
