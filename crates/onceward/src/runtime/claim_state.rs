//! What the engine keeps about a claim from the moment it is won until its ending is recorded.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::lease_status::LeaseStatus;
use super::operation::Operation;
use super::progress::Progress;
use super::renewer::Leaseholder;
use crate::base::{KeyName, Outcome};
use crate::format::Head;
use crate::store::{Action, Bytes, Op, Owner, RecordId, Write};

/// A claim that was won.
pub(crate) struct ClaimState {
    pub(crate) operation: Operation,
    pub(crate) mode: ClaimMode,
    pub(crate) id: RecordId,
    pub(crate) owner: Owner,
    pub(crate) key: Box<str>,
    pub(crate) number: u32,
    /// When the call arrived.
    pub(crate) started: Instant,
    pub(crate) progress: Mutex<Progress>,
    pub(crate) lease: LeaseStatus,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ClaimMode {
    Leased,
    Transactional,
    /// `enabled = false`: nothing is recorded.
    Unguarded,
}

impl ClaimState {
    /// An empty `head` leaves the stored one as it is.
    pub(crate) fn update(&self, head: Bytes, result: Option<Bytes>, lease: Duration, keep: Duration) -> Op {
        Op { id: self.id, action: Action::Update(Write { owner: self.owner, head, result, lease, keep }) }
    }

    /// Whether this is the head of its own claim.
    pub(crate) fn claimed(&self, head: &Head<'_>) -> bool {
        let is_same = |own: Head<'_>| (own.attempt, own.created_at) == (head.attempt, head.created_at);
        Head::decode(self.progress.lock().head()).is_ok_and(is_same)
    }

    pub(crate) fn report(&self, outcome: Outcome) {
        let listeners = &self.operation.engine.0.listeners;
        listeners.outcome(outcome, self.operation.name(), &self.key, self.number, self.started);
    }
}

impl Leaseholder for ClaimState {
    fn status(&self) -> &LeaseStatus {
        &self.lease
    }

    fn lease_length(&self) -> Duration {
        self.operation.settings().lease
    }

    fn key_name(&self) -> KeyName {
        KeyName { operation: self.operation.name().into(), key: self.key.clone() }
    }

    fn renewal(&self, lease: Duration) -> Op {
        self.update(Bytes::new(), None, lease, self.operation.settings().unknown_ttl())
    }
}
