//! A store with a choice of bugs.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward::store::Action::{Claim, Release, TakeOver, Update};
use onceward::store::{
    BoxFuture, Durability, Effect, Op, Page, Record, RecordId, Reply, Scan, Stamp, Store, StoreError,
};
use onceward::{Clock, SystemClock, Timestamp};
use parking_lot::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bug {
    None,
    ClaimIsNotAtomic,
    TakeoverIsNotAtomic,
    UpdateIsNotAtomic,
    ReleaseIsNotAtomic,
    IgnoresOwner,
    ReleasesDoneRecords,
    RefusesLapsedOwner,
    NoExpiryOnAccess,
    AcceptsShorterHead,
    TakeoverIgnoresVersion,
    TakeoverKeepsResult,
    OwnClaimIsApplied,
    ReplayProlongs,
    UpdateKeepsExpiry,
    RepliesInIdOrder,
    IdsIgnoreCase,
    HeadEndsAtNul,
    CutsLargeResults,
    TimesEndIn2038,
    SweepsLapsedRecords,
    SweepHasNoLimit,
    ScanShowsExpired,
    ScanSkipsAfterCursor,
    PrefixHasWildcards,
    DoneCountsAsLapsed,
    ShowsPassword,
}

pub(crate) struct BrokenStore {
    bug: Bug,
    records: Mutex<BTreeMap<RecordId, Record>>,
}

type Answer<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

impl BrokenStore {
    pub(crate) fn new(bug: Bug) -> Self {
        Self { bug, records: Mutex::default() }
    }

    async fn apply_one(&self, op: &Op) -> Reply {
        let mut id = op.id;
        if self.bug == Bug::IdsIgnoreCase {
            id.0.make_ascii_lowercase();
        }
        let stale = match (self.bug, &op.action) {
            (Bug::ClaimIsNotAtomic, Claim(_))
            | (Bug::TakeoverIsNotAtomic, TakeOver(..))
            | (Bug::UpdateIsNotAtomic, Update(_))
            | (Bug::ReleaseIsNotAtomic, Release(_)) => Some(self.records.lock().get(&id).cloned()),
            _ => None,
        };
        if stale.is_some() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let mut records = self.records.lock();
        let now = SystemClock.now();
        let old = stale.unwrap_or_else(|| records.get(&id).cloned());
        let stamp = old.as_ref().and_then(|old| self.stamp(op, old, now));
        let new = match (op.action.effect(stamp, now), old) {
            (Effect::Answer(reply), _) => return reply,
            (Effect::Show, old) => {
                if let (Bug::ReplayProlongs, Claim(write)) = (self.bug, &op.action) {
                    records.entry(id).and_modify(|record| record.expires_at = now + write.keep);
                }
                return Reply::Found(Record { read_at: now, ..old.unwrap() });
            }
            (Effect::Delete, _) => {
                records.remove(&id);
                return Reply::Applied;
            }
            (Effect::Put(write), Some(old)) if self.bug == Bug::TakeoverKeepsResult => {
                Record { result: write.result.clone().or(old.result), ..write.record(now) }
            }
            (Effect::Amend(write), Some(old)) if self.bug == Bug::UpdateKeepsExpiry => {
                Record { expires_at: old.expires_at, ..write.record(now) }
            }
            (Effect::Amend(write), Some(old)) if write.head.len() <= old.head.len() => {
                let head = if self.bug == Bug::AcceptsShorterHead { write.head.clone() } else { old.head };
                Record { head, ..write.record(now) }
            }
            (Effect::Put(write) | Effect::Amend(write), _) => write.record(now),
        };
        records.insert(id, self.damaged(new));
        Reply::Applied
    }

    /// What the store believes about a record when it judges an operation.
    fn stamp(&self, op: &Op, record: &Record, now: Timestamp) -> Option<Stamp> {
        let mut stamp = Stamp { version: record.version(), expires_at: record.expires_at };
        match (self.bug, &op.action) {
            (Bug::IgnoresOwner, Update(write)) => stamp.version.owner = write.owner,
            (Bug::ReleasesDoneRecords, Release(_)) => stamp.version.done = false,
            (Bug::RefusesLapsedOwner, Update(_)) if record.lease_until <= now => return None,
            (Bug::NoExpiryOnAccess, _) => stamp.expires_at = Timestamp(i64::MAX),
            (Bug::TakeoverIgnoresVersion, TakeOver(seen, _)) => stamp.version.lease_until = seen.lease_until,
            (Bug::OwnClaimIsApplied, Claim(write)) if write.owner == record.owner => return None,
            _ => {}
        }
        Some(stamp)
    }

    fn damaged(&self, mut record: Record) -> Record {
        match self.bug {
            Bug::HeadEndsAtNul => record.head = record.head.iter().copied().take_while(|&b| b != 0).collect(),
            Bug::CutsLargeResults => record.result.iter_mut().for_each(|result| result.truncate(1 << 20)),
            Bug::TimesEndIn2038 => record.expires_at = record.expires_at.min(Timestamp(1000 << 31)),
            _ => {}
        }
        record
    }

    fn is_listed(&self, scan: &Scan, id: &RecordId, record: &Record) -> bool {
        let is_wild = |byte| self.bug == Bug::PrefixHasWildcards && byte == b'?';
        let is_lapsed = record.lapsed() || (self.bug == Bug::DoneCountsAsLapsed && record.result.is_some());
        scan.prefix.iter().zip(id.0).all(|(&wanted, byte)| wanted == byte || is_wild(wanted))
            && scan.cursor.as_ref().is_none_or(|cursor| id.0[..] > cursor[..])
            && (record.expires_at > record.read_at || self.bug == Bug::ScanShowsExpired)
            && (is_lapsed || !scan.lapsed_only)
    }
}

impl Store for BrokenStore {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> Answer<'a, Vec<Reply>> {
        Box::pin(async move {
            let mut ops = ops.to_vec();
            if self.bug == Bug::RepliesInIdOrder {
                ops.sort_by_key(|op| op.id);
            }
            let mut replies = Vec::new();
            for op in &ops {
                replies.push(self.apply_one(op).await);
            }
            Ok(replies)
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> Answer<'a, Page> {
        let (all, read_at) = (self.records.lock(), SystemClock.now());
        let records: Vec<_> = (all.iter().map(|(id, record)| (*id, Record { read_at, ..record.clone() })))
            .filter(|(id, record)| self.is_listed(scan, id, record))
            .skip(usize::from(self.bug == Bug::ScanSkipsAfterCursor && scan.cursor.is_some()))
            .take(scan.limit)
            .collect();
        let next = records.get(scan.limit - 1).map(|(id, _)| id.0.to_vec());
        Box::pin(async { Ok(Page { records, next }) })
    }

    fn sweep(&self, limit: usize) -> Answer<'_, usize> {
        let now = SystemClock.now();
        let end = |record: &Record| match self.bug {
            Bug::SweepsLapsedRecords => record.lease_until,
            _ => record.expires_at,
        };
        let limit = if self.bug == Bug::SweepHasNoLimit { usize::MAX } else { limit };
        let count = self.records.lock().extract_if(.., |_, record| end(record) <= now).take(limit).count();
        Box::pin(async move { Ok(count) })
    }

    fn durability(&self) -> Answer<'_, Durability> {
        Box::pin(async { Ok(Durability { durable: false, detail: "It is in memory.".into() }) })
    }

    fn location(&self) -> String {
        format!("broken://user:{}@127.0.0.1", if self.bug == Bug::ShowsPassword { "secret" } else { "***" })
    }
}
