//! The extractor that gives a handler its attempt.

/// The attempt that a guarded request is running as: its key, its number, a key for downstream APIs, and its steps.
///
/// It is among the request's extensions, and is an extractor for axum and actix-web. Where the key is optional, take
/// an `Option<Attempt>`.
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Attempt(pub onceward::Attempt);

#[cfg(any(feature = "axum", feature = "actix"))]
impl Attempt {
    pub(crate) const MISSING: &str = "the handler takes an Attempt, but no IdempotencyLayer guards this request; \
                                      add the layer, or take an Option<Attempt>";
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Attempt {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(request: &mut http::request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        request.extensions.get().cloned().ok_or((http::StatusCode::INTERNAL_SERVER_ERROR, Self::MISSING))
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::OptionalFromRequestParts<S> for Attempt {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        request: &mut http::request::Parts,
        _: &S,
    ) -> Result<Option<Self>, Self::Rejection> {
        Ok(request.extensions.get().cloned())
    }
}
