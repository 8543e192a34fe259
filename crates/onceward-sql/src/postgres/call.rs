//! Calls the function that applies a batch, through either driver.

use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Action, Op, Reply, StoreError, Write};
use sqlx::{PgConnection, Row as _, SqlStr};
use tokio_postgres::types::Type;

use super::error::{failure, mismatched_reply, sqlx_failure};
use super::housekeeping::NOW;
use super::session::{Argument, Session};
use crate::common::batch::Batch;
use crate::common::row::{self, COLUMNS, Row};
use crate::common::server::{millis, statement};
use crate::common::table::Table;

/// How often operations are tried whose record changed under them.
pub(super) const MAX_ROUNDS: usize = 8;

/// How long a row is awaited whose holder has not announced it: another batch in its commit, or a large inbox poll.
pub(super) const ROW_LOCK_TIMEOUT: Duration = Duration::from_millis(250);

/// The function's `mode` and `wait_ms`.
#[derive(Clone, Copy)]
pub(super) struct Mode(pub(super) &'static str, pub(super) Duration);

/// The statement for one table.
pub(super) struct Function {
    statement: SqlStr,
    /// Every row names the table, since a pooler can run another client's prepared statement in place of this one.
    table: String,
}

impl Function {
    pub(super) fn new(table: &Table) -> Self {
        let (function, table) = (table.quoted('"', "_batch"), table.quoted('"', ""));
        let statement = statement(format!(
            "SELECT *, '{table}'::text, date_part('epoch', pg_postmaster_start_time()) \
             FROM {function}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"
        ));
        Self { statement, table }
    }
}

/// An upsert, because an `UPDATE` would read the index, and at SERIALIZABLE conflict with the claims of its neighbours.
/// A transaction with no id is not the one that made the claim, and writes nothing. It names its table for the reason
/// that a batch does.
pub(super) fn completion(table: &Table) -> String {
    let table = table.quoted('"', "");
    format!(
        "INSERT INTO {table} AS r ({COLUMNS}) SELECT $1, $2, $3, $4, {NOW} + $5, {NOW} + $5 + $6 \
         WHERE pg_current_xact_id_if_assigned() IS NOT NULL \
         ON CONFLICT (id) DO UPDATE SET head = excluded.head, result = excluded.result, \
         lease_until = excluded.lease_until, expires_at = excluded.expires_at WHERE r.owner = excluded.owner \
         RETURNING '{table}'::text"
    )
}

/// The function's row for one operation.
pub(super) struct Answer {
    row: Row,
    written: bool,
    present: bool,
    blocked: bool,
    read_at: i64,
    table: String,
    pub(super) server_start: f64,
}

impl Answer {
    pub(super) fn size(&self) -> usize {
        self.row.2.len() + self.row.3.as_ref().map_or(0, Vec::len)
    }
}

/// Reads an [`Answer`] from a row of either driver. They have no trait in common.
macro_rules! read_answer {
    ($row:ident) => {
        Answer {
            row: (
                $row.try_get(0)?,
                $row.try_get(1)?,
                $row.try_get(2)?,
                $row.try_get(3)?,
                $row.try_get(4)?,
                $row.try_get(5)?,
            ),
            written: $row.try_get(6)?,
            present: $row.try_get(7)?,
            blocked: $row.try_get(8)?,
            read_at: $row.try_get(9)?,
            table: $row.try_get(10)?,
            server_start: $row.try_get(11)?,
        }
    };
}

/// One round trip for the pending operations of a batch, and the function's arguments for them.
pub(super) struct Round<'a> {
    function: &'a Function,
    pending: Vec<(usize, &'a Op)>,
    mode: &'static str,
    wait_ms: i32,
    kinds: Vec<i16>,
    locks: Vec<i64>,
    ids: Vec<&'a [u8]>,
    owners: Vec<Option<&'a [u8]>>,
    heads: Vec<Option<&'a [u8]>>,
    results: Vec<Option<&'a [u8]>>,
    leases: Vec<Option<i64>>,
    keeps: Vec<Option<i64>>,
    seen_owners: Vec<Option<&'a [u8]>>,
    seen_leases: Vec<Option<i64>>,
    seen_dones: Vec<Option<bool>>,
}

impl<'a> Round<'a> {
    /// Only in a round that is not the `first` does a claim replace an expired record.
    pub(super) fn new(
        function: &'a Function,
        batch: &Batch<'a>,
        Mode(mode, wait): Mode,
        first: bool,
    ) -> Self {
        fn column<'a, T>(pending: &[(usize, &'a Op)], value: impl Fn(&'a Op) -> T) -> Vec<T> {
            pending.iter().map(|(_, op)| value(op)).collect()
        }
        fn written<'a, T>(pending: &[(usize, &'a Op)], value: impl Fn(&'a Write) -> T) -> Vec<Option<T>> {
            column(pending, |op| op.action.write().map(&value))
        }
        let version = |op: &Op| match op.action {
            Action::TakeOver(version, _) => Some(version),
            _ => None,
        };
        let pending = batch.pending();
        Self {
            function,
            mode,
            // Zero would mean no limit.
            wait_ms: i32::try_from(wait.as_millis()).unwrap_or(i32::MAX).max(1),
            kinds: column(&pending, |op| match op.action {
                Action::Read => 0,
                Action::Claim(_) if first => 1,
                Action::Claim(_) => 2,
                Action::TakeOver(..) => 3,
                Action::Update(_) => 4,
                Action::Release(_) => 5,
            }),
            locks: column(&pending, |op| op.id.spread().cast_signed()),
            ids: column(&pending, |op| &op.id.0[..]),
            owners: written(&pending, |write| &write.owner.0[..]),
            heads: written(&pending, |write| &write.head[..]),
            results: column(&pending, |op| op.action.write().and_then(|write| write.result.as_deref())),
            leases: written(&pending, |write| millis(write.lease)),
            keeps: written(&pending, |write| millis(write.keep)),
            seen_owners: column(&pending, |op| match &op.action {
                Action::TakeOver(version, _) => Some(&version.owner.0[..]),
                Action::Release(owner) => Some(&owner.0[..]),
                _ => None,
            }),
            seen_leases: column(&pending, |op| version(op).map(|version| version.lease_until.0)),
            seen_dones: column(&pending, |op| version(op).map(|version| version.done)),
            pending,
        }
    }

    /// Sends it on a connection of the store's.
    pub(super) async fn send(&self, session: &Session) -> Result<Vec<Answer>, StoreError> {
        let arguments: [Argument<'_>; 13] = [
            (&self.mode, Type::TEXT),
            (&self.wait_ms, Type::INT4),
            (&self.kinds, Type::INT2_ARRAY),
            (&self.locks, Type::INT8_ARRAY),
            (&self.ids, Type::BYTEA_ARRAY),
            (&self.owners, Type::BYTEA_ARRAY),
            (&self.heads, Type::BYTEA_ARRAY),
            (&self.results, Type::BYTEA_ARRAY),
            (&self.leases, Type::INT8_ARRAY),
            (&self.keeps, Type::INT8_ARRAY),
            (&self.seen_owners, Type::BYTEA_ARRAY),
            (&self.seen_leases, Type::INT8_ARRAY),
            (&self.seen_dones, Type::BOOL_ARRAY),
        ];
        let rows = session.query(self.function.statement.as_str(), &arguments).await?;
        let answers = rows.iter().map(|row| Ok(read_answer!(row)));
        answers.collect::<Result<_, _>>().map_err(failure)
    }

    /// Sends it in a transaction on a connection of the application's.
    pub(super) async fn send_in(&self, connection: &mut PgConnection) -> Result<Vec<Answer>, StoreError> {
        let query = sqlx::query(self.function.statement.clone())
            .bind(self.mode)
            .bind(self.wait_ms)
            .bind(&self.kinds)
            .bind(&self.locks)
            .bind(&self.ids)
            .bind(&self.owners)
            .bind(&self.heads)
            .bind(&self.results)
            .bind(&self.leases)
            .bind(&self.keeps)
            .bind(&self.seen_owners)
            .bind(&self.seen_leases)
            .bind(&self.seen_dones);
        let rows = query.fetch_all(connection).await.map_err(sqlx_failure)?;
        let answers = rows.iter().map(|row| Ok(read_answer!(row)));
        answers.collect::<Result<_, _>>().map_err(sqlx_failure)
    }

    /// Gives the batch its replies. It leaves pending the claims that met an expired record, and what lost a race.
    pub(super) fn resolve(self, mut answers: Vec<Answer>, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        answers.sort_unstable_by(|a, b| a.row.0.cmp(&b.row.0));
        if !answers.iter().map(|answer| &answer.row.0[..]).eq(self.ids)
            || answers.iter().any(|answer| answer.table != self.function.table)
        {
            return Err(mismatched_reply());
        }
        for ((at, _), answer) in self.pending.into_iter().zip(answers) {
            if answer.written {
                batch.answer(at, Reply::Applied);
                continue;
            }
            let now = Timestamp(answer.read_at);
            let stored = answer.present.then(|| row::record(answer.row, now)).transpose()?;
            if batch.evaluate(at, stored.as_ref().map(|(_, record)| record), now).is_some() && answer.blocked
            {
                batch.answer(at, Reply::Locked);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use onceward::store::{Owner, RecordId};

    use super::*;

    #[test]
    fn a_write_counts_only_if_its_own_row_says_so() {
        let function = Function::new(&Table::default());
        let ops =
            [1, 2].map(|byte| Op { id: RecordId([byte; 32]), action: Action::Release(Owner::random()) });
        let resolve = |rows: &[(u8, &str)]| {
            let answers = rows.iter().map(|(byte, table)| Answer {
                row: (vec![*byte; 32], Vec::new(), Vec::new(), None, 0, 0),
                written: true,
                present: false,
                blocked: false,
                read_at: 0,
                table: table.to_string(),
                server_start: 0.0,
            });
            let mut batch = Batch::new(&ops);
            let round = Round::new(&function, &batch, Mode("leased", ROW_LOCK_TIMEOUT), true);
            round.resolve(answers.collect(), &mut batch).map(|()| batch.finish())
        };
        let ours = function.table.as_str();
        assert_eq!(resolve(&[(2, ours), (1, ours)]).unwrap(), [Reply::Applied, Reply::Applied]);
        for rows in
            [&[][..], &[(1, ours)], &[(1, ours), (1, ours)], &[(1, ours), (3, ours)], &[(1, "a"), (2, "a")]]
        {
            assert!(resolve(rows).is_err(), "{rows:?}");
        }
    }
}
