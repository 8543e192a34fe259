//! The storage format: a record is one string. `apply.lua` reads it too.
//!
//! | Bytes | |
//! |---|---|
//! | 1 | the format, 1 |
//! | 1 | 0 running, 1 done, 2 done and dated |
//! | 16 | the owner |
//! | 8 | `keep` in milliseconds |
//! | 4 | the size of the result |
//! | | the result, then the head |
//! | 8 | only if dated: when it was completed, in milliseconds since the epoch |
//!
//! Numbers are big-endian. The key expires `keep` after the lease ends, so a plain `SET … PX` sets both times by
//! the server's clock. The script dates what it completes, so a replay needs nothing but the value.

use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Bytes, FOREVER, Owner, Record, Version, Write};

const FORMAT: u8 = 1;
const RUNNING: u8 = 0;
const DONE: u8 = 1;
const DATED: u8 = 2;
/// The size of the fields before the result.
pub(super) const FRONT: usize = 30;

/// Who stores a value.
#[derive(Clone, Copy)]
pub(super) enum Writer {
    Set,
    /// It adds the date to a done record.
    Script,
}

pub(super) fn front(write: &Write, writer: Writer) -> [u8; FRONT] {
    let result = result(write);
    let mut front = [0; FRONT];
    front[..18].copy_from_slice(&running_prefix(write.owner));
    front[1] = match writer {
        _ if result.is_empty() => RUNNING,
        Writer::Set => DONE,
        Writer::Script => DATED,
    };
    front[18..26].copy_from_slice(&keep(write).to_be_bytes());
    front[26..].copy_from_slice(&u32::try_from(result.len()).unwrap_or(u32::MAX).to_be_bytes());
    front
}

pub(super) fn result(write: &Write) -> &[u8] {
    write.result.as_deref().unwrap_or_default()
}

/// How this owner's running records start.
pub(super) fn running_prefix(owner: Owner) -> [u8; 18] {
    let mut start = [FORMAT; 18];
    start[1] = RUNNING;
    start[2..].copy_from_slice(&owner.0);
    start
}

/// A version as the script packs it.
pub(super) fn version(version: Version) -> Vec<u8> {
    [&version.owner.0[..], &version.lease_until.0.to_be_bytes(), &[u8::from(version.done)]].concat()
}

/// The key's time to live, in milliseconds.
pub(super) fn ttl(write: &Write) -> u64 {
    millis(write.lease) + keep(write)
}

fn keep(write: &Write) -> u64 {
    millis(write.keep).max(1)
}

fn millis(span: Duration) -> u64 {
    span.min(FOREVER).as_millis() as u64
}

/// Reads a dated record. Any other value is left to the script, which sees the key's expiry as well.
pub(super) fn dated(value: Vec<u8>, now: Timestamp) -> Option<Record> {
    let ([FORMAT, DATED], rest) = value.split_first_chunk()? else { return None };
    let (owner, rest) = rest.split_first_chunk()?;
    let (keep, rest) = rest.split_first_chunk()?;
    let (size, rest) = rest.split_first_chunk()?;
    let (rest, date) = rest.split_last_chunk()?;
    let (owner, keep, date) = (Owner(*owner), i64::from_be_bytes(*keep), i64::from_be_bytes(*date));
    let (size, both) = (usize::try_from(u32::from_be_bytes(*size)).ok()?, rest.len());
    if size == 0 || size > both || keep < 1 || date < 0 || date.checked_add(keep)? > 1 << 53 {
        return None;
    }
    let mut result = Bytes::from(value).slice(FRONT..FRONT + both);
    let head = result.split_off(size);
    // The clock was read a moment before the value, which may have been completed in between.
    Some(record(owner, head, Some(result), date, keep, now.0.max(date)))
}

pub(super) fn record(
    owner: Owner,
    head: Bytes,
    result: Option<Bytes>,
    lease_until: i64,
    keep: i64,
    now: i64,
) -> Record {
    let expires_at = lease_until.saturating_add(keep);
    Record {
        owner,
        head,
        result,
        lease_until: Timestamp(lease_until),
        expires_at: Timestamp(expires_at),
        // Redis keeps a key through the millisecond in which it expires.
        read_at: Timestamp(now.min(expires_at.saturating_sub(1))),
    }
}
