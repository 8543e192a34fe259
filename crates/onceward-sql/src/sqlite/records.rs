//! Reads and writes records on one connection.

use std::time::{Duration, Instant};

use onceward::store::{Action, Effect, Op, Page, Record, RecordId, Reply, StoreError};
use onceward::{Clock, Timestamp};
use rusqlite::{CachedStatement, Connection, OptionalExtension, Transaction, TransactionBehavior, params};

use super::file::{BUSY_TIMEOUT, failure, is_busy};
use super::reserve::{Reserve, WriteError};
use super::worker::IsCancelled;
use crate::common::batch::Batch;
use crate::common::row::{self, COLUMNS, LISTED_COLUMNS, Row, ScanRange};
use crate::common::table::Table;

/// How often a writer tries for the lock. SQLite's own waiting backs off to 100 ms, and starves beside a busy
/// process.
const LOCK_POLL: Duration = Duration::from_micros(500);

/// What a batch does with claims that would make a record.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NewKeys {
    Write,
    Refuse,
}

pub(super) struct Records {
    connection: Connection,
    table: String,
    select: String,
    insert: String,
    update: String,
    delete: String,
    sweep: [String; 2],
    lapsed_source: String,
}

impl Records {
    pub(super) fn new(connection: Connection, table: &Table) -> Result<Self, StoreError> {
        let (name, open) = (table.quoted('"', ""), table.quoted('"', "_open"));
        let records = Self {
            connection,
            select: format!("SELECT {COLUMNS}, rowid FROM {name} WHERE id = ?"),
            insert: format!("INSERT INTO {name} ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)"),
            update: format!(
                "UPDATE {name} SET owner = ?2, head = ?3, result = ?4, lease_until = ?5, expires_at = ?6 \
                 WHERE rowid = ?1"
            ),
            delete: format!("DELETE FROM {name} WHERE rowid = ?"),
            sweep: ["NOT NULL", "NULL"].map(|state| {
                format!("SELECT rowid FROM {name} WHERE result IS {state} AND expires_at <= ?1 LIMIT ?2")
            }),
            lapsed_source: format!("{name} INDEXED BY {open} WHERE result IS NULL AND lease_until <= ?1 AND"),
            table: name,
        };
        // A table of this name with other columns is found now, and not at the first request.
        records.statement(&records.select)?;
        Ok(records)
    }

    /// The same for the connection that writes, which does its own waiting.
    pub(super) fn for_writing(connection: Connection, table: &Table) -> Result<Self, StoreError> {
        let records = Self::new(connection, table)?;
        records.connection.busy_timeout(Duration::ZERO).map_err(failure)?;
        Ok(records)
    }

    /// The replies, if no operation has anything to write.
    pub(super) fn replay(&self, ops: &[Op], now: Timestamp) -> Result<Option<Vec<Reply>>, StoreError> {
        let _snapshot = self.connection.unchecked_transaction().map_err(failure)?;
        let mut select = self.statement(&self.select)?;
        let mut batch = Batch::new(ops);
        for (at, op) in ops.iter().enumerate() {
            let stored = find(&mut select, &op.id, now)?.map(|(_, record)| record);
            if batch.evaluate(at, stored.as_ref(), now).is_some() {
                return Ok(None);
            }
        }
        Ok(Some(batch.finish()))
    }

    /// Applies a batch in one transaction.
    pub(super) fn apply(
        &self,
        ops: &[Op],
        new_keys: NewKeys,
        reserve: &Reserve,
        clock: &dyn Clock,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<Vec<Reply>, WriteError> {
        let transaction = self.lock(BUSY_TIMEOUT, is_cancelled)?;
        if is_cancelled() {
            return Err(StoreError::not_applied("the caller has gone").into());
        }
        let (now, bytes_before, mut has_new_keys) = (clock.now(), self.database_bytes()?, false);
        let (mut select, mut insert) = (self.statement(&self.select)?, self.statement(&self.insert)?);
        let mut update = self.statement(&self.update)?;
        let mut batch = Batch::new(ops);
        for (at, op) in ops.iter().enumerate() {
            let (rowid, stored) = find(&mut select, &op.id, now)?.unzip();
            let Some(effect) = batch.evaluate(at, stored.as_ref(), now) else { continue };
            let (write, head) = match (effect, &stored) {
                (Effect::Amend(write), Some(stored)) if stored.head.len() >= write.head.len() => {
                    (write, &stored.head[..])
                }
                (Effect::Put(write) | Effect::Amend(write), _) => (write, &write.head[..]),
                (Effect::Delete, _) => {
                    self.statement(&self.delete)?.execute([rowid])?;
                    batch.answer(at, Reply::Applied);
                    continue;
                }
                (Effect::Show | Effect::Answer(_), _) => continue,
            };
            if matches!(op.action, Action::Claim(_)) {
                if new_keys == NewKeys::Refuse {
                    batch.answer(at, Reply::Full);
                    continue;
                }
                has_new_keys = true;
            }
            let (owner, result, lease_until) = (write.owner.0, write.result.as_deref(), now + write.lease);
            let expires_at = lease_until + write.keep;
            match rowid {
                Some(rowid) => {
                    update.execute(params![rowid, owner, head, result, lease_until.0, expires_at.0])
                }
                None => insert.execute(params![op.id.0, owner, head, result, lease_until.0, expires_at.0]),
            }?;
            batch.answer(at, Reply::Applied);
        }
        let bytes = self.database_bytes()?;
        if bytes > bytes_before {
            reserve.cover(bytes, has_new_keys)?;
        }
        transaction.commit()?;
        Ok(batch.finish())
    }

    /// Deletes expired rows. While another connection writes, it leaves them for the next sweep.
    pub(super) fn sweep(
        &self,
        limit: usize,
        now: Timestamp,
        is_cancelled: IsCancelled<'_>,
    ) -> Result<usize, WriteError> {
        /// Long enough to get between the batches of another process.
        const WAIT: Duration = Duration::from_millis(50);
        let transaction = match self.lock(WAIT, is_cancelled) {
            Err(error) if is_busy(&error) => return Ok(0),
            other => other?,
        };
        let mut deleted = 0;
        for expired in &self.sweep {
            let room = i64::try_from(limit - deleted).unwrap_or(i64::MAX);
            let mut delete =
                self.statement(&format!("DELETE FROM {} WHERE rowid IN ({expired})", self.table))?;
            deleted += delete.execute([now.0, room])?;
        }
        transaction.commit()?;
        Ok(deleted)
    }

    /// The size that the database has once its log is copied into it.
    pub(super) fn database_bytes(&self) -> Result<u64, StoreError> {
        let ask = |pragma| self.statement(pragma)?.query_row([], |row| row.get::<_, u32>(0)).map_err(failure);
        Ok(u64::from(ask("PRAGMA page_count")?) * u64::from(ask("PRAGMA page_size")?))
    }

    pub(super) fn scan(
        &self,
        range: &ScanRange,
        lapsed_only: bool,
        now: Timestamp,
    ) -> Result<Page, StoreError> {
        let source = if lapsed_only { self.lapsed_source.clone() } else { format!("{} WHERE", self.table) };
        let mut select = self.statement(&format!(
            "SELECT {LISTED_COLUMNS} FROM {source} expires_at > ?1 AND id > ?2 AND id <= ?3 \
             AND length(id) = 32 ORDER BY id LIMIT ?4"
        ))?;
        let rows = select
            .query_map(params![now.0, range.after, range.last, range.limit as i64], |row| decode(row, now))
            .map_err(failure)?;
        Ok(range.page(rows.map(|found| row::record(found.map_err(failure)?, now)).collect::<Result<_, _>>()?))
    }

    fn lock(&self, wait: Duration, is_cancelled: IsCancelled<'_>) -> rusqlite::Result<Transaction<'_>> {
        let started = Instant::now();
        loop {
            match Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate) {
                Err(error) if is_busy(&error) && started.elapsed() < wait && !is_cancelled() => {
                    std::thread::sleep(LOCK_POLL);
                }
                other => return other,
            }
        }
    }

    fn statement(&self, sql: &str) -> Result<CachedStatement<'_>, StoreError> {
        self.connection.prepare_cached(sql).map_err(failure)
    }
}

fn decode(found: &rusqlite::Row<'_>, now: Timestamp) -> rusqlite::Result<Row> {
    Row::try_from(found).or_else(|_| Ok(row::mistyped(found.get(0)?, now)))
}

/// The rowid and the record with this id, expired or not.
fn find(
    select: &mut CachedStatement<'_>,
    id: &RecordId,
    now: Timestamp,
) -> Result<Option<(i64, Record)>, StoreError> {
    let found = select.query_row([id.0], |row| Ok((row.get(6)?, decode(row, now)?))).optional();
    found.map_err(failure)?.map(|(rowid, found)| Ok((rowid, row::record(found, now)?.1))).transpose()
}
