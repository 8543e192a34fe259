//! Bounds the memory of all buffered bodies together.
//!
//! Each buffer has a `Charge` against one `Budget`, of which the last eighth is a reserve, mainly for small requests.
//! Requests and replays that do not fit are refused. The response of work that has run is never refused, so it can
//! exceed the bound. New work is then refused, first for the callers and paths that those responses came from.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::problem::Problem;

/// Bodies up to this size may use all of the reserve, so that uploads do not lock payments out.
pub(crate) const SMALL_BODY: usize = 64 << 10;
/// Paths are counted by their hashes, so that they take no memory of their own.
const PATH_SLOTS: u16 = 4096;

#[derive(Debug)]
pub(crate) struct Budget {
    max_bytes: usize,
    used: AtomicUsize,
    /// The part of `used` that is requests and replays which came when only the reserve was left.
    in_reserve: AtomicUsize,
    /// The part that is responses of work which began when only the reserve was left.
    overdraft: AtomicUsize,
    /// The part that is responses, by their path.
    by_path: Box<[AtomicUsize]>,
}

impl Budget {
    pub(crate) fn new(max_bytes: usize) -> Arc<Self> {
        let by_path = (0..PATH_SLOTS).map(|_| AtomicUsize::new(0)).collect();
        Arc::new(Self { max_bytes, used: 0.into(), in_reserve: 0.into(), overdraft: 0.into(), by_path })
    }

    fn reserve(&self) -> usize {
        self.max_bytes / 8
    }

    /// The largest body that fits when nothing else is buffered.
    pub(crate) fn max_body_size(&self) -> usize {
        self.max_bytes - self.reserve()
    }

    /// Whether no more than the reserve is left.
    pub(crate) fn is_tight(&self) -> bool {
        self.used.load(Relaxed) > self.max_body_size()
    }

    /// Whether not even a small request fits.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.is_tight() && self.in_reserve.load(Relaxed) > self.reserve()
    }
}

/// Where the response to one request is counted: in its buffer, in its client's queue and on its way to the store.
#[derive(Clone, Debug)]
pub(crate) struct ResponseBudget {
    pub(crate) total: Arc<Budget>,
    slot: u16,
    is_overdraft: bool,
}

impl ResponseBudget {
    pub(crate) fn new(budget: &Arc<Budget>, path: &str, caller: &[u8]) -> Self {
        let mut hasher = DefaultHasher::new();
        caller.hash(&mut hasher);
        // A segment with a digit is most often an id, and `/exports/7` answers as `/exports/8` does.
        let is_name = |segment: &&str| !segment.bytes().any(|byte| byte.is_ascii_digit());
        path.split('/').filter(is_name).for_each(|segment| segment.hash(&mut hasher));
        let slot = hasher.finish() as u16 % PATH_SLOTS;
        Self { total: budget.clone(), slot, is_overdraft: budget.is_tight() }
    }

    /// Whether the request may start work, whose response can be of any size.
    pub(crate) fn has_room(&self) -> bool {
        let (budget, reserve) = (&self.total, self.total.reserve());
        !self.is_overdraft
            || (budget.by_path[usize::from(self.slot)].load(Relaxed) <= reserve / 4
                && budget.overdraft.load(Relaxed) <= reserve)
    }

    pub(crate) fn charge(&self) -> Charge {
        let kind = Kind::Response { slot: self.slot, is_overdraft: self.is_overdraft };
        Charge { budget: self.total.clone(), bytes: 0, kind }
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Ordinary,
    InReserve,
    Response { slot: u16, is_overdraft: bool },
}

impl Charge {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0, kind: Kind::Ordinary }
    }

    fn counters(&self) -> impl Iterator<Item = &AtomicUsize> {
        let budget = &*self.budget;
        let (first, second) = match self.kind {
            Kind::Ordinary => (None, None),
            Kind::InReserve => (Some(&budget.in_reserve), None),
            Kind::Response { slot, is_overdraft } => {
                (Some(&budget.by_path[usize::from(slot)]), is_overdraft.then_some(&budget.overdraft))
            }
        };
        [Some(&budget.used), first, second].into_iter().flatten()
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
        self.counters().for_each(|counter| _ = counter.fetch_add(more, Relaxed));
        if !self.budget.is_tight() {
            return true;
        }
        if self.kind == Kind::Ordinary {
            self.kind = Kind::InReserve;
            self.budget.in_reserve.fetch_add(bytes, Relaxed);
        }
        let share = if bytes <= SMALL_BODY { self.budget.reserve() } else { self.budget.reserve() / 2 };
        self.kind == Kind::InReserve && self.budget.in_reserve.load(Relaxed) <= share
    }

    /// Keeps the charge for as long as any part of `bytes` lives, such as in the queue of a client that never reads.
    pub(crate) fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged(Bytes, #[expect(dead_code, reason = "kept for its drop")] Charge);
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
            self.counters().for_each(|counter| _ = counter.fetch_sub(self.bytes, Relaxed));
        }
    }
}

/// Gathers a body. One that comes in a single chunk is not copied.
pub(crate) struct Buffer {
    only_chunk: Bytes,
    joined: Vec<u8>,
    /// The most that will be pushed, which bounds the capacity that is allocated.
    max_len: usize,
    charge: Charge,
}

impl Buffer {
    pub(crate) fn new(charge: Charge, max_len: usize) -> Self {
        Self { only_chunk: Bytes::new(), joined: Vec::new(), max_len, charge }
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
            let capacity = (needed + needed / 2).min(self.max_len).max(needed);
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
