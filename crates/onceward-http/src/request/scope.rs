//! Naming a request's caller.

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use onceward::policy::Code;

use crate::route::{Caller, ScopeFrom};
use crate::wire::Problem;

/// Why a request is refused before it reaches the engine.
#[derive(derive_more::From)]
pub(crate) enum Rejection {
    #[from]
    Problem(Problem),
    /// The application gave this response when it was asked who the caller is.
    Response(Box<Response<Bytes>>),
}

/// The caller's name, or the answer to a request that has none.
pub(crate) async fn find(source: &ScopeFrom, head: &Parts) -> Result<Bytes, Rejection> {
    let missing =
        |cause: String| Rejection::from(Problem::new(Code::ScopeMissing, format!("{cause}; nothing ran")));
    let scope = match source {
        ScopeFrom::Hook(hook) => hook(head).map(Bytes::from),
        ScopeFrom::Header(name) => {
            let mut lines = head.headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii());
            match lines.next().filter(|first| !first.is_empty()) {
                Some(first) if lines.all(|line| line == first) => Some(Bytes::copy_from_slice(first)),
                _ => return Err(missing(format!("the header {name} must name the caller, once"))),
            }
        }
        ScopeFrom::Client(source, ask) => match ask(source, head).await {
            Caller::Named(name) => Some(name),
            Caller::Refused(response) => return Err(Rejection::Response(Box::new(response))),
            Caller::Unknown(problem) => return Err(problem.into()),
        },
    };
    let unnamed = || missing("the request does not say who its caller is, so authenticate it".into());
    scope.filter(|scope| !scope.trim_ascii().is_empty()).ok_or_else(unnamed)
}

/// The caller's name in a key space that is no longer the route's. A request that it would refuse has no record there.
pub(super) async fn find_earlier(source: &ScopeFrom, head: &Parts) -> Result<Option<Bytes>, Rejection> {
    match find(source, head).await {
        Ok(scope) => Ok(Some(scope)),
        Err(Rejection::Problem(problem)) if problem.code() == Code::AuthUnavailable => Err(problem.into()),
        Err(_) => Ok(None),
    }
}
