//! A value that is fetched on demand, by one task however many callers wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Shared;
use onceward::store::{BoxFuture, StoreError};
use parking_lot::Mutex;

use super::Purpose;

/// Says that a connection or a layout is not to be used for another call.
#[derive(Clone, Default)]
pub(super) struct Staleness(Arc<AtomicBool>);

impl Staleness {
    /// Marks it, and says whether that is news.
    pub(super) fn mark(&self) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }

    fn is_marked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Runs a closure unless it is defused first, so also when a future is dropped halfway.
pub(super) struct OnFailure<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> OnFailure<F> {
    pub(super) fn new(action: F) -> Self {
        Self(Some(action))
    }

    pub(super) fn defuse(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnFailure<F> {
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}

type Outcome<T> = Result<(T, Staleness), StoreError>;

struct Attempt<T> {
    outcome: Shared<BoxFuture<'static, Outcome<T>>>,
    /// Why the attempt before this one failed, if it did.
    after: Option<StoreError>,
}

pub(super) struct Renewable<T> {
    purpose: Purpose,
    latest: Mutex<Option<Attempt<T>>>,
}

impl<T: Clone + Send + Sync + 'static> Renewable<T> {
    pub(super) fn new(purpose: Purpose) -> Self {
        Self { purpose, latest: Mutex::new(None) }
    }

    /// The value, fetched anew if there is none or it is stale.
    pub(super) async fn get<F>(&self, fetch: impl FnOnce(Staleness) -> F) -> Outcome<T>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let outcome = {
            let mut latest = self.latest.lock();
            let attempt = match &mut *latest {
                None => latest.insert(self.start(fetch, None)),
                Some(attempt) => {
                    match attempt.outcome.peek() {
                        Some(Ok(fresh)) if !fresh.1.is_marked() => return Ok(fresh.clone()),
                        Some(ended) => *attempt = self.start(fetch, ended.as_ref().err().cloned()),
                        None => {}
                    }
                    attempt
                }
            };
            if let (Purpose::Cache, Some(failure)) = (self.purpose, &attempt.after) {
                return Err(failure.clone());
            }
            attempt.outcome.clone()
        };
        outcome.await
    }

    /// Marks the value stale, if there is one and `outdated` says so.
    pub(super) fn discard_if(&self, outdated: impl FnOnce(&T) -> bool) {
        let latest = self.latest.lock();
        if let Some(Ok((value, staleness))) = latest.as_ref().and_then(|attempt| attempt.outcome.peek())
            && outdated(value)
        {
            staleness.mark();
        }
    }

    fn start<F>(&self, fetch: impl FnOnce(Staleness) -> F, after: Option<StoreError>) -> Attempt<T>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let pause = after.as_ref().map(|_| match self.purpose {
            Purpose::Store { .. } => Duration::from_millis(50),
            Purpose::Cache => Duration::from_millis(500),
        });
        let staleness = Staleness::default();
        let fetching = fetch(staleness.clone());
        let outcome = async move {
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
            Ok((fetching.await?, staleness))
        };
        let outcome = outcome.boxed().shared();
        // It goes on when its callers give up, or a handshake slower than their timeout would never end.
        tokio::spawn(outcome.clone());
        Attempt { outcome, after }
    }
}
