//! A thread that owns one connection and runs jobs on it, so that SQLite never blocks the async runtime.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use onceward::store::StoreError;
use tokio::sync::oneshot;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Runs jobs on its state one after another, and ends when it is dropped. Its queue is as long as its callers are
/// many, which the engine bounds.
pub(super) struct Worker<S> {
    jobs: mpsc::Sender<Job<S>>,
    /// The jobs of [`run`](Self::run) that are queued or running.
    unfinished: Arc<AtomicUsize>,
}

/// Tells a job whether its caller has stopped waiting.
pub(super) type IsCancelled<'a> = &'a dyn Fn() -> bool;

impl<S: Send + 'static> Worker<S> {
    pub(super) fn spawn(name: &str, mut state: S) -> Result<Self, StoreError> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut state)))
            .map_err(|error| StoreError::setup(format!("can't start a thread: {error}")))?;
        Ok(Self { jobs, unfinished: Arc::default() })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::Relaxed) == 0
    }

    /// Queues a job whose end nobody awaits.
    pub(super) fn post(&self, job: impl FnOnce(&mut S) + Send + 'static) {
        // If the thread has died, the job's channels close, and that tells whoever waits.
        _ = self.jobs.send(Box::new(job));
    }

    /// Runs a job and blocks until it has ended. It gives `None` if the thread has died.
    pub(super) fn run_blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Option<T> {
        let (answer, answered) = mpsc::channel();
        self.post(move |state| _ = answer.send(job(state)));
        answered.recv().ok()
    }

    /// Runs a job, unless this future is dropped before the job's turn.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S, IsCancelled<'_>) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (answer, answered) = oneshot::channel();
        let unfinished = self.unfinished.clone();
        unfinished.fetch_add(1, Ordering::Relaxed);
        self.post(move |state| {
            let outcome = (!answer.is_closed()).then(|| job(state, &|| answer.is_closed()));
            unfinished.fetch_sub(1, Ordering::Relaxed);
            if let Some(outcome) = outcome {
                _ = answer.send(outcome);
            }
        });
        answered.await.unwrap_or_else(|_| Err(StoreError::uncertain("the SQLite thread has stopped")))
    }
}
