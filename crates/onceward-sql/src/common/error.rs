//! Marks an error that came before any write.

use onceward::store::{StoreError, StoreErrorKind};

pub(crate) fn not_applied(error: StoreError) -> StoreError {
    error.with_kind(StoreErrorKind::NotApplied)
}
