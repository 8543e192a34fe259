//! A value that is fetched on demand, by one task however many callers wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Shared;
use onceward::store::{BoxFuture, StoreError};
use parking_lot::Mutex;

use crate::options::Purpose;

/// Says that a connection or a layout is not to be used for another call.
#[derive(Clone, Default)]
pub(super) struct StaleFlag(Arc<AtomicBool>);

impl StaleFlag {
    /// Marks it, and says whether that is news.
    pub(super) fn mark(&self) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }

    fn is_marked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

type Outcome<T> = Result<(T, StaleFlag), StoreError>;

struct Attempt<T> {
    outcome: Shared<BoxFuture<'static, Outcome<T>>>,
    /// Why the attempt before this one failed, if it did.
    after: Option<StoreError>,
}

pub(super) struct Refreshable<T> {
    purpose: Purpose,
    latest: Mutex<Option<Attempt<T>>>,
}

impl<T: Clone + Send + Sync + 'static> Refreshable<T> {
    pub(super) fn new(purpose: Purpose) -> Self {
        Self { purpose, latest: Mutex::new(None) }
    }

    /// The value, fetched anew if there is none or it is stale.
    pub(super) async fn get<F>(&self, fetch: impl FnOnce(StaleFlag) -> F) -> Outcome<T>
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
        if let Some(Ok((value, stale))) = latest.as_ref().and_then(|attempt| attempt.outcome.peek())
            && outdated(value)
        {
            stale.mark();
        }
    }

    fn start<F>(&self, fetch: impl FnOnce(StaleFlag) -> F, after: Option<StoreError>) -> Attempt<T>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let pause = after.as_ref().map(|_| match self.purpose {
            Purpose::Store { .. } => Duration::from_millis(50),
            Purpose::Cache => Duration::from_millis(500),
        });
        let stale = StaleFlag::default();
        let fetching = fetch(stale.clone());
        let outcome = async move {
            if let Some(pause) = pause {
                tokio::time::sleep(pause).await;
            }
            Ok((fetching.await?, stale))
        };
        let outcome = outcome.boxed().shared();
        // It goes on when its callers give up, or a handshake slower than their timeout would never end.
        tokio::spawn(outcome.clone());
        Attempt { outcome, after }
    }
}
