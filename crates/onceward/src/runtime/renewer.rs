//! Renews all leases from one task. Short work then needs no timer, and work that never yields is renewed too.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::batcher::Batcher;
use super::lease_status::LeaseStatus;
use crate::base::KeyName;
use crate::store::{Op, Reply};

/// A lease survives two missed renewals.
const RENEWALS_PER_LEASE: u32 = 3;
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A claim whose lease is to be renewed.
pub(crate) trait Leaseholder: Send + Sync {
    fn status(&self) -> &LeaseStatus;
    fn lease_length(&self) -> Duration;
    fn key_name(&self) -> KeyName;
    /// The write that moves the lease's end to `lease` from now.
    fn renewal(&self, lease: Duration) -> Op;
}

pub(crate) struct Renewer {
    batcher: Batcher,
    state: Mutex<State>,
    /// Wakes the task when a renewal is due before it would look.
    earlier: Arc<Notify>,
}

#[derive(Default)]
struct State {
    leases: Slab<Entry>,
    /// When the task looks next, if it runs.
    wakes_at: Option<Instant>,
}

struct Entry {
    holder: Arc<dyn Leaseholder>,
    /// `None` while a renewal is in flight, and once the lease is lost.
    due: Option<Instant>,
}

impl Renewer {
    pub(super) fn new(batcher: Batcher) -> Arc<Self> {
        Arc::new(Self { batcher, state: Mutex::default(), earlier: Arc::default() })
    }

    /// Keeps renewing a lease that was asked for at `since`. Gives the slot to [`remove`](Self::remove).
    pub(crate) fn add(self: &Arc<Self>, holder: Arc<dyn Leaseholder>, since: Instant) -> usize {
        let due = since + interval(&*holder);
        holder.status().confirm(since, holder.lease_length());
        let mut state = self.state.lock();
        let slot = state.leases.insert(Entry { holder, due: Some(due) });
        self.wake_by(state, due);
        slot
    }

    pub(crate) fn remove(&self, slot: usize) {
        let entry = self.state.lock().leases.try_remove(slot);
        drop(entry);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().leases.is_empty()
    }

    /// The keys whose endings the store does not have yet.
    pub(super) fn keys(&self) -> Vec<KeyName> {
        self.state.lock().leases.iter().map(|(_, entry)| entry.holder.key_name()).collect()
    }

    /// Ends every lease now, since the process is about to exit. A result that still comes is accepted.
    pub(super) async fn end_all(&self) {
        let stop = |(_, entry): (_, &mut Entry)| {
            entry.due = None;
            entry.holder.status().end();
            entry.holder.renewal(Duration::ZERO)
        };
        let endings: Vec<_> = self.state.lock().leases.iter_mut().map(stop).collect();
        join_all(endings.iter().map(|ending| self.batcher.send(ending))).await;
    }

    fn wake_by(self: &Arc<Self>, mut state: MutexGuard<'_, State>, due: Instant) {
        if state.wakes_at.is_some_and(|wakes_at| wakes_at <= due) {
            return;
        }
        let is_running = state.wakes_at.replace(due).is_some();
        drop(state);
        if is_running {
            self.earlier.notify_one();
        } else {
            tokio::spawn(Task { renewer: Arc::downgrade(self), stopped: false }.run());
        }
    }

    /// Starts the renewals that are due, and says when to look again. `None` tells the task to stop.
    fn renew_due(self: &Arc<Self>) -> Option<Instant> {
        let (now, mut state, mut due_now) = (Instant::now(), self.state.lock(), Vec::new());
        for (slot, entry) in &mut state.leases {
            // Taking those that are nearly due too keeps the passes over all leases few.
            if entry.due.take_if(|due| *due <= now + interval(&*entry.holder) / 4).is_some() {
                due_now.push((slot, entry.holder.clone()));
            }
        }
        // A time that is still ahead stands even if its lease has gone, or each short call would start a new task.
        let promised = state.wakes_at.filter(|promised| *promised > now);
        let wakes_at = state.leases.iter().filter_map(|(_, entry)| entry.due).chain(promised).min();
        state.wakes_at = wakes_at;
        drop(state);
        for (slot, holder) in due_now {
            tokio::spawn(self.clone().renew(slot, holder));
        }
        wakes_at
    }

    async fn renew(self: Arc<Self>, slot: usize, holder: Arc<dyn Leaseholder>) {
        let (status, sent, lease) = (holder.status(), Instant::now(), holder.lease_length());
        if status.is_over() {
            return;
        }
        let due = match self.batcher.send(&holder.renewal(lease)).await {
            // The ending may have overtaken it in another batch, and the lease would then live again.
            Ok(Reply::Applied) if status.is_over() => {
                return drop(self.batcher.send(&holder.renewal(Duration::ZERO)).await);
            }
            Ok(Reply::Applied) => {
                status.confirm(sent, lease);
                sent + interval(&*holder)
            }
            Ok(Reply::Refused) => {
                status.end();
                return;
            }
            _ => Instant::now() + (interval(&*holder) / 2).min(MAX_RETRY_PAUSE),
        };
        let mut state = self.state.lock();
        if let Some(entry) = state.leases.get_mut(slot).filter(|entry| Arc::ptr_eq(&entry.holder, &holder)) {
            entry.due = Some(due);
            self.wake_by(state, due);
        }
    }
}

fn interval(holder: &dyn Leaseholder) -> Duration {
    holder.lease_length() / RENEWALS_PER_LEASE
}

/// Its reference is weak, so that a dropped engine closes its store without waiting for a timer.
struct Task {
    renewer: Weak<Renewer>,
    stopped: bool,
}

impl Task {
    async fn run(mut self) {
        while let Some(renewer) = self.renewer.upgrade() {
            let Some(wakes_at) = renewer.renew_due() else { break };
            let earlier = renewer.earlier.clone().notified_owned();
            drop(renewer);
            let _ = tokio::time::timeout_at(wakes_at, earlier).await;
        }
        self.stopped = true;
    }
}

impl Drop for Task {
    /// An engine can outlive the runtime of this task. The next lease then starts another.
    fn drop(&mut self) {
        if let Some(renewer) = self.renewer.upgrade().filter(|_| !self.stopped) {
            renewer.state.lock().wakes_at = None;
        }
    }
}
