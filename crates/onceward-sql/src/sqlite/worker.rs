//! A thread that owns one connection.

use std::sync::mpsc;

use onceward::store::StoreError;
use tokio::sync::oneshot;

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Runs jobs on its state one after another, and ends when it is dropped. Its queue is as long as its callers are
/// many, which the engine bounds.
pub(super) struct Worker<S> {
    jobs: mpsc::Sender<Job<S>>,
}

/// Tells a job whether its caller has gone.
pub(super) type Gone<'a> = &'a dyn Fn() -> bool;

impl<S: Send + 'static> Worker<S> {
    pub(super) fn spawn(name: &str, mut state: S) -> Result<Self, StoreError> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut state)))
            .map_err(|error| StoreError::setup(format!("can't start a thread: {error}")))?;
        Ok(Self { jobs })
    }

    /// Queues a job whose end nobody awaits.
    pub(super) fn post(&self, job: impl FnOnce(&mut S) + Send + 'static) {
        // If the thread has died, the job's channels close, and that tells whoever waits.
        _ = self.jobs.send(Box::new(job));
    }

    /// Runs a job, unless this future is dropped before the job's turn.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut S, Gone<'_>) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (answer, answered) = oneshot::channel();
        self.post(move |state| {
            if !answer.is_closed() {
                let outcome = job(state, &|| answer.is_closed());
                _ = answer.send(outcome);
            }
        });
        answered.await.unwrap_or_else(|_| Err(StoreError::uncertain("the SQLite thread has stopped")))
    }
}
