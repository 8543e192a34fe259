//! Duplicates that wait. For each key one of them polls the store; the others sleep until they are woken.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::time::{Instant, sleep_until};

use crate::policy::WaitSettings;
use crate::store::RecordId;

/// The backoff stops growing here, so that a result from another process is seen soon.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// The duplicates that wait, by their record.
#[derive(Default)]
pub(crate) struct WaiterMap {
    queues: Mutex<HashMap<RecordId, WaitQueue>>,
    /// Lets a finished call skip the lock when nobody waits.
    count: AtomicUsize,
}

struct WaitQueue {
    waiters: usize,
    wakeups: Arc<Wakeups>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// Wakes in the order of arrival. A `watch` channel picks its order at random, which no seed could repeat.
#[derive(Default)]
struct Wakeups {
    count: AtomicUsize,
    notify: Notify,
}

impl Wakeups {
    /// Returns once there were more wake-ups than `seen`, and brings that up to date.
    async fn after(&self, seen: &mut usize) {
        loop {
            let notify = self.notify.notified();
            let count = self.count.load(SeqCst);
            if std::mem::replace(seen, count) != count {
                return;
            }
            notify.await;
        }
    }
}

impl WaiterMap {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.lock().is_empty()
    }

    /// Makes all that wait on `id` try again.
    pub(crate) fn wake(&self, id: &RecordId) {
        if self.count.load(SeqCst) > 0
            && let Some(queue) = self.queues.lock().get(id)
        {
            queue.wakeups.count.fetch_add(1, SeqCst);
            queue.wakeups.notify.notify_waiters();
        }
    }
}

pub(crate) struct Waiter<'a> {
    waiters: &'a WaiterMap,
    id: RecordId,
    wakeups: Arc<Wakeups>,
    seen: usize,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Held by the one that polls.
    polling: Option<OwnedMutexGuard<()>>,
    settings: WaitSettings,
    next_pause: Duration,
    deadline: Instant,
}

impl<'a> Waiter<'a> {
    pub(crate) fn enter(
        waiters: &'a WaiterMap,
        id: RecordId,
        settings: WaitSettings,
        since: Instant,
    ) -> Self {
        let mut all = waiters.queues.lock();
        let queue = all.entry(id).or_insert_with(|| WaitQueue {
            waiters: 0,
            wakeups: Arc::default(),
            turn: Arc::default(),
        });
        queue.waiters += 1;
        let (wakeups, turn) = (queue.wakeups.clone(), queue.turn.clone());
        let seen = wakeups.count.load(SeqCst);
        waiters.count.store(all.len(), SeqCst);
        let deadline = since + wait_limit(&settings);
        Self {
            waiters,
            id,
            wakeups,
            seen,
            turn,
            polling: None,
            settings,
            next_pause: settings.delay,
            deadline,
        }
    }

    /// Sleeps until it is time to try again, or says that the wait has run out.
    pub(crate) async fn pause(&mut self) -> bool {
        if self.polling.is_none() {
            tokio::select! {
                biased;
                () = self.wakeups.after(&mut self.seen) => return Instant::now() < self.deadline,
                turn = self.turn.clone().lock_owned() => self.polling = Some(turn),
                () = sleep_until(self.deadline) => return false,
            }
        }
        let pause = self.next_pause;
        self.next_pause = longer(pause, &self.settings);
        self.pause_for(pause).await
    }

    /// The same for a pause that the application chose.
    pub(crate) async fn pause_for(&mut self, pause: Duration) -> bool {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if !left.is_zero() {
            let _ = tokio::time::timeout(pause.min(left), self.wakeups.after(&mut self.seen)).await;
        }
        !left.is_zero()
    }

    /// Leaves with an answer, and wakes the others if this one was polling for them.
    pub(crate) fn answered(self) {
        if self.polling.is_some() {
            self.waiters.wake(&self.id);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut all = self.waiters.queues.lock();
        if let Some(queue) = all.get_mut(&self.id) {
            queue.waiters -= 1;
            if queue.waiters == 0 {
                all.remove(&self.id);
                self.waiters.count.store(all.len(), SeqCst);
            }
        }
    }
}

fn longer(pause: Duration, settings: &WaitSettings) -> Duration {
    let longest = settings.delay.max(MAX_PAUSE);
    Duration::try_from_secs_f64(pause.as_secs_f64() * settings.multiplier)
        .map_or(longest, |next| next.min(longest))
}

/// Most waiters never poll, so `max_attempts` counts as the time that so many pauses take.
fn wait_limit(settings: &WaitSettings) -> Duration {
    let Some(attempts) = settings.max_attempts else { return settings.max_duration };
    let (mut total, mut pause) = (Duration::ZERO, settings.delay);
    for made in 0..attempts {
        let next = longer(pause, settings);
        if next == pause || total >= settings.max_duration {
            total = total.saturating_add(pause.saturating_mul(attempts - made));
            break;
        }
        (total, pause) = (total + pause, next);
    }
    total.min(settings.max_duration)
}
