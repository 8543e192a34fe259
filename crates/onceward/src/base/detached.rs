//! Work that outlives whoever waits for it.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::aliases::BoxFuture;

/// A future that runs on its caller's task, and moves to a task of its own if it is dropped unfinished. That costs
/// less than spawning it at once.
pub struct Detached<T: 'static>(Option<BoxFuture<'static, T>>);

impl<T> Detached<T> {
    /// Wraps `work`.
    pub fn new(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Some(Box::pin(work)))
    }
}

impl<T> Future for Detached<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        // Taken out while it is polled, so that one that has panicked is not polled again.
        let Some(mut work) = self.0.take() else { return Poll::Pending };
        let poll = work.as_mut().poll(context);
        if poll.is_pending() {
            self.0 = Some(work);
        }
        poll
    }
}

impl<T> Drop for Detached<T> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { drop(work.await) });
        }
    }
}
