//! Timeouts on calls to a store or a cache.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

use crate::store::StoreError;

/// The longest that a caller waits for the store, at the claim and again at the completion.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(4);

/// Makes a call to a store or a cache with a timeout, and takes a panic in it for a failure.
pub(super) async fn call_with_timeout<T, Call: Future<Output = Result<T, StoreError>>>(
    max_wait: Duration,
    call: impl FnOnce() -> Call,
) -> Result<T, StoreError> {
    let caught = AssertUnwindSafe(async { call().await }).catch_unwind();
    let panicked = |_| Err(StoreError::uncertain("it panicked"));
    with_timeout(max_wait, caught.map(|outcome| outcome.unwrap_or_else(panicked))).await
}

/// Puts a timeout on a store call. As an `async fn` it would take room for the call twice.
pub(crate) fn with_timeout<T>(
    max_wait: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> impl Future<Output = Result<T, StoreError>> {
    let late = move |_| Err(StoreError::uncertain(format!("no answer within {max_wait:.1?}")));
    tokio::time::timeout(max_wait, call).map(move |outcome| outcome.unwrap_or_else(late))
}
