//! Changes the kind of an error, and keeps it as the source so that the driver's error can still be reached.

use onceward::store::{StoreError, StoreErrorKind};

pub(crate) fn not_applied(error: StoreError) -> StoreError {
    with_kind(StoreErrorKind::NotApplied, error)
}

pub(crate) fn with_kind(kind: StoreErrorKind, error: StoreError) -> StoreError {
    if error.kind() == kind { error } else { StoreError::new(kind, &error).with_source(error) }
}
