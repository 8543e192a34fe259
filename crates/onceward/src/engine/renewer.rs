//! Renews all leases from one task, so that short work needs no timer, and busy work is renewed too.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Engine, KeyName};
use crate::attempt::Held;
use crate::store::Reply;

/// A lease survives two missed renewals.
const RENEWALS_PER_LEASE: u32 = 3;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Renewer {
    state: Mutex<State>,
    earlier: Arc<Notify>,
}

#[derive(Default)]
struct State {
    leases: Slab<Entry>,
    /// When the task looks next, if it runs.
    wakes_at: Option<Instant>,
}

struct Entry {
    held: Arc<Held>,
    /// `None` while a renewal is in flight, and once the lease is lost.
    due: Option<Instant>,
}

impl Renewer {
    /// Keeps renewing a lease that was asked for at `since`. Gives the slot to [`remove`](Self::remove).
    pub(crate) fn add(held: &Arc<Held>, since: Instant) -> usize {
        let engine = &held.operation.engine;
        let due = since + interval(held);
        held.lease.confirm(since, held.operation.settings().lease);
        let mut state = engine.0.renewer.state.lock();
        let slot = state.leases.insert(Entry { held: held.clone(), due: Some(due) });
        wake_by(engine, state, due);
        slot
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().leases.is_empty()
    }

    /// The keys whose endings the store does not have yet.
    pub(super) fn keys(&self) -> Vec<KeyName> {
        self.state.lock().leases.iter().map(|(_, entry)| KeyName::of(&entry.held)).collect()
    }

    pub(crate) fn remove(&self, slot: usize) {
        let entry = self.state.lock().leases.try_remove(slot);
        drop(entry);
    }
}

fn interval(held: &Held) -> Duration {
    held.operation.settings().lease / RENEWALS_PER_LEASE
}

fn wake_by(engine: &Engine, mut state: parking_lot::MutexGuard<'_, State>, due: Instant) {
    match state.wakes_at {
        Some(wakes_at) if wakes_at <= due => {}
        running => {
            state.wakes_at = Some(due);
            drop(state);
            match running {
                Some(_) => engine.0.renewer.earlier.notify_one(),
                None => drop(tokio::spawn(Task { engine: Arc::downgrade(&engine.0), stopped: false }.run())),
            }
        }
    }
}

/// Holds the engine weakly, so that a dropped engine closes its store without waiting for a timer.
struct Task {
    engine: std::sync::Weak<super::Shared>,
    stopped: bool,
}

impl Task {
    async fn run(mut self) {
        while let Some(engine) = self.engine.upgrade().map(Engine) {
            let Some(wakes_at) = renew_due(&engine) else { break };
            let earlier = engine.0.renewer.earlier.clone().notified_owned();
            drop(engine);
            let _ = tokio::time::timeout_at(wakes_at, earlier).await;
        }
        self.stopped = true;
    }
}

impl Drop for Task {
    /// An engine can outlive the runtime of this task. The next lease then starts another.
    fn drop(&mut self) {
        if let Some(shared) = self.engine.upgrade().filter(|_| !self.stopped) {
            shared.renewer.state.lock().wakes_at = None;
        }
    }
}

/// Starts the renewals that are due, and says when to look again. `None` tells the task to stop.
fn renew_due(engine: &Engine) -> Option<Instant> {
    let now = Instant::now();
    let mut state = engine.0.renewer.state.lock();
    let mut due_now = Vec::new();
    for (slot, entry) in &mut state.leases {
        // Taking those that are nearly due too keeps the passes over all leases few.
        if entry.due.take_if(|due| *due <= now + interval(&entry.held) / 4).is_some() {
            due_now.push((slot, entry.held.clone()));
        }
    }
    // A time that is still ahead stands even if its lease has gone, or each short call would start a new task.
    let promised = state.wakes_at.filter(|promised| *promised > now);
    let wakes_at = state.leases.iter().filter_map(|(_, entry)| entry.due).chain(promised).min();
    state.wakes_at = wakes_at;
    drop(state);
    for (slot, held) in due_now {
        tokio::spawn(renew(slot, held));
    }
    wakes_at
}

async fn renew(slot: usize, held: Arc<Held>) {
    if held.lease.is_over() {
        return;
    }
    let (engine, sent, lease) = (&held.operation.engine, Instant::now(), held.operation.settings().lease);
    let due = match engine.0.batcher.send(&held.renewal(lease)).await {
        // The ending may have overtaken it in another lane, and the lease would then live again.
        Ok(Reply::Applied) if held.lease.is_over() => {
            return drop(engine.0.batcher.send(&held.renewal(Duration::ZERO)).await);
        }
        Ok(Reply::Applied) => {
            held.lease.confirm(sent, lease);
            sent + interval(&held)
        }
        Ok(Reply::Refused) => {
            held.lease.end();
            return;
        }
        _ => Instant::now() + (interval(&held) / 2).min(LONGEST_RETRY_PAUSE),
    };
    let mut state = engine.0.renewer.state.lock();
    if let Some(entry) = state.leases.get_mut(slot).filter(|entry| Arc::ptr_eq(&entry.held, &held)) {
        entry.due = Some(due);
        wake_by(engine, state, due);
    }
}

/// Ends every lease now, since the process is about to exit. A result that still comes is accepted.
pub(super) async fn end_all(engine: &Engine) {
    let stop = |(_, entry): (_, &mut Entry)| {
        entry.due = None;
        entry.held.lease.end();
        entry.held.renewal(Duration::ZERO)
    };
    let endings: Vec<_> = engine.0.renewer.state.lock().leases.iter_mut().map(stop).collect();
    join_all(endings.iter().map(|ending| engine.0.batcher.send(ending))).await;
}
