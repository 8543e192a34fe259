//! A leased batch on MariaDB, which can refuse to wait for a lock. New keys and their holders' updates are therefore
//! written with no look first. At any surprise nothing is written, and the careful way takes over.

use std::fmt::Write as _;

use onceward::store::{Action, Op, Reply, StoreError, Write};
use sqlx::mysql::MySqlArguments;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlConnection, SqlStr};

use super::script::{LARGEST_LITERAL, NOW, check_size, insert_into, push_new_row};
use super::{DEADLOCK, DUPLICATE_KEY, LOCK_WAIT_TIMEOUT, MysqlStore, READ_ONLY, error_number, failure};
use crate::batch::Batch;
use crate::held::statement;
use crate::row::millis;

/// Starts a statement that fails where it would wait for a lock.
pub(super) const IMPATIENT: &str = "SET STATEMENT innodb_lock_wait_timeout = 0 FOR ";

const NULL_REFUSED: u16 = 1048;
/// Room for a batch's text apart from its rows.
const STATEMENTS: usize = 2048;

/// Whether the error says only that a row was not as expected, or that the server serves nothing but replays.
pub(super) fn is_surprise(error: &sqlx::Error) -> bool {
    error_number(error).is_some_and(|number| {
        matches!(number, DUPLICATE_KEY | NULL_REFUSED | LOCK_WAIT_TIMEOUT | DEADLOCK)
            || READ_ONLY.contains(&number)
    })
}

/// The statements for a batch of one. They are prepared, since parsing would be a good part of their cost.
pub(super) struct Lone {
    claim: SqlStr,
    update: SqlStr,
}

impl Lone {
    pub(super) fn new(table: &str) -> Self {
        let fields = format!("lease_until = {NOW} + ?, expires_at = lease_until + ?, done = ?, result = ?");
        Self {
            claim: statement(format!(
                "{IMPATIENT}INSERT INTO {table} SET {fields}, id = ?, owner = ?, head = ?, transactional = 0"
            )),
            update: statement(format!(
                "{IMPATIENT}UPDATE {table} FORCE INDEX (PRIMARY) SET {fields}, \
                 head = IF(LENGTH(head) >= ?, head, ?) \
                 WHERE id = ? AND owner = ? AND result IS NULL AND expires_at > {NOW}"
            )),
        }
    }

    fn query(&self, op: &Op, write: &Write) -> Query<'static, MySql, MySqlArguments> {
        let with_fields = |statement: &SqlStr| {
            let query = sqlx::query(statement.clone()).bind(millis(write.lease)).bind(millis(write.keep));
            query.bind(write.result.is_some()).bind(write.result.as_deref())
        };
        let (id, owner, head) = (&op.id.0[..], &write.owner.0[..], &write.head[..]);
        match op.action {
            Action::Claim(_) => with_fields(&self.claim).bind(id).bind(owner).bind(head),
            _ => with_fields(&self.update).bind(head.len() as u64).bind(head).bind(id).bind(owner),
        }
    }
}

impl MysqlStore {
    /// Applies the updates, and the claims if new keys are expected: all of them, or none.
    pub(super) async fn write_unseen(
        &self,
        connection: &mut MySqlConnection,
        batch: &mut Batch<'_>,
    ) -> Result<(), StoreError> {
        let (table, expects_new) = (&self.shared.table, self.shared.forecast.expects_new_keys());
        let (mut claims, mut updates, mut places, mut text_bytes) =
            (Vec::new(), Vec::new(), Vec::new(), STATEMENTS);
        for (at, op) in batch.pending() {
            let (list, write) = match &op.action {
                Action::Claim(write) if expects_new => (&mut claims, write),
                Action::Update(write) => (&mut updates, write),
                _ => continue,
            };
            if write.size() <= LARGEST_LITERAL {
                list.push((op, write));
                places.push(at);
                text_bytes += row_bytes(write);
            }
        }
        if places.is_empty() || check_size(text_bytes, self.shared.max_allowed_packet).is_err() {
            return Ok(());
        }
        // One statement is atomic by itself, but the upsert's count must be seen before it commits.
        let is_open = places.len() > 1 && !updates.is_empty();
        let (done, expected) = match (&claims[..], &updates[..]) {
            ([(op, write)], []) | ([], [(op, write)]) => {
                (connection.execute(self.shared.lone.query(op, write)), 1)
            }
            (_, []) => (connection.execute(AssertSqlSafe(insert(table, &claims))), claims.len()),
            _ => {
                let inserts = if claims.is_empty() { String::new() } else { insert(table, &claims) + ";" };
                let script = format!("START TRANSACTION;{inserts}{}", upsert(table, &updates));
                (connection.execute(AssertSqlSafe(script)), claims.len() + 2 * updates.len())
            }
        };
        let applied = match done.await {
            Ok(done) => done.rows_affected() == expected as u64,
            Err(error) if is_surprise(&error) => false,
            Err(error) => return Err(failure(error)),
        };
        if is_open {
            connection.execute(if applied { "COMMIT" } else { "ROLLBACK" }).await.map_err(failure)?;
        }
        if applied {
            places.into_iter().for_each(|at| batch.answer(at, Reply::Applied));
        }
        Ok(())
    }
}

/// At least the length of a row's text.
fn row_bytes(write: &Write) -> usize {
    256 + 2 * write.size()
}

fn insert(table: &str, writes: &[(&Op, &Write)]) -> String {
    let mut statement = format!("{IMPATIENT}{}", insert_into(table));
    statement.reserve(writes.iter().map(|(_, write)| row_bytes(write)).sum());
    for (op, write) in writes {
        push_new_row(&mut statement, &op.id, write, false);
        statement.push(',');
    }
    statement.pop();
    statement
}

/// Updates many rows. Each that is changed counts twice and one that was missing once, and one that is not its
/// writer's is an error.
fn upsert(table: &str, writes: &[(&Op, &Write)]) -> String {
    let mut statement = insert(table, writes);
    _ = write!(
        statement,
        " ON DUPLICATE KEY UPDATE owner = IF(owner = VALUES(owner) AND result IS NULL AND expires_at > {NOW}, owner, NULL), \
         head = IF(LENGTH(VALUES(head)) > LENGTH(head), VALUES(head), head), result = VALUES(result), \
         done = VALUES(done), lease_until = VALUES(lease_until), expires_at = VALUES(expires_at)"
    );
    statement
}
