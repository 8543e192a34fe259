//! Builds statements as text, so that several fit into one round trip, and decodes their rows. Every value is bytes
//! or an integer, so none needs quoting. Only a large record is bound, since hex would double its size.

use std::collections::HashMap;
use std::fmt::Write as _;

use onceward::Timestamp;
use onceward::store::{Op, Owner, Record, RecordId, StoreError, Version};
use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, Executor, FromRow, MySqlConnection, Row as _};

use super::error::failure;
use crate::common::error::not_applied;
use crate::common::row::{self, COLUMNS, Row};

/// The server's time in milliseconds. `UNIX_TIMESTAMP(NOW())` is ambiguous in a time zone with summer time.
pub(super) const NOW: &str = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)";

/// Ids in one `IN` list. MariaDB turns a list of 1,000 into a join, which may lock other rows.
const MAX_LIST_LEN: usize = 500;

/// Room for a packet's header and its small parameters.
const FRAMING: usize = 256;

/// The most bytes of head and result that travel as text.
const MAX_LITERAL_BYTES: usize = 64 << 10;

const ALL_BUT_HEAD: &str = "owner = VALUES(owner), result = VALUES(result), lease_until = VALUES(lease_until), \
    expires_at = VALUES(expires_at), done = VALUES(done), transactional = VALUES(transactional)";

/// The statement that completes a claim in an application's transaction.
pub(super) fn completion(table: &str) -> String {
    format!(
        "UPDATE {table} SET head = ?, result = ?, done = ?, lease_until = {NOW} + ?, expires_at = {NOW} + ? \
         WHERE id = ? AND owner = ?"
    )
}

pub(super) fn first_number(rows: &[MySqlRow]) -> sqlx::Result<u64> {
    rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)
}

/// Reads the row of [`Script::insert_noting_duplicates`].
pub(super) fn all_were_free(row: Option<&MySqlRow>) -> bool {
    row.is_some_and(|free| matches!(free.try_get::<i64, _>(0), Ok(1)))
}

/// Reads the rows of [`Script::read_versions`].
pub(super) fn versions(rows: &[MySqlRow]) -> Result<HashMap<RecordId, Version>, StoreError> {
    let version = |found| {
        let (id, owner, lease_until, done) = <(&[u8], &[u8], i64, bool)>::from_row(found).map_err(failure)?;
        Ok((
            RecordId(fixed(id)?),
            Version { owner: Owner(fixed(owner)?), lease_until: Timestamp(lease_until), done },
        ))
    };
    rows.iter().map(version).collect()
}

/// Reads rows that have only an id.
pub(super) fn ids(rows: &[MySqlRow]) -> Result<Vec<RecordId>, StoreError> {
    rows.iter().map(|row| fixed(row.try_get(0).map_err(failure)?).map(RecordId)).collect()
}

fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N], StoreError> {
    bytes.try_into().map_err(row::malformed)
}

/// Refuses a statement of this size if the server would close the connection, and with it the caller's transaction.
pub(super) fn check_size(bytes: usize, max_allowed_packet: usize) -> sqlx::Result<()> {
    if bytes + FRAMING > max_allowed_packet {
        return Err(sqlx::Error::InvalidArgument("a record is too large for max_allowed_packet".into()));
    }
    Ok(())
}

pub(super) fn literal(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(2 * bytes.len() + 3);
    push_literal(&mut text, Some(bytes));
    text
}

fn push_literal(text: &mut String, bytes: Option<&[u8]>) {
    let Some(bytes) = bytes else { return text.push_str("NULL") };
    text.push_str("X'");
    // `hex::encode` goes through a `char` for each digit.
    let mut digits = [0; 256];
    for chunk in bytes.chunks(digits.len() / 2) {
        let digits = &mut digits[..2 * chunk.len()];
        hex::encode_to_slice(chunk, digits).expect("there are two places for each byte");
        text.push_str(str::from_utf8(digits).expect("it is ASCII"));
    }
    text.push('\'');
}

/// Statements for one table, cut into packets that the server accepts.
pub(super) struct Script<'a> {
    table: &'a str,
    room: usize,
    packets: Vec<Packet>,
}

enum Packet {
    Text(String),
    /// One statement, whose parameters are a record's columns.
    Bound(String, RecordId, Record),
}

impl<'a> Script<'a> {
    pub(super) fn new(table: &'a str, max_allowed_packet: usize) -> Self {
        Self { table, room: max_allowed_packet.saturating_sub(FRAMING), packets: Vec::new() }
    }

    pub(super) fn push(&mut self, statement: &str) -> &mut Self {
        match self.packets.last_mut() {
            Some(Packet::Text(packet)) if packet.len() + statement.len() < self.room => {
                _ = write!(packet, ";{statement}")
            }
            _ => self.packets.push(Packet::Text(statement.into())),
        }
        self
    }

    pub(super) fn read_time(&mut self) -> &mut Self {
        self.push(&format!("SELECT {NOW}"))
    }

    /// Reads records, with a locking clause or none.
    pub(super) fn read(&mut self, ids: &[RecordId], locking: &str) -> &mut Self {
        self.for_ids(&format!("SELECT {COLUMNS}"), ids, locking)
    }

    /// Reads the committed records with no lock, and who wrote each last, committed or not. It works only outside a
    /// transaction, so it needs one of the store's own connections.
    pub(super) async fn snapshot(
        &mut self,
        connection: &mut MySqlConnection,
        ops: &[(usize, &Op)],
    ) -> Result<Snapshot, StoreError> {
        let ids: Vec<_> = ops.iter().map(|(_, op)| op.id).collect();
        let writers = "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; SELECT id, owner, transactional";
        self.read_time().for_ids(writers, &ids, &format!("AND NOT (done AND expires_at <= {NOW})"));
        let rows = self.read(&ids, "").run(connection).await;
        Snapshot::from_rows(rows.map_err(|error| not_applied(failure(error)))?)
    }

    /// Reads the records' versions, for [`versions`].
    pub(super) fn read_versions(&mut self, ids: &[RecordId]) -> &mut Self {
        self.for_ids("SELECT id, owner, lease_until, done", ids, "")
    }

    /// Locks and gives the ids of the records that are still expired and that nobody has locked.
    pub(super) fn lock_expired(&mut self, ids: &[RecordId]) -> &mut Self {
        self.for_ids("SELECT id", ids, &format!("AND expires_at <= {NOW} FOR UPDATE SKIP LOCKED"))
    }

    /// One statement each. Given a list, MariaDB scans a small table despite any hint, and waits for others' rows.
    pub(super) fn delete(&mut self, ids: &[RecordId]) -> &mut Self {
        for id in ids {
            self.push(&format!("DELETE FROM {} WHERE id = {}", self.table, literal(&id.0)));
        }
        self
    }

    /// Inserts the records whose id is free, and locks the others. The count of affected rows can't tell them apart.
    pub(super) fn insert(&mut self, records: &[(RecordId, Record)], transactional: bool) -> &mut Self {
        self.upsert(records, transactional, "id = id")
    }

    /// The same in an application's transaction, and gives one row for [`all_were_free`].
    pub(super) fn insert_noting_duplicates(&mut self, records: &[(RecordId, Record)]) -> &mut Self {
        self.push("SET @onceward_free = 1")
            .upsert(records, true, "lease_until = lease_until + (@onceward_free := 0)")
            .push("SELECT CAST(@onceward_free AS SIGNED)")
    }

    /// Overwrites rows that this transaction has locked.
    pub(super) fn overwrite(&mut self, records: &[(RecordId, Record)], transactional: bool) -> &mut Self {
        self.upsert(records, transactional, &format!("head = VALUES(head), {ALL_BUT_HEAD}"))
    }

    /// The same, but the rows keep their heads, which then need not travel.
    pub(super) fn amend(&mut self, records: &[(RecordId, Record)]) -> &mut Self {
        self.upsert(records, false, ALL_BUT_HEAD)
    }

    fn for_ids(&mut self, verb: &str, ids: &[RecordId], tail: &str) -> &mut Self {
        for ids in ids.chunks(MAX_LIST_LEN) {
            let list = ids.iter().map(|id| literal(&id.0)).collect::<Vec<_>>().join(",");
            // On a small table the optimizer would scan, and wait for the locks on other rows.
            self.push(&format!(
                "{verb} FROM {} FORCE INDEX (PRIMARY) WHERE id IN ({list}) {tail}",
                self.table
            ));
        }
        self
    }

    fn upsert(
        &mut self,
        records: &[(RecordId, Record)],
        transactional: bool,
        assignments: &str,
    ) -> &mut Self {
        let start = format!("INSERT INTO {} ({COLUMNS}, done, transactional) VALUES ", self.table);
        let end = format!(" ON DUPLICATE KEY UPDATE {assignments}");
        let mut rows = String::new();
        for (id, record) in records {
            if record.size() > MAX_LITERAL_BYTES {
                if !rows.is_empty() {
                    self.push(&format!("{start}{}{end}", std::mem::take(&mut rows)));
                }
                let statement = format!("{start}(?, ?, ?, ?, ?, ?, ?, {transactional}){end}");
                self.packets.push(Packet::Bound(statement, *id, record.clone()));
                continue;
            }
            let row = values(id, record, transactional);
            if !rows.is_empty() && start.len() + rows.len() + row.len() + end.len() >= self.room {
                self.push(&format!("{start}{}{end}", std::mem::take(&mut rows)));
            }
            if !rows.is_empty() {
                rows.push(',');
            }
            rows += &row;
        }
        if rows.is_empty() { self } else { self.push(&format!("{start}{rows}{end}")) }
    }

    /// Runs the statements up to the first that fails, and leaves the script empty.
    pub(super) async fn run(&mut self, connection: &mut MySqlConnection) -> sqlx::Result<Vec<MySqlRow>> {
        let packets = std::mem::take(&mut self.packets);
        for packet in &packets {
            let bytes = match packet {
                Packet::Text(text) => text.len(),
                Packet::Bound(_, _, record) => record.size(),
            };
            check_size(bytes, self.room + FRAMING)?;
        }
        let mut rows = Vec::new();
        for packet in packets {
            match packet {
                Packet::Text(text) => rows.append(&mut connection.fetch_all(AssertSqlSafe(text)).await?),
                Packet::Bound(statement, id, record) => {
                    let query =
                        sqlx::query(AssertSqlSafe(statement)).bind(&id.0[..]).bind(&record.owner.0[..]);
                    let query = query.bind(&record.head[..]).bind(record.result.as_deref());
                    let query = query.bind(record.lease_until.0).bind(record.expires_at.0);
                    query.bind(record.result.is_some()).execute(&mut *connection).await?;
                }
            }
        }
        Ok(rows)
    }
}

fn values(id: &RecordId, record: &Record, transactional: bool) -> String {
    let mut row = String::with_capacity(160 + 2 * record.size());
    row.push('(');
    for bytes in [Some(&id.0[..]), Some(&record.owner.0), Some(&record.head), record.result.as_deref()] {
        push_literal(&mut row, bytes);
        row.push(',');
    }
    let (done, transactional) = (u8::from(record.result.is_some()), u8::from(transactional));
    _ = write!(row, "{},{},{done},{transactional})", record.lease_until.0, record.expires_at.0);
    row
}

/// What a script read.
#[derive(Default)]
#[allow(unreachable_pub, reason = "the sealed half of `Dialect` names it")]
pub struct Snapshot {
    pub(super) now: Timestamp,
    pub(super) records: HashMap<RecordId, Record>,
    /// Each record's last writer, and whether that was an application's transaction.
    pub(super) writers: HashMap<RecordId, (Owner, bool)>,
}

impl Snapshot {
    /// The kinds of rows differ in width.
    pub(super) fn from_rows(rows: Vec<MySqlRow>) -> Result<Self, StoreError> {
        let mut seen = Self::default();
        if let Some(time) = rows.iter().find(|row| row.len() == 1) {
            seen.now = Timestamp(time.try_get(0).map_err(failure)?);
        }
        for found in rows.iter().filter(|row| row.len() > 1) {
            if found.len() == 3 {
                let (id, owner, transactional) = <(&[u8], &[u8], bool)>::from_row(found).map_err(failure)?;
                seen.writers.insert(RecordId(fixed(id)?), (Owner(fixed(owner)?), transactional));
            } else {
                seen.records.extend([row::record(Row::from_row(found).map_err(failure)?, seen.now)?]);
            }
        }
        Ok(seen)
    }

    /// Whether the stored record is the one that was `made`.
    pub(super) fn shows(&self, id: &RecordId, made: &Record) -> bool {
        self.records.get(id).is_some_and(|stored| stored.version() == made.version())
    }

    /// If a write to this record is not committed, whether an application's transaction made it.
    pub(super) fn uncommitted(&self, id: &RecordId) -> Option<bool> {
        let (owner, transactional) = self.writers.get(id)?;
        let unreadable = Record::unreadable(self.now).version();
        let differs = |committed: &Record| committed.owner != *owner && committed.version() != unreadable;
        self.records.get(id).is_none_or(differs).then_some(*transactional)
    }
}
