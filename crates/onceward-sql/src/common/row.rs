//! Converts the rows that all dialects store into records, and a scan into a range of ids.

use std::fmt;

use onceward::Timestamp;
use onceward::store::{Owner, Page, Record, RecordId, Scan, StoreError};

/// The columns of a record, in the order of [`Row`]'s fields.
pub(crate) const COLUMNS: &str = "id, owner, head, result, lease_until, expires_at";

/// The same for a listing, which needs no more of a result than that it is there.
pub(crate) const LISTED_COLUMNS: &str = "id, owner, head, \
    CASE WHEN length(result) = 0 THEN result ELSE substr(result, 1, 1) END, lease_until, expires_at";

const MAX_PAGE_LEN: usize = 10_000;

/// A row as the driver gave it.
pub(crate) type Row = (Vec<u8>, Vec<u8>, Vec<u8>, Option<Vec<u8>>, i64, i64);

/// A row's record. One of the wrong shape is unreadable, which troubles no other key.
pub(crate) fn record(row: Row, read_at: Timestamp) -> Result<(RecordId, Record), StoreError> {
    let (id, owner, head, result, lease_until, expires_at) = row;
    let id = RecordId(id.try_into().map_err(|_| malformed("its id is not 32 bytes long"))?);
    let (lease_until, expires_at) = (Timestamp(lease_until), Timestamp(expires_at));
    let record = match owner.try_into().map(Owner) {
        Ok(owner) if !result.as_ref().is_some_and(Vec::is_empty) => Record {
            owner,
            head: head.into(),
            result: result.map(Into::into),
            lease_until,
            expires_at,
            read_at,
        },
        _ => Record { expires_at, ..Record::unreadable(read_at) },
    };
    Ok((id, record))
}

/// Stands for a row with a value of the wrong type, which SQLite allows.
#[cfg(feature = "sqlite")]
pub(crate) fn mistyped(id: Vec<u8>, now: Timestamp) -> Row {
    (id, Vec::new(), Vec::new(), None, 0, Record::unreadable(now).expires_at.0)
}

pub(crate) fn malformed(cause: impl fmt::Display) -> StoreError {
    StoreError::not_applied(format!("a stored row has the wrong shape: {cause}"))
}

/// The part of the ids that one page of a scan looks at.
pub(crate) struct ScanRange {
    /// Ids are greater than this.
    pub(crate) after: Vec<u8>,
    /// Ids are at most this.
    pub(crate) last: Vec<u8>,
    pub(crate) limit: usize,
}

impl ScanRange {
    pub(crate) fn of(scan: &Scan) -> Self {
        let mut last = scan.prefix.clone();
        last.resize(last.len().max(32), 0xff);
        // A string sorts before all that it is a proper prefix of, so only a whole id needs a bound below itself.
        let mut start = scan.prefix.clone();
        if start.len() == 32 {
            match start.pop() {
                Some(0) | None => {}
                Some(byte) => start.extend([byte - 1, 0xff]),
            }
        }
        let after = scan.cursor.clone().unwrap_or_default().max(start);
        Self { after, last, limit: scan.limit.clamp(1, MAX_PAGE_LEN) }
    }

    /// The page of these records, which are in the order of their ids.
    pub(crate) fn page(&self, records: Vec<(RecordId, Record)>) -> Page {
        let next = records.last().filter(|_| records.len() >= self.limit).map(|(id, _)| id.0.to_vec());
        Page { records, next }
    }
}
