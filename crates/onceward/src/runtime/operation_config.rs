//! All that an operation is apart from its engine, so that an engine can keep some without a reference to itself.

use std::sync::Arc;
use std::time::Duration;

use crate::policy::Settings;
use crate::store::BoxFuture;

type ConflictHandler = dyn Fn(Conflict) -> BoxFuture<'static, ConflictAction> + Send + Sync;

#[derive(Clone)]
pub(crate) struct OperationConfig {
    pub(crate) name: Box<str>,
    pub(crate) settings: Settings,
    pub(crate) conflict_handler: Option<Arc<ConflictHandler>>,
    pub(crate) resumable: bool,
}

impl OperationConfig {
    pub(crate) fn new(name: &str, settings: Settings) -> Self {
        Self { name: name.into(), settings, conflict_handler: None, resumable: false }
    }
}

/// A duplicate that has found the first call still running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conflict {
    /// The key.
    pub key: String,
    /// How many times this duplicate has found that, from 1.
    pub tries: u32,
    /// How long ago it arrived.
    pub waited: Duration,
}

/// What a conflict handler wants done. No wait goes past the `wait` settings' limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConflictAction {
    /// Refuse it as in progress.
    Reject,
    /// Wait by the `wait` settings.
    Wait,
    /// Try again after this long, or sooner if the first call ends in this process.
    RetryIn(Duration),
}
