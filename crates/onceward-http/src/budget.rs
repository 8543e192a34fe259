//! The bound on all buffered bodies together, and buffers that count against it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::Problem;

/// Bodies up to this size may use a reserve that larger ones can't, so that uploads do not lock payments out.
pub(crate) const SMALL_BODY: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Budget {
    used: AtomicUsize,
    most: usize,
}

impl Budget {
    pub(crate) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), most })
    }

    /// The largest body that fits when nothing else is buffered.
    pub(crate) fn largest_body(&self) -> usize {
        self.most - self.most / 8
    }

    /// Whether no more than the reserve for small bodies is left.
    pub(crate) fn is_tight(&self) -> bool {
        self.used.load(Relaxed) > self.largest_body()
    }

    /// Responses can bring this about, since work that has run is never refused.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.used.load(Relaxed) > self.most
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Charge {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    /// Charges large `bytes` for as long as they live, if the budget covers them.
    pub(crate) fn cover(budget: &Arc<Budget>, bytes: Bytes) -> Result<Bytes, Problem> {
        if bytes.len() <= SMALL_BODY {
            return Ok(bytes);
        }
        let mut charge = Self::new(budget);
        if charge.raise_to(bytes.len()) { Ok(charge.attach(bytes)) } else { Err(Problem::over_budget()) }
    }

    /// Raises the charge to `bytes`, and says whether the budget covers it.
    pub(crate) fn raise_to(&mut self, bytes: usize) -> bool {
        let Some(more) = bytes.checked_sub(self.bytes).filter(|more| *more > 0) else { return true };
        self.bytes = bytes;
        let most = if bytes <= SMALL_BODY { self.budget.most } else { self.budget.largest_body() };
        self.budget.used.fetch_add(more, Relaxed) + more <= most
    }

    /// Keeps the charge for as long as any part of `bytes` lives, such as in the queue of a client that never reads.
    pub(crate) fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged(Bytes, #[expect(dead_code, reason = "held for its drop")] Charge);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        if bytes.len() <= SMALL_BODY { bytes } else { Bytes::from_owner(Charged(bytes, self)) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// Gathers a body. One that comes in a single chunk is not copied.
pub(crate) struct Buffer {
    only_chunk: Bytes,
    joined: Vec<u8>,
    /// The size that it will not pass, so that it does not grow past that either.
    ceiling: usize,
    charge: Charge,
}

impl Buffer {
    pub(crate) fn new(budget: &Arc<Budget>, ceiling: usize) -> Self {
        Self { only_chunk: Bytes::new(), joined: Vec::new(), ceiling, charge: Charge::new(budget) }
    }

    pub(crate) fn len(&self) -> usize {
        self.only_chunk.len() + self.joined.len()
    }

    /// Adds a chunk, and says whether the budget covers it. Only bytes that have come are charged, so that a sender
    /// can't take the budget by announcing a length.
    pub(crate) fn push(&mut self, chunk: Bytes) -> bool {
        if self.len() == 0 {
            self.only_chunk = chunk;
            return self.charge.raise_to(self.len());
        }
        let needed = self.len() + chunk.len();
        if needed > self.joined.capacity() {
            let capacity = (needed + needed / 2).min(self.ceiling).max(needed);
            self.joined.reserve_exact(capacity - self.joined.len());
        }
        self.joined.extend_from_slice(&std::mem::take(&mut self.only_chunk));
        self.joined.extend_from_slice(&chunk);
        self.charge.raise_to(self.joined.capacity())
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        if self.joined.is_empty() { &self.only_chunk } else { &self.joined }
    }

    pub(crate) fn copy(&self) -> Bytes {
        if self.joined.is_empty() { self.only_chunk.clone() } else { Bytes::copy_from_slice(&self.joined) }
    }

    pub(crate) fn finish(self) -> (Bytes, Charge) {
        (if self.joined.is_empty() { self.only_chunk } else { self.joined.into() }, self.charge)
    }
}
