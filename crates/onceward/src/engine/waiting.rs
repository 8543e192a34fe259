//! Duplicates that wait. For each key one of them polls the store; the others sleep until there is news.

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
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A room for each key that somebody waits on.
#[derive(Default)]
pub(crate) struct Rooms {
    rooms: Mutex<HashMap<RecordId, Room>>,
    /// Lets a holder pass the lock by when nobody waits.
    count: AtomicUsize,
}

struct Room {
    waiters: usize,
    news: Arc<News>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// Wakes in the order of arrival. A `watch` channel picks its order at random, which no seed could repeat.
#[derive(Default)]
struct News {
    count: AtomicUsize,
    told: Notify,
}

impl News {
    /// Returns once there is more than `heard`, and brings that up to date.
    async fn after(&self, heard: &mut usize) {
        loop {
            let told = self.told.notified();
            let count = self.count.load(SeqCst);
            if std::mem::replace(heard, count) != count {
                return;
            }
            told.await;
        }
    }
}

impl Rooms {
    pub(super) fn is_empty(&self) -> bool {
        self.rooms.lock().is_empty()
    }

    /// Makes all that wait on `id` try again.
    pub(crate) fn wake(&self, id: &RecordId) {
        if self.count.load(SeqCst) > 0
            && let Some(room) = self.rooms.lock().get(id)
        {
            room.news.count.fetch_add(1, SeqCst);
            room.news.told.notify_waiters();
        }
    }
}

pub(crate) struct Waiter<'a> {
    rooms: &'a Rooms,
    id: RecordId,
    news: Arc<News>,
    heard: usize,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Held by the one that polls.
    polling: Option<OwnedMutexGuard<()>>,
    settings: WaitSettings,
    next_pause: Duration,
    deadline: Instant,
}

impl<'a> Waiter<'a> {
    pub(crate) fn enter(rooms: &'a Rooms, id: RecordId, settings: WaitSettings, since: Instant) -> Self {
        let mut all = rooms.rooms.lock();
        let room =
            all.entry(id).or_insert_with(|| Room { waiters: 0, news: Arc::default(), turn: Arc::default() });
        room.waiters += 1;
        let (news, turn) = (room.news.clone(), room.turn.clone());
        let heard = news.count.load(SeqCst);
        rooms.count.store(all.len(), SeqCst);
        let deadline = since + patience(&settings);
        Self { rooms, id, news, heard, turn, polling: None, settings, next_pause: settings.delay, deadline }
    }

    /// Sleeps until it is time to try again, or says that the wait has run out.
    pub(crate) async fn pause(&mut self) -> bool {
        if self.polling.is_none() {
            tokio::select! {
                biased;
                () = self.news.after(&mut self.heard) => return Instant::now() < self.deadline,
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
            let _ = tokio::time::timeout(pause.min(left), self.news.after(&mut self.heard)).await;
        }
        !left.is_zero()
    }

    /// Leaves with an answer, which is news for the others if this one was polling for them.
    pub(crate) fn answered(self) {
        if self.polling.is_some() {
            self.rooms.wake(&self.id);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut all = self.rooms.rooms.lock();
        if let Some(room) = all.get_mut(&self.id) {
            room.waiters -= 1;
            if room.waiters == 0 {
                all.remove(&self.id);
                self.rooms.count.store(all.len(), SeqCst);
            }
        }
    }
}

fn longer(pause: Duration, settings: &WaitSettings) -> Duration {
    let longest = settings.delay.max(LONGEST_PAUSE);
    Duration::try_from_secs_f64(pause.as_secs_f64() * settings.multiplier)
        .map_or(longest, |next| next.min(longest))
}

/// Most waiters never poll, so `max_attempts` counts as the time that so many pauses take.
fn patience(settings: &WaitSettings) -> Duration {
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
