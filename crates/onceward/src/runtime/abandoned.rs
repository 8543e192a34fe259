//! Undoes abandoned claims: those that timed out or were cancelled, and that the store may have applied or may yet apply.
//! Nothing ran under them, so their keys must not become unknown. One task undoes them all.
//!
//! A refused undo proves nothing: the claim may be held up on a link, or in a commit that others can't see yet. So a
//! claim is remembered until each copy of it was undone, and is looked for less and less often once the store takes
//! writes again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::batcher::Batcher;
use super::monitor::Monitor;
use super::timeout::STORE_TIMEOUT;
use super::waiters::WaiterMap;
use crate::base::KeyName;
use crate::store::{Op, Owner, Record, Reply, StoreError};

const MIN_PAUSE: Duration = Duration::from_secs(1);
/// For this long a claim that lands is undone before its lease lapses. TCP has given up on a link by then.
pub(crate) const LATE_CLAIM_WINDOW: Duration = Duration::from_secs(20 * 60);
/// A store that has left this many claims unanswered gets no more until it takes a write.
const MAX_UNANSWERED: usize = 1000;
/// Beyond this, the oldest of those that the store has been working since are forgotten.
const MAX_REMEMBERED: usize = 10_000;
/// Completions share their queue, and wait behind no more than this.
const UNDOS_AT_ONCE: usize = 256;

/// What it takes to undo one claim.
pub(crate) struct Abandoned {
    pub(crate) owner: Owner,
    pub(crate) undo: Op,
    /// How many copies of the claim may each make a record.
    pub(crate) copies: u32,
    pub(crate) lease: Duration,
    pub(crate) name: KeyName,
}

pub(crate) struct AbandonedClaims {
    batcher: Batcher,
    monitor: Arc<Monitor>,
    waiters: Arc<WaiterMap>,
    state: Mutex<State>,
    refuses_claims: AtomicBool,
    added: Arc<Notify>,
    progressed: Notify,
}

#[derive(Default)]
struct State {
    entries: LinkedHashMap<Owner, Entry>,
    is_running: bool,
}

struct Entry {
    claim: Abandoned,
    /// When it is next undone or, if no copy is left, forgotten.
    due: Instant,
    /// When an undo was first answered by a store that had just taken a write.
    answered_at: Option<Instant>,
}

impl Entry {
    fn is_unanswered(&self) -> bool {
        self.claim.copies > 0 && self.answered_at.is_none()
    }

    /// It is kept a little longer, for a retry that has just read its record.
    fn remove_copy(&mut self) {
        self.claim.copies = self.claim.copies.saturating_sub(1);
        if self.claim.copies == 0 {
            self.due = Instant::now() + STORE_TIMEOUT;
        }
    }

    fn pause(&self) -> Duration {
        let lease = self.claim.lease;
        match self.answered_at.map(|at| at.elapsed()) {
            Some(age) if age >= LATE_CLAIM_WINDOW => age,
            Some(age) if age >= lease => (lease / 3).clamp(MIN_PAUSE, LATE_CLAIM_WINDOW),
            _ => MIN_PAUSE,
        }
    }
}

impl AbandonedClaims {
    pub(super) fn new(batcher: Batcher, monitor: Arc<Monitor>, waiters: Arc<WaiterMap>) -> Arc<Self> {
        let (state, refuses_claims, added, progressed) = Default::default();
        Arc::new(Self { batcher, monitor, waiters, state, refuses_claims, added, progressed })
    }

    /// Takes a claim back, beginning after `delay`.
    pub(crate) fn add(self: &Arc<Self>, claim: Abandoned, delay: Duration) {
        let entry = Entry { claim, due: Instant::now() + delay, answered_at: None };
        self.state.lock().entries.insert(entry.claim.owner, entry);
        self.wake();
    }

    /// Takes in the reply to a copy that was on its way when the claim was abandoned.
    pub(crate) fn record_reply(self: &Arc<Self>, owner: Owner, is_harmless: bool) {
        if let Some(entry) = self.state.lock().entries.get_mut(&owner) {
            entry.due = Instant::now();
            if is_harmless {
                entry.remove_copy();
            }
        }
        self.wake();
    }

    fn wake(self: &Arc<Self>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if std::mem::replace(&mut self.state.lock().is_running, true) {
            self.added.notify_one();
        } else {
            runtime.spawn(Task { claims: Arc::downgrade(self), stopped: false }.run(self.clone()));
        }
    }

    /// Fails while no further claim may be sent.
    pub(crate) fn require_room(&self) -> Result<(), StoreError> {
        if self.refuses_claims.load(Relaxed) {
            return Err(StoreError::not_applied(
                "it has not answered earlier claims, and gets no more until it does",
            ));
        }
        Ok(())
    }

    /// The write that takes this record back, if an abandoned claim made it.
    pub(crate) fn undo_of(&self, record: &Record) -> Option<Op> {
        if record.result.is_some() {
            return None;
        }
        self.state.lock().entries.get(&record.owner).map(|entry| entry.claim.undo.clone())
    }

    /// Notes that an undo was applied.
    pub(crate) fn undone(&self, owner: Owner) {
        if let Some(entry) = self.state.lock().entries.get_mut(&owner) {
            entry.remove_copy();
        }
    }

    /// The keys that would probably turn unknown if the process ended now.
    pub(super) fn unanswered(&self) -> Vec<KeyName> {
        let state = self.state.lock();
        state
            .entries
            .values()
            .filter(|entry| entry.is_unanswered())
            .map(|entry| entry.claim.name.clone())
            .collect()
    }

    pub(super) fn count_unanswered(&self) -> usize {
        self.state.lock().entries.values().filter(|entry| entry.is_unanswered()).count()
    }

    /// Looks for them all once more, and waits until the store has answered for each.
    pub(super) async fn settle(self: &Arc<Self>) {
        if self.state.lock().entries.is_empty() {
            return;
        }
        self.state.lock().entries.values_mut().for_each(|entry| entry.due = entry.due.min(Instant::now()));
        let mut progressed = self.progressed.notified();
        self.wake();
        loop {
            progressed.await;
            progressed = self.progressed.notified();
            if self.count_unanswered() == 0 {
                return;
            }
        }
    }

    /// Forgets what it can, and gives the undos that are due.
    fn due(&self) -> Vec<(Owner, Op)> {
        let (entries, now) = (&mut self.state.lock().entries, Instant::now());
        entries.retain_with_order(|_, entry| entry.claim.copies > 0 || entry.due > now);
        let mut excess = entries.len().saturating_sub(MAX_REMEMBERED);
        entries.retain_with_order(|_, entry| {
            let goes = excess > 0 && !entry.is_unanswered();
            excess -= usize::from(goes);
            !goes
        });
        let mut due = Vec::new();
        for (owner, entry) in entries.iter_mut().filter(|(_, entry)| entry.due <= now) {
            entry.due = now + entry.pause();
            due.push((*owner, entry.claim.undo.clone()));
        }
        due
    }

    /// Those of `undos` that the store has yet to answer for.
    fn still_unanswered(&self, mut undos: Vec<(Owner, Op)>) -> Vec<(Owner, Op)> {
        let state = self.state.lock();
        undos.retain(|(owner, _)| state.entries.get(owner).is_some_and(Entry::is_unanswered));
        undos
    }

    fn note_answered(&self, undos: &[(Owner, Op)]) {
        let entries = &mut self.state.lock().entries;
        for (owner, _) in undos {
            entries.get_mut(owner).into_iter().for_each(|entry| entry.answered_at = Some(Instant::now()));
        }
    }

    /// When the task looks next. `None` tells it to stop.
    fn next_look(&self) -> Option<Instant> {
        let mut state = self.state.lock();
        let next = state.entries.values().map(|entry| entry.due).min();
        state.is_running = next.is_some();
        next
    }

    /// Sends the undos that are due, and says whether the store works.
    async fn undo_due(self: &Arc<Self>) -> bool {
        let due = self.due();
        if !self.send(&due).await {
            return false;
        }
        let unanswered = self.still_unanswered(due);
        if unanswered.is_empty() {
            return true;
        }
        // Whatever holds a claim's commit back would hold this write back too.
        let works = self.monitor.try_write().await.is_ok()
            && self.monitor.rule_out_loss().await.is_ok()
            && self.send(&unanswered).await;
        if works {
            self.note_answered(&unanswered);
        }
        works
    }

    /// Stops at the first failure, so that a store that is down gets one batch at a time.
    async fn send(self: &Arc<Self>, undos: &[(Owner, Op)]) -> bool {
        let mut is_answered = true;
        for some in undos.chunks(UNDOS_AT_ONCE) {
            let replies = join_all(some.iter().map(|(_, undo)| self.batcher.send(undo))).await;
            for ((owner, undo), reply) in some.iter().zip(&replies) {
                match reply {
                    Ok(Reply::Applied) => {
                        self.undone(*owner);
                        self.waiters.wake(&undo.id);
                    }
                    Ok(Reply::Refused) => {}
                    _ => is_answered = false,
                }
            }
            if replies.iter().any(Result::is_err) {
                break;
            }
        }
        is_answered
    }
}

struct Task {
    claims: Weak<AbandonedClaims>,
    stopped: bool,
}

impl Task {
    async fn run(mut self, mut claims: Arc<AbandonedClaims>) {
        loop {
            let works = claims.undo_due().await;
            let unanswered = claims.count_unanswered();
            let is_stalled = !works || claims.refuses_claims.load(Relaxed);
            claims.refuses_claims.store(is_stalled && unanswered >= MAX_UNANSWERED, Relaxed);
            claims.progressed.notify_waiters();
            let Some(next_look) = claims.next_look() else { break };
            let added = claims.added.clone().notified_owned();
            // After the engine was dropped, its store stays open only for the claims that are likely to be in the store.
            let _kept = Some(claims).filter(|_| unanswered > 0);
            _ = timeout_at(next_look, added).await;
            let Some(alive) = self.claims.upgrade() else { break };
            claims = alive;
        }
        self.stopped = true;
    }
}

impl Drop for Task {
    /// An engine can outlive the runtime of this task. The next abandoned claim then starts another.
    fn drop(&mut self) {
        if let Some(claims) = self.claims.upgrade().filter(|_| !self.stopped) {
            claims.state.lock().is_running = false;
            claims.refuses_claims.store(false, Relaxed);
        }
    }
}
