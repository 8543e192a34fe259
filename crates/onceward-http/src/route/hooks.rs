//! The types of the closures and traits through which an application takes part in guarding a request.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use onceward::policy::ScopeSource;
use onceward::{BoxError, Fingerprint, Recovery, Unsettled};

use crate::wire::Problem;

/// A whole recipe for fingerprints, in place of the built-in one. What it gives is stored, so it must stay the same
/// for as long as keys are kept.
pub trait Recipe: Send + Sync + 'static {
    /// The request's fingerprint. Include the method and path, or a key reused on another route is replayed there.
    fn fingerprint(&self, request: &Parts, body: &[u8]) -> Fingerprint;

    /// Whether a request with the fingerprint `retry` repeats the one that stored `first`.
    fn matches(&self, first: &Fingerprint, retry: &Fingerprint) -> bool {
        first == retry
    }

    /// The answer to a request that does not, in place of `request_mismatch`.
    fn mismatch(&self, _request: &Parts) -> Option<Response<Bytes>> {
        None
    }
}

/// What a recover hook is asked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecoveryRequest {
    /// The attempt whose outcome is unknown.
    pub attempt: Unsettled,
    /// The retry, which has that attempt's caller and fingerprint.
    pub request: Request<Bytes>,
    /// The caller's scope, where there is one.
    pub scope: Option<Bytes>,
}

/// The answer from `scope.auth_url` or `scope.jwt`.
#[derive(Debug)]
pub enum Caller {
    /// The credentials belong to the caller with this name, which becomes the scope.
    Named(Bytes),
    /// They were refused, and the client gets this.
    Refused(Response<Bytes>),
    /// The caller is not known, for this reason.
    Unknown(Problem),
}

pub(crate) type Recovered = BoxFuture<'static, Result<Recovery<Response<Bytes>>, BoxError>>;
pub(crate) type RecoverHook = Arc<dyn Fn(RecoveryRequest) -> Recovered + Send + Sync>;
pub(crate) type RecoverUrlHook = Arc<dyn Fn(&str, RecoveryRequest) -> Recovered + Send + Sync>;
pub(crate) type AuthHook = Arc<dyn Fn(&ScopeSource, &Parts) -> BoxFuture<'static, Caller> + Send + Sync>;
pub(crate) type KeyHook = Arc<dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync>;
pub(crate) type ScopeHook = Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>;
pub(crate) type Canonicalizer = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;
