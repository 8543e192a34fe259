//! The attempt, as a handler takes it.

use std::ops::Deref;

/// The attempt that a guarded request is running as: its key, its number, a key for downstream APIs, and its steps.
///
/// It is among the request's extensions, and is an extractor for axum and actix-web. Where the key is optional, take
/// an `Option<Attempt>`.
#[derive(Clone, Debug)]
pub struct Attempt(pub onceward::Attempt);

#[cfg(any(feature = "axum", feature = "actix"))]
impl Attempt {
    pub(crate) const MISSING: &str = "the handler takes an Attempt, but no IdempotencyLayer guards this request; \
                                      add the layer, or take an Option<Attempt>";
}

impl Deref for Attempt {
    type Target = onceward::Attempt;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

#[cfg(feature = "axum")]
mod in_axum {
    use std::convert::Infallible;

    use axum::extract::{FromRequestParts, OptionalFromRequestParts};
    use http::StatusCode;
    use http::request::Parts;

    use super::Attempt;

    impl<S: Sync> FromRequestParts<S> for Attempt {
        type Rejection = (StatusCode, &'static str);

        async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
            request.extensions.get().cloned().ok_or((StatusCode::INTERNAL_SERVER_ERROR, Self::MISSING))
        }
    }

    impl<S: Sync> OptionalFromRequestParts<S> for Attempt {
        type Rejection = Infallible;

        async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
            Ok(request.extensions.get().cloned())
        }
    }
}
