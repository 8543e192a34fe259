//! Whether claims are likely to be of new keys, for which there is a shorter way that a replay would only lengthen.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// After a key was met that is not new, this many batches take the way that suits any key.
const WARY_BATCHES: u8 = 8;

/// It only chooses between ways that give the same replies.
#[derive(Default)]
pub(crate) struct Forecast(AtomicU8);

impl Forecast {
    pub(crate) fn expects_new_keys(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    pub(crate) fn note(&self, met_a_key: bool) {
        let wary = if met_a_key { WARY_BATCHES } else { self.0.load(Relaxed).saturating_sub(1) };
        self.0.store(wary, Relaxed);
    }
}
