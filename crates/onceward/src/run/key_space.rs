//! Keeping a key to one record while several key spaces are in use, as after a change of scope.
//!
//! The spaces have an order that all instances agree on, and a key may run in one only while each earlier one holds a
//! marker in place of its record. An instance that knows of no later space meets that marker when it claims. Markers
//! are never removed, since an instance can't know who relies on one.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::admission::unexpected_reply;
use super::marker::{is_marker, marker};
use super::request::Request;
use crate::base::Refusal;
use crate::runtime::{Operation, STORE_TIMEOUT, with_timeout};
use crate::store::{Action, FOREVER, Op, Reply};

/// A marker older than this is written again, so that it outlives the record that is about to be made.
const RENEW_MARKER_AFTER: Duration = Duration::from_secs(3600);

/// Where a key's record may be.
#[derive(Clone, Copy, Debug)]
pub struct KeySpace<'a> {
    /// The operation's name.
    pub operation: &'a str,
    /// The caller, if callers have their own.
    pub scope: Option<&'a [u8]>,
}

impl Operation {
    /// How long a record can outlive its claim: it may be unknown for as long as that is kept, and then be settled.
    pub fn max_retention(&self) -> Duration {
        (self.settings().unknown_ttl() + self.settings().ttl).min(FOREVER)
    }

    /// Says in which of `spaces` to run the request: the one that has its record, or else the first from `own` on that
    /// has no marker. It leaves markers in those before `own`, also if it is cancelled, and they do no harm.
    pub async fn choose_key_space(
        &self,
        request: &Request<'_>,
        spaces: &[KeySpace<'_>],
        own: usize,
    ) -> Result<usize, Refusal> {
        let shared = &self.engine.0;
        let id_of = |space: &KeySpace<'_>| {
            shared.namespace.record_id(space.operation, space.scope.unwrap_or_default(), request.key)
        };
        let all = Vec::from_iter(spaces.iter().map(id_of));
        // Two sources may give a caller the same name. The first place counts, and the route's own rules apply.
        let ids = Vec::from_iter(all.iter().enumerate().filter(|(index, id)| !all[..*index].contains(id)));
        let Some(own_place) =
            ids.iter().position(|(_, id)| all.get(own) == Some(id)).filter(|_| ids.len() > 1)
        else {
            return Ok(own);
        };
        let chosen = |place: usize| if place == own_place { own } else { ids[place].0 };

        shared.monitor.require_healthy()?;
        let new_marker = || {
            marker(
                request.key,
                request.stored_route(),
                (self.max_retention() + RENEW_MARKER_AFTER).min(FOREVER),
            )
        };
        let send = async |place: usize, action| {
            with_timeout(STORE_TIMEOUT, shared.batcher.send(&Op { id: *ids[place].1, action })).await
        };
        let look =
            |place| send(place, if place < own_place { Action::Claim(new_marker()) } else { Action::Read });
        let replies = try_join_all(Vec::from_iter((0..ids.len()).map(look))).await?;
        if !shared.monitor.is_verified_for_claims() {
            with_timeout(STORE_TIMEOUT, shared.monitor.rule_out_loss()).await?;
        }
        let (mut free, mut renewals) = (None, Vec::new());
        for (place, reply) in replies.iter().enumerate() {
            match reply {
                Reply::Applied => {}
                Reply::Absent => free = free.or(Some(place)),
                Reply::Found(record) if is_marker(record) => {
                    if free.is_none() && record.read_at.since(record.lease_until) > RENEW_MARKER_AFTER {
                        renewals.push((place, Action::TakeOver(record.version(), new_marker())));
                    }
                }
                Reply::Found(_) | Reply::Locked => return Ok(chosen(place)),
                Reply::Full => return Err(Refusal::Overloaded("the idempotency store is full")),
                Reply::Refused => return Err(unexpected_reply()),
            }
        }
        // With markers everywhere, the claim is refused.
        let Some(free) = free else { return Ok(own) };
        for (place, renewal) in renewals {
            if send(place, renewal).await? != Reply::Applied {
                return Err(Refusal::InProgress);
            }
        }
        Ok(chosen(free))
    }
}
