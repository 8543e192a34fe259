//! Calls the stored function that applies a batch, through either driver, and turns its rows into replies.

use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Action, Op, Reply, StoreError};
use sqlx::error::BoxDynError;
use sqlx::postgres::PgArguments;
use sqlx::{Arguments, Encode, PgConnection, Postgres, Row as _, SqlStr};
use tokio_postgres::types::{ToSql, Type};

use super::error::{failure, mismatched_reply, sqlx_failure};
use super::housekeeping::NOW;
use super::session::Session;
use crate::common::batch::Batch;
use crate::common::row::{self, COLUMNS, Row};
use crate::common::server::{millis, statement};
use crate::common::table::Table;

/// How often operations are tried whose record changed under them.
pub(super) const MAX_ROUNDS: usize = 8;

/// How long to wait for a row that is locked with no advisory lock: by a batch in its commit, or a large inbox poll.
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

/// Completes a claim. It is an upsert, because at SERIALIZABLE an `UPDATE` would read the index and conflict with
/// neighbouring claims. A transaction with no id did not make the claim, and writes nothing. Like [`Function`], it
/// returns its table's name.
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

/// A value that both drivers can bind.
trait Parameter<'q>: ToSql + Send + Sync {
    fn add_to(&self, arguments: &mut PgArguments) -> Result<(), BoxDynError>;
}

impl<'q, T: ToSql + Send + Sync + sqlx::Type<Postgres> + Encode<'q, Postgres>> Parameter<'q> for T {
    fn add_to(&self, arguments: &mut PgArguments) -> Result<(), BoxDynError> {
        arguments.add(self)
    }
}

/// One round trip for the pending operations of a batch, and the function's arguments for them.
pub(super) struct Round<'a> {
    function: &'a Function,
    pending: Vec<(usize, &'a Op)>,
    parameters: [(Box<dyn Parameter<'a> + 'a>, Type); 13],
}

impl<'a> Round<'a> {
    /// Only in a round that is not the `first` does a claim replace an expired record.
    pub(super) fn new(function: &'a Function, batch: &Batch<'a>, mode: Mode, first: bool) -> Self {
        let pending = batch.pending();
        let ops = || pending.iter().map(|(_, op)| *op);
        let writes = || ops().map(|op| op.action.write());
        let versions = || {
            ops().map(|op| if let Action::TakeOver(version, _) = op.action { Some(version) } else { None })
        };
        let kinds = ops().map(|op| match op.action {
            Action::Read => 0_i16,
            Action::Claim(_) if first => 1,
            Action::Claim(_) => 2,
            Action::TakeOver(..) => 3,
            Action::Update(_) => 4,
            Action::Release(_) => 5,
        });
        let expected_owners = ops().map(|op| match &op.action {
            Action::TakeOver(version, _) => Some(&version.owner.0[..]),
            Action::Release(owner) => Some(&owner.0[..]),
            _ => None,
        });
        let parameters = [
            (Box::new(mode.0) as Box<dyn Parameter<'a>>, Type::TEXT),
            // Zero would mean no limit.
            (Box::new(i32::try_from(mode.1.as_millis()).unwrap_or(i32::MAX).max(1)), Type::INT4),
            (array(kinds), Type::INT2_ARRAY),
            (array(ops().map(|op| op.id.spread().cast_signed())), Type::INT8_ARRAY),
            (array(ops().map(|op| &op.id.0[..])), Type::BYTEA_ARRAY),
            (array(writes().map(|write| Some(&write?.owner.0[..]))), Type::BYTEA_ARRAY),
            (array(writes().map(|write| Some(&write?.head[..]))), Type::BYTEA_ARRAY),
            (array(writes().map(|write| write?.result.as_deref())), Type::BYTEA_ARRAY),
            (array(writes().map(|write| Some(millis(write?.lease)))), Type::INT8_ARRAY),
            (array(writes().map(|write| Some(millis(write?.keep)))), Type::INT8_ARRAY),
            (array(expected_owners), Type::BYTEA_ARRAY),
            (array(versions().map(|version| Some(version?.lease_until.0))), Type::INT8_ARRAY),
            (array(versions().map(|version| Some(version?.done))), Type::BOOL_ARRAY),
        ];
        Self { function, pending, parameters }
    }

    /// Sends it on one of the store's own connections.
    pub(super) async fn send(&self, session: &Session) -> Result<Vec<Answer>, StoreError> {
        let arguments = self.parameters.each_ref().map(|(value, kind)| (&**value as _, kind.clone()));
        let rows = session.query(self.function.statement.as_str(), &arguments).await?;
        rows.iter().map(|row| Ok(read_answer!(row))).collect::<Result<_, _>>().map_err(failure)
    }

    /// Sends it in a transaction on the application's connection.
    pub(super) async fn send_in(&self, connection: &mut PgConnection) -> Result<Vec<Answer>, StoreError> {
        let mut arguments = PgArguments::default();
        for (value, _) in &self.parameters {
            value.add_to(&mut arguments).map_err(|error| sqlx_failure(sqlx::Error::Encode(error)))?;
        }
        let query = sqlx::query_with(self.function.statement.clone(), arguments);
        let rows = query.fetch_all(connection).await.map_err(sqlx_failure)?;
        rows.iter().map(|row| Ok(read_answer!(row))).collect::<Result<_, _>>().map_err(sqlx_failure)
    }

    /// Gives the batch its replies. It leaves pending the claims that met an expired record, and what lost a race.
    pub(super) fn resolve(self, mut answers: Vec<Answer>, batch: &mut Batch<'_>) -> Result<(), StoreError> {
        answers.sort_unstable_by(|a, b| a.row.0.cmp(&b.row.0));
        if !answers.iter().map(|answer| &answer.row.0[..]).eq(self.pending.iter().map(|(_, op)| &op.id.0[..]))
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

/// One of the function's array parameters, with an element for each operation.
fn array<'a, T: 'a>(values: impl Iterator<Item = T>) -> Box<dyn Parameter<'a> + 'a>
where
    Vec<T>: Parameter<'a>,
{
    Box::new(Vec::from_iter(values))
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
