//! Calls the function that applies a batch.

use std::collections::HashMap;
use std::time::Duration;

use onceward::Timestamp;
use onceward::store::{Action, Op, Reply, StoreError, Write};
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{FromRow, PgConnection, Postgres, Row as _, SqlStr};

use super::failure;
use crate::batch::Batch;
use crate::row::{self, Row, millis};

/// How often operations are tried whose record changed under them.
pub(super) const ROUNDS: usize = 8;

/// How long a row is awaited whose holder has not announced it: another batch in its commit, or a large inbox poll.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(250);

/// The function's `mode` and `wait_ms`.
#[derive(Clone, Copy)]
pub(super) struct Mode(pub(super) &'static str, pub(super) Duration);

/// One round trip. It leaves pending the claims that met an expired record, and what lost a race.
pub(super) async fn round(
    connection: &mut PgConnection,
    statement: &SqlStr,
    batch: &mut Batch<'_>,
    mode: Mode,
    first: bool,
) -> Result<(), StoreError> {
    let pending = batch.pending();
    let rows = bind(statement, &pending, mode, first).fetch_all(connection).await.map_err(failure)?;
    let mut unwritten = HashMap::with_capacity(rows.len());
    for found in &rows {
        unwritten.insert(found.try_get::<&[u8], _>(0).map_err(failure)?, found);
    }
    let (applied, others): (Vec<_>, Vec<_>) = pending
        .into_iter()
        .map(|(at, op)| (at, unwritten.get(&op.id.0[..])))
        .partition(|(_, found)| found.is_none());
    applied.into_iter().for_each(|(at, _)| batch.answer(at, Reply::Applied));
    for (at, found) in others.into_iter().filter_map(|(at, found)| Some((at, *found?))) {
        let flag = |index: usize| found.try_get::<bool, _>(index).map_err(failure);
        let (present, blocked, now) = (flag(6)?, flag(7)?, Timestamp(found.try_get(8).map_err(failure)?));
        let stored = present.then(|| row::record(Row::from_row(found).map_err(failure)?, now)).transpose()?;
        if batch.judge(at, stored.as_ref().map(|(_, record)| record), now).is_some() && blocked {
            batch.answer(at, Reply::Locked);
        }
    }
    Ok(())
}

fn bind(
    statement: &SqlStr,
    pending: &[(usize, &Op)],
    Mode(mode, wait): Mode,
    first: bool,
) -> Query<'static, Postgres, PgArguments> {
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
    sqlx::query(statement.clone())
        .bind(mode)
        // Zero would mean no limit.
        .bind(i32::try_from(wait.as_millis()).unwrap_or(i32::MAX).max(1))
        .bind(column(pending, |op| match op.action {
            Action::Read => 0_i16,
            Action::Claim(_) if first => 1,
            Action::Claim(_) => 2,
            Action::TakeOver(..) => 3,
            Action::Update(_) => 4,
            Action::Release(_) => 5,
        }))
        .bind(column(pending, |op| op.id.spread().cast_signed()))
        .bind(column(pending, |op| &op.id.0[..]))
        .bind(written(pending, |write| &write.owner.0[..]))
        .bind(written(pending, |write| &write.head[..]))
        .bind(column(pending, |op| op.action.write().and_then(|write| write.result.as_deref())))
        .bind(written(pending, |write| millis(write.lease)))
        .bind(written(pending, |write| millis(write.keep)))
        .bind(column(pending, |op| match &op.action {
            Action::TakeOver(version, _) => Some(&version.owner.0[..]),
            Action::Release(owner) => Some(&owner.0[..]),
            _ => None,
        }))
        .bind(column(pending, |op| version(op).map(|version| version.lease_until.0)))
        .bind(column(pending, |op| version(op).map(|version| version.done)))
}
