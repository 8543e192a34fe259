//! `scope.auth_url`: the application says who a request's caller is.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, StatusCode};
use onceward_http::headers::is_grpc;
use onceward_http::{Caller, Code, Problem};

use super::client::{call, forwarded_headers};
use super::grpc;
use crate::upstream::Upstream;

const IDEMPOTENCY_SCOPE: HeaderName = HeaderName::from_static("idempotency-scope");
const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_SIZE: usize = 64 << 10;

pub(super) fn ask(client: Option<Arc<Upstream>>, request: &Parts) -> impl Future<Output = Caller> + use<> {
    let mut headers = forwarded_headers(request);
    // An endpoint that echoed headers would otherwise let the client name itself.
    headers.remove(IDEMPOTENCY_SCOPE);
    let is_grpc = is_grpc(&request.headers);
    async move {
        match caller(client, headers).await {
            Ok(Caller::Refused(answer)) if is_grpc => Caller::Refused(grpc::refusal(answer)),
            Ok(caller) => caller,
            Err(error) => {
                tracing::warn!("scope.auth_url gave no caller: {error:#}");
                unavailable()
            }
        }
    }
}

pub(super) fn unavailable() -> Caller {
    let detail = "the caller could not be identified just now, and nothing ran; retry with the same key";
    Caller::Unknown(Problem::new(Code::AuthUnavailable, detail))
}

async fn caller(client: Option<Arc<Upstream>>, headers: HeaderMap) -> anyhow::Result<Caller> {
    let answer = call(client, Method::GET, headers, Bytes::new(), MAX_RESPONSE_SIZE);
    let answer = tokio::time::timeout(TIMEOUT, answer).await.context("no answer in time")??;
    let names: Vec<_> = answer.headers().get_all(IDEMPOTENCY_SCOPE).iter().collect();
    match (answer.status(), &names[..]) {
        (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => Ok(Caller::Refused(answer)),
        (status, [name]) if status.is_success() && !name.is_empty() => {
            Ok(Caller::Named(Bytes::copy_from_slice(name.as_bytes())))
        }
        (status, _) if status.is_success() => {
            bail!("its answer needs one Idempotency-Scope header that names the caller")
        }
        (status, _) => bail!("it answered {status}"),
    }
}
