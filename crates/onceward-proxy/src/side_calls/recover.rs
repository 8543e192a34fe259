//! `recover_url`: the application says what became of a request whose outcome is unknown.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};
use onceward::{BoxError, Recovery};
use onceward_http::RecoveryRequest;
use onceward_http::headers::is_grpc;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::client::{call, forwarded_headers};
use super::grpc;
use crate::headers::IDEMPOTENCY_RECOVERY;
use crate::upstream::Upstream;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const MAX_RESPONSE_SIZE: usize = 16 << 20;

#[derive(Serialize)]
struct Question<'a> {
    key: &'a str,
    attempt: u32,
    claimed_at: String,
    scope: Option<std::borrow::Cow<'a, str>>,
    method: &'a str,
    path: &'a str,
    query: Option<&'a str>,
    content_type: Option<&'a str>,
    content_encoding: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

/// A misspelt member would settle the key with a wrong response for good, so it is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer<'a> {
    outcome: Outcome,
    status: Option<u16>,
    #[serde(default)]
    headers: BTreeMap<String, Lines>,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
    body_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Done,
    NotDone,
    Unknown,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Lines {
    One(String),
    Several(Vec<String>),
}

pub(crate) async fn ask(
    client: Option<Arc<Upstream>>,
    question: RecoveryRequest,
) -> Result<Recovery<Response<Bytes>>, BoxError> {
    exchange(client, question).await.map_err(|error| format!("recover_url: {error:#}").into())
}

async fn exchange(
    client: Option<Arc<Upstream>>,
    asked: RecoveryRequest,
) -> anyhow::Result<Recovery<Response<Bytes>>> {
    let (head, body) = asked.request.into_parts();
    let (is_grpc, mut headers) = (is_grpc(&head.headers), forwarded_headers(&head));
    let (body, is_compressed) = if is_grpc { grpc::message(&body) } else { (&body[..], false) };
    if !is_compressed {
        headers.remove(grpc::GRPC_ENCODING);
    }
    let text = str::from_utf8(body).ok().filter(|_| !is_grpc);
    let header_text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let question = serde_json::to_vec(&Question {
        key: &asked.attempt.key,
        attempt: asked.attempt.attempt,
        claimed_at: asked.attempt.claimed_at.to_string(),
        scope: asked.scope.as_deref().map(String::from_utf8_lossy),
        method: head.method.as_str(),
        path: head.uri.path(),
        query: head.uri.query(),
        content_type: header_text(header::CONTENT_TYPE),
        content_encoding: header_text(header::CONTENT_ENCODING),
        body: text,
        body_base64: text.is_none().then(|| BASE64_STANDARD.encode(body)),
    })?;
    headers.insert(IDEMPOTENCY_RECOVERY, HeaderValue::from_static("true"));
    headers.insert(header::CONTENT_TYPE, JSON);
    headers.insert(header::ACCEPT, JSON);

    let answer = call(client, Method::POST, headers, question.into(), MAX_RESPONSE_SIZE).await?;
    ensure!(answer.status() == StatusCode::OK, "it answered {}", answer.status());
    // serde's own message may quote the body.
    let invalid = |error: serde_json::Error| {
        anyhow!("its JSON does not fit the protocol, at column {}", error.column())
    };
    let answer: Answer<'_> = serde_json::from_slice(answer.body()).map_err(invalid)?;
    Ok(match answer.outcome {
        Outcome::Done if is_grpc => {
            let is_plain = answer.body.is_none() && answer.status.is_none_or(|status| status == 200);
            ensure!(
                is_plain,
                "a gRPC reply has its message in body_base64, and any status in the header grpc-status"
            );
            Recovery::Done(grpc::reply(Answer { status: Some(200), ..answer }.into_response()?)?)
        }
        Outcome::Done => Recovery::Done(answer.into_response()?),
        Outcome::NotDone => Recovery::NotDone,
        Outcome::Unknown => Recovery::CantTell,
    })
}

impl Answer<'_> {
    fn into_response(self) -> anyhow::Result<Response<Bytes>> {
        let status = self
            .status
            .filter(|status| (200..600).contains(status))
            .context("done needs a status from 200 to 599")?;
        let mut headers = HeaderMap::new();
        for (name, lines) in self.headers {
            let lines = match lines {
                Lines::One(line) => vec![line],
                Lines::Several(lines) => lines,
            };
            for line in lines {
                headers.try_append(HeaderName::try_from(&name)?, line.try_into()?)?;
            }
        }
        let body = match (self.body.map(RawValue::get), self.body_base64) {
            (Some(_), Some(_)) => bail!("it has both body and body_base64"),
            (Some(string), None) if string.starts_with('"') => serde_json::from_str::<String>(string)?.into(),
            (Some(json), None) => {
                headers.entry(header::CONTENT_TYPE).or_insert(JSON);
                Bytes::copy_from_slice(json.as_bytes())
            }
            (None, encoded) => {
                BASE64_STANDARD.decode(encoded.unwrap_or_default()).context("body_base64")?.into()
            }
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status.try_into()?, headers);
        Ok(response)
    }
}
