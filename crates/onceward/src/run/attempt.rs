//! One attempt at an operation, as the operation sees it.

use std::sync::Arc;
use std::time::Duration;

use crate::format::downstream_key;
use crate::runtime::{ClaimMode, ClaimState, Delivery, InFlightGuard, Leaseholder};

/// The attempt that is running. It is cheap to clone.
#[derive(Clone, derive_more::Debug)]
#[debug("Attempt({:?}, {})", self.key(), self.number())]
pub struct Attempt(pub(crate) Arc<ClaimState>);

impl Attempt {
    /// The caller's key.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// 1, unless this attempt took over from one whose outcome was unknown, or that failed after some steps. From then
    /// on no number repeats under the key.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// An idempotency key for a downstream API, in the form of a UUID. It is the same in every attempt, and differs
    /// between namespaces, operations and scopes.
    pub fn downstream_key(&self) -> String {
        downstream_key(&self.0.id, "")
    }

    /// Whether the lease has run out, was ended by a timeout or a drain, or has passed to another attempt. The key
    /// may then be unknown or running elsewhere, so start no further effect. A transaction has no lease to lose.
    pub fn is_lease_lost(&self) -> bool {
        self.0.lease.is_lost()
    }

    /// Returns once [`is_lease_lost`](Self::is_lease_lost) holds. Cancelling it has no effect.
    pub async fn lease_lost(&self) {
        self.0.lease.lost().await;
    }

    /// Ends the lease while the work goes on, as an entry point does after its `timeout`. The key is then unknown, and
    /// a result that still comes is accepted. It waits up to 4 seconds for the store, and goes on if it is cancelled.
    pub async fn end_lease(&self) {
        let claim = &self.0;
        if claim.mode != ClaimMode::Leased || !claim.lease.end() {
            return;
        }
        tracing::warn!(operation = claim.operation.name(), key = ?claim.key, "a handler has timed out, so its key is unknown");
        let (engine, id) = (claim.operation.engine.clone(), claim.id);
        let delivery = Delivery::new(InFlightGuard::add(&engine), claim.renewal(Duration::ZERO));
        delivery.send(move |_| engine.0.waiters.wake(&id)).await;
    }
}
