//! Watches whether the store can be trusted: it is still set up to keep records, and still has them.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::batcher::BATCH_TIMEOUT;
use super::canaries::{self, Canaries, trial_write};
use super::single_flight::SingleFlight;
use super::timeout::{STORE_TIMEOUT, call_with_timeout, with_timeout};
use crate::format::Namespace;
use crate::store::{Action, Op, RecordId, Store, StoreError, StoreErrorKind};

const PERIOD: Duration = Duration::from_secs(2);
/// Any one canary shows the loss of everything, so a routine look reads only a few, in turn.
const CANARIES_PER_LOOK: usize = 8;
/// An engine that nobody has used for this long leaves its store alone. Its next claim waits for a check.
const IDLE_AFTER: Duration = Duration::from_secs(600);
const UNVERIFIED: u64 = u64::MAX;

/// Why new keys can't be served, from [`Admin::health`](crate::admin::Admin::health).
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unhealthy {
    /// The store does not answer.
    #[error("{0}")]
    Unavailable(StoreError),
    /// It answers reads and takes no new record, as a read-only replica or a full disk does.
    #[error("no key can be written: {0}")]
    Unwritable(StoreError),
    /// It is no longer set up to keep every record.
    #[error("{0}")]
    Unfit(StoreError),
    /// It has lost records that it had.
    #[error("{0}")]
    RecordsLost(StoreError),
}

impl Unhealthy {
    /// Its name in a health report.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unavailable(_) => "store_unavailable",
            Self::Unwritable(_) => "store_unwritable",
            Self::Unfit(_) => "store_unfit",
            Self::RecordsLost(_) => "store_lost_records",
        }
    }

    fn into_cause(self) -> StoreError {
        let (Self::Unavailable(cause)
        | Self::Unwritable(cause)
        | Self::Unfit(cause)
        | Self::RecordsLost(cause)) = self;
        cause
    }
}

pub(crate) struct Monitor {
    store: Arc<dyn Store>,
    is_volatile: bool,
    /// `None` for a volatile store inside this process, which has nothing to lose while the engine lives.
    canaries: Option<Canaries>,
    findings: Mutex<Findings>,
    /// Whether the findings forbid keyed calls. It spares them the lock.
    refuses: AtomicBool,
    /// The store's generation before the canaries were last found whole.
    verified: AtomicU64,
    is_running: AtomicBool,
    was_used: AtomicBool,
    fitness_check: SingleFlight<Result<(), StoreError>>,
    canary_check: SingleFlight<Result<(), Unhealthy>>,
    trial: SingleFlight<Result<(), StoreError>>,
}

#[derive(Default)]
struct Findings {
    unfit: Option<StoreError>,
    lost: Option<StoreError>,
}

impl Monitor {
    pub(super) fn new(store: &Arc<dyn Store>, namespace: &Namespace) -> Arc<Self> {
        let is_volatile = store.is_volatile();
        let is_embedded =
            is_volatile && store.apply_now(&Op { id: RecordId([0; 32]), action: Action::Read }).is_some();
        Arc::new(Self {
            store: store.clone(),
            is_volatile,
            canaries: (!is_embedded).then(|| Canaries::new(namespace)),
            findings: Mutex::default(),
            refuses: AtomicBool::new(false),
            verified: AtomicU64::new(UNVERIFIED),
            is_running: AtomicBool::new(false),
            was_used: AtomicBool::new(false),
            fitness_check: SingleFlight::new(),
            canary_check: SingleFlight::new(),
            trial: SingleFlight::new(),
        })
    }

    /// Keeps the background checks going. An engine may be built outside a runtime, or outlive one.
    pub(super) fn keep_running(self: &Arc<Self>) {
        if !self.was_used.load(Relaxed) {
            self.was_used.store(true, Relaxed);
        }
        if self.canaries.is_some()
            && !self.is_running.load(Relaxed)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.is_running.swap(true, SeqCst)
        {
            runtime.spawn(Task(Arc::downgrade(self)).run());
        }
    }

    /// Fails while the store is known to be unfit or to have lost records. It asks no server.
    pub(crate) fn require_healthy(self: &Arc<Self>) -> Result<(), StoreError> {
        self.keep_running();
        self.verdict().map_err(Unhealthy::into_cause)
    }

    /// Whether a claim that was just won came from the server whose canaries were checked.
    pub(crate) fn is_verified_for_claims(&self) -> bool {
        self.is_volatile || (self.is_verified() && !self.refuses.load(SeqCst))
    }

    /// Checks the canaries now.
    pub(crate) async fn verify(&self) -> Result<(), StoreError> {
        self.check_canaries().await.and_then(|()| self.verdict()).map_err(Unhealthy::into_cause)
    }

    /// Fails if a record may be missing only because the store has lost it. It writes nothing to a store that it has
    /// not used yet, which can't be seen to have lost anything.
    pub(crate) async fn rule_out_loss(&self) -> Result<(), StoreError> {
        if self.is_volatile || !self.canaries.as_ref().is_some_and(Canaries::are_known) {
            return Ok(());
        }
        match self.check_canaries().await {
            Ok(()) | Err(Unhealthy::Unwritable(_)) => Ok(()),
            Err(unhealthy) => Err(unhealthy.into_cause()),
        }
    }

    /// Checks everything now, in as long as a caller would wait.
    pub(crate) async fn health(self: &Arc<Self>) -> Result<(), Unhealthy> {
        self.keep_running();
        let deadline = Instant::now() + STORE_TIMEOUT;
        let left = || deadline.saturating_duration_since(Instant::now());
        let reading = async {
            let fitness = self.check_fitness().await.map_err(Unhealthy::Unavailable);
            Ok(self.check_canaries().await.and(fitness))
        };
        let read = with_timeout(left(), reading).await.map_err(Unhealthy::Unavailable);
        self.verdict()?;
        read??;
        with_timeout(left(), self.try_write()).await.map_err(Unhealthy::Unwritable)
    }

    pub(super) async fn try_write(&self) -> Result<(), StoreError> {
        self.trial.run(trial_write(&*self.store)).await
    }

    pub(crate) async fn accept_loss(&self) -> Result<(), StoreError> {
        let Some(canaries) = &self.canaries else { return Ok(()) };
        canaries.accept_loss(&*self.store).await?;
        self.check_canaries().await.map_err(Unhealthy::into_cause)
    }

    fn is_verified(&self) -> bool {
        let verified = self.verified.load(SeqCst);
        verified != UNVERIFIED && verified == self.store.generation()
    }

    fn verdict(&self) -> Result<(), Unhealthy> {
        if !self.refuses.load(SeqCst) {
            return Ok(());
        }
        match &*self.findings.lock() {
            Findings { unfit: Some(cause), .. } => Err(Unhealthy::Unfit(cause.clone())),
            Findings { lost: Some(cause), .. } => Err(Unhealthy::RecordsLost(cause.clone())),
            _ => Ok(()),
        }
    }

    /// Sets one finding, and says whether it was set before.
    fn note(&self, which: fn(&mut Findings) -> &mut Option<StoreError>, finding: Option<StoreError>) -> bool {
        let mut findings = self.findings.lock();
        let before = std::mem::replace(which(&mut findings), finding);
        self.refuses
            .store(!self.is_volatile && (findings.unfit.is_some() || findings.lost.is_some()), SeqCst);
        before.is_some()
    }

    /// An error is an outage, which leaves the last finding as it is.
    async fn check_fitness(&self) -> Result<(), StoreError> {
        let check = async {
            let finding = match call_with_timeout(BATCH_TIMEOUT, || self.store.check_fitness()).await {
                Err(error) if error.kind() != StoreErrorKind::Setup => return Err(error),
                outcome => outcome.err(),
            };
            match (self.note(|findings| &mut findings.unfit, finding.clone()), finding) {
                (false, Some(error)) if self.is_volatile => {
                    tracing::warn!(%error, "the volatile store is unfit")
                }
                (false, Some(error)) => {
                    tracing::error!(%error, "the store is unfit, so keyed calls are refused until it is mended");
                }
                (true, None) => tracing::info!("the store is fit again"),
                _ => {}
            }
            Ok(())
        };
        self.fitness_check.run(check).await
    }

    async fn check_canaries(&self) -> Result<(), Unhealthy> {
        let Some(canaries) = &self.canaries else { return Ok(()) };
        let check = async {
            let generation = self.store.generation();
            let outcome = self.count_and_plant(canaries).await;
            self.verified.store(if outcome.is_ok() { generation } else { UNVERIFIED }, SeqCst);
            outcome
        };
        self.canary_check.run(check).await
    }

    async fn count_and_plant(&self, canaries: &Canaries) -> Result<(), Unhealthy> {
        // Canaries are known only by reading them, since another engine may plant at the same time.
        for _ in 0..3 {
            let status = canaries.status(&*self.store).await.map_err(Unhealthy::Unavailable)?;
            if status.lost > 0 && self.is_volatile {
                tracing::warn!("the volatile store has lost its records, so their retries run again");
                canaries.forget();
            } else if status.lost > 0 {
                return Err(Unhealthy::RecordsLost(self.note_loss(status.lost)));
            } else if status.unplanted.is_empty() {
                if self.note(|findings| &mut findings.lost, None) {
                    tracing::info!(
                        "the store's records are back or their loss is accepted, so keyed calls resume"
                    );
                }
                return Ok(());
            } else {
                canaries::plant(&*self.store, &status.unplanted).await.map_err(Unhealthy::Unwritable)?;
            }
        }
        Err(Unhealthy::Unwritable(StoreError::uncertain("it does not show the records that it has taken")))
    }

    fn note_loss(&self, lost: usize) -> StoreError {
        let error = StoreError::setup(format!(
            "{} has lost records ({lost} of {} canaries are gone), so retries would run again. Restore its data, \
             or accept the loss with `onceward accept-loss` or `Admin::accept_loss`",
            self.store.location(),
            canaries::COUNT,
        ));
        if !self.note(|findings| &mut findings.lost, Some(error.clone())) {
            tracing::error!(%error, "the store has lost its records, so keyed calls are refused");
        }
        error
    }

    /// Failures are left to the calls that meet them, and to the next look.
    async fn look(&self, turn: usize) {
        let first = turn % (canaries::COUNT / CANARIES_PER_LOOK) * CANARIES_PER_LOOK;
        let is_unchanged = match self.canaries.as_ref().filter(|_| self.is_verified()) {
            Some(canaries) => canaries.are_unchanged(&*self.store, first..first + CANARIES_PER_LOOK).await,
            None => Ok(false),
        };
        if !matches!(is_unchanged, Ok(true)) {
            self.verified.store(UNVERIFIED, SeqCst);
            _ = self.check_canaries().await;
        }
        _ = self.check_fitness().await;
    }
}

/// Holds the monitor weakly, so that a dropped engine closes its store without waiting for a timer.
struct Task(Weak<Monitor>);

impl Task {
    async fn run(self) {
        let mut last_used = Instant::now();
        for turn in 0.. {
            let Some(monitor) = self.0.upgrade() else { return };
            if monitor.was_used.swap(false, Relaxed) {
                last_used = Instant::now();
            } else if last_used.elapsed() >= IDLE_AFTER && monitor.verdict().is_ok() {
                return;
            }
            monitor.look(turn).await;
            drop(monitor);
            sleep(PERIOD).await;
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(monitor) = self.0.upgrade() {
            monitor.verified.store(UNVERIFIED, SeqCst);
            monitor.is_running.store(false, SeqCst);
        }
    }
}
