//! A store that fails on command.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use onceward::store::{BoxFuture, Capacity, Durability, Op, Page, Reply, Scan, Store, StoreError};
use parking_lot::Mutex;
use tokio::time::sleep;

const LOGGED_BATCHES: usize = 10_000;

/// What happens to one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is applied and answered.
    Pass,
    /// It is not applied, and the error says so.
    Refuse,
    /// It is not applied, and the error is uncertain.
    LoseRequest,
    /// It is applied, and the error is uncertain.
    LoseReply,
    /// It is neither applied nor answered.
    Hang,
    /// It is applied and answered after this long, unless the caller has given up by then.
    Delay(Duration),
    /// It is applied at once, and answered after this long.
    DelayReply(Duration),
    /// An uncertain error comes at once, and the batch is applied this much later.
    ApplyLate(Duration),
}

/// A batch that reached a [`FaultyStore`].
#[derive(Clone, Debug)]
pub struct Batch {
    /// Its operations.
    pub ops: Vec<Op>,
    /// What was done to it.
    pub fault: Fault,
}

/// Wraps a store, and injects the faults that its [`Faults`] choose. At first there are none.
///
/// It never answers [`Store::apply_now`], so an engine batches even a memory store behind it. The canary records by which
/// an engine watches its store are exempt: their batches are not logged, and only
/// [`down`](Faults::down) stops them.
///
/// ```
/// use onceward::store::{Action, MemoryStore};
/// use onceward_testkit::FaultyStore;
///
/// let store = FaultyStore::new(MemoryStore::new());
/// let faults = store.faults();
/// faults.lose_next_reply_to(|op| matches!(op.action, Action::Claim(_)));
/// ```
#[derive(Debug)]
pub struct FaultyStore<S> {
    inner: Arc<S>,
    faults: Faults,
    capacity: Capacity,
}

impl<S: Store> FaultyStore<S> {
    /// Wraps `store`. Wrap an `Arc` several times to give each engine its own faults over the same records.
    pub fn new(store: S) -> Self {
        Self { capacity: store.capacity(), inner: Arc::new(store), faults: Faults(Arc::default()) }
    }

    /// Overrides the wrapped store's capacity.
    pub fn with_capacity(self, capacity: Capacity) -> Self {
        Self { capacity, ..self }
    }

    /// The handle that controls it.
    pub fn faults(&self) -> Faults {
        self.faults.clone()
    }
}

impl<S: Store> Store for FaultyStore<S> {
    fn apply<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Result<Vec<Reply>, StoreError>> {
        Box::pin(async move {
            if ops.first().is_some_and(|op| op.id.is_canary()) {
                return self.faults.ensure_up().map(|()| self.inner.apply(ops))?.await;
            }
            let no_reply = || StoreError::uncertain("the store did not answer (an injected fault)");
            match self.faults.next_fault(ops) {
                Fault::Pass => self.inner.apply(ops).await,
                Fault::Refuse => Err(refusal()),
                Fault::LoseRequest => Err(no_reply()),
                Fault::LoseReply => self.inner.apply(ops).await.and(Err(no_reply())),
                Fault::Hang => std::future::pending().await,
                Fault::Delay(span) => {
                    sleep(span).await;
                    self.inner.apply(ops).await
                }
                Fault::DelayReply(span) => {
                    let replies = self.inner.apply(ops).await;
                    sleep(span).await;
                    replies
                }
                Fault::ApplyLate(span) => {
                    let (store, ops) = (self.inner.clone(), ops.to_vec());
                    tokio::spawn(async move {
                        sleep(span).await;
                        store.apply(&ops).await
                    });
                    Err(no_reply())
                }
            }
        })
    }

    fn scan<'a>(&'a self, scan: &'a Scan) -> BoxFuture<'a, Result<Page, StoreError>> {
        Box::pin(async move { self.faults.ensure_up().map(|()| self.inner.scan(scan))?.await })
    }

    fn sweep(&self, limit: usize) -> BoxFuture<'_, Result<usize, StoreError>> {
        Box::pin(async move { self.faults.ensure_up().map(|()| self.inner.sweep(limit))?.await })
    }

    fn durability(&self) -> BoxFuture<'_, Result<Durability, StoreError>> {
        Box::pin(async move { self.faults.ensure_up().map(|()| self.inner.durability())?.await })
    }

    fn check_fitness(&self) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move { self.faults.ensure_up().map(|()| self.inner.check_fitness())?.await })
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    delegate::delegate! {
        to self.inner {
            fn is_volatile(&self) -> bool;
            fn generation(&self) -> u64;
            fn location(&self) -> String;
        }
    }
}

fn refusal() -> StoreError {
    StoreError::not_applied("the store is down (an injected fault)")
}

/// Controls a [`FaultyStore`], and logs its batches. Clones control the same store.
///
/// A batch's fault is chosen by [`down`](Self::down), else by [`once`](Self::once), else by
/// [`decide`](Self::decide). The closures run under the handle's lock, so they must not call it.
#[derive(Clone, derive_more::Debug)]
#[debug("Faults")]
pub struct Faults(Arc<Mutex<State>>);

type Decider = Box<dyn FnMut(&[Op]) -> Fault + Send>;
type Trigger = Box<dyn Fn(&Op) -> bool + Send>;

#[derive(Default)]
struct State {
    down: bool,
    waiting: Vec<(Fault, Trigger)>,
    decider: Option<Decider>,
    count: usize,
    log: VecDeque<Batch>,
}

impl Faults {
    /// Lets this closure decide about each batch from now on.
    pub fn decide(&self, decider: impl FnMut(&[Op]) -> Fault + Send + 'static) {
        self.0.lock().decider = Some(Box::new(decider));
    }

    /// Injects this fault into the next batch that has a matching operation. Several such faults are used in order.
    pub fn once(&self, fault: Fault, matches: impl Fn(&Op) -> bool + Send + 'static) {
        self.0.lock().waiting.push((fault, Box::new(matches)));
    }

    /// Applies the next batch that has a matching operation, and loses its reply.
    pub fn lose_next_reply_to(&self, matches: impl Fn(&Op) -> bool + Send + 'static) {
        self.once(Fault::LoseReply, matches);
    }

    /// Refuses all calls, also scans and sweeps.
    pub fn down(&self) {
        self.0.lock().down = true;
    }

    /// Ends [`down`](Self::down).
    pub fn up(&self) {
        self.0.lock().down = false;
    }

    /// Removes all faults, so that every new batch passes.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        (state.down, state.waiting, state.decider) = (false, Vec::new(), None);
    }

    /// How many batches have arrived.
    pub fn count(&self) -> usize {
        self.0.lock().count
    }

    /// The last 10,000 batches, oldest first.
    pub fn log(&self) -> Vec<Batch> {
        self.0.lock().log.iter().cloned().collect()
    }

    fn ensure_up(&self) -> Result<(), StoreError> {
        if self.0.lock().down { Err(refusal()) } else { Ok(()) }
    }

    fn next_fault(&self, ops: &[Op]) -> Fault {
        let mut state = self.0.lock();
        let fault = if state.down {
            Fault::Refuse
        } else if let Some(index) = state.waiting.iter().position(|(_, matches)| ops.iter().any(matches)) {
            state.waiting.remove(index).0
        } else {
            state.decider.as_mut().map_or(Fault::Pass, |decide| decide(ops))
        };
        state.count += 1;
        if state.log.len() == LOGGED_BATCHES {
            state.log.pop_front();
        }
        state.log.push_back(Batch { ops: ops.to_vec(), fault });
        fault
    }
}
