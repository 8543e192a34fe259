//! How a store fails.

use std::fmt;
use std::sync::Arc;

/// A failed store call. Its text names the cause and never holds a password.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[display("{message}")]
pub struct StoreError {
    kind: StoreErrorKind,
    message: Arc<str>,
    // A driver's error may quote a row.
    #[debug(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// What a failed call may have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreErrorKind {
    /// Nothing was written and nothing will be: there was no connection, or the store rolled back.
    NotApplied,
    /// The writes may have been applied, or may yet be: a timeout, or a connection that broke.
    Uncertain,
    /// The open transaction lost a conflict (a serialization failure or a deadlock) and must be run again.
    Restart,
    /// The store can't be used as it is set up: a bad URL, a newer schema, a server that may forget.
    Setup,
}

impl std::error::Error for StoreError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl StoreError {
    /// An error of this kind.
    pub fn new(kind: StoreErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, message: cause.to_string().into(), source: None }
    }

    /// Keeps the driver's own error as its [`source`](std::error::Error::source), for callers to inspect.
    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// The same error as another kind, where a store knows better what the call may have done.
    pub fn with_kind(self, kind: StoreErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// See [`StoreErrorKind::NotApplied`].
    pub fn not_applied(cause: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::NotApplied, cause)
    }

    /// See [`StoreErrorKind::Uncertain`].
    pub fn uncertain(cause: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::Uncertain, cause)
    }

    /// See [`StoreErrorKind::Setup`].
    pub fn setup(cause: impl fmt::Display) -> Self {
        Self::new(StoreErrorKind::Setup, cause)
    }

    /// What the call may have done.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}
