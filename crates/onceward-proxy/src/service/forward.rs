//! The service inside the layer, which forwards a request to the upstream.
//!
//! If that fails, it answers with a problem whose code tells the layer whether the request may have had its effect.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body::Body;
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use onceward_http::headers::{is_grpc, is_upgrade};
use onceward_http::{Attempt, Code, IdempotencyLayer, Problem, RequestBody};
use tokio::io::AsyncWriteExt;

use crate::headers::{IDEMPOTENCY_ATTEMPT, add_forwarded, drop_hop_by_hop, prepare};
use crate::server::client_io::ClientIo;
use crate::upstream::{Failure, OutgoingBody, Protocol, Upstream, UpstreamBody};

type ClientResponse = Response<Either<UpstreamBody, Full<Bytes>>>;

/// Forwards the requests of one client connection.
pub(super) struct Forwarder {
    pub(super) layer: IdempotencyLayer,
    pub(super) upstream: Arc<Upstream>,
    pub(super) always_http2: bool,
    /// The client's address.
    pub(super) peer: HeaderValue,
}

impl Forwarder {
    pub(super) async fn forward(self: Arc<Self>, request: Request<RequestBody<Incoming>>) -> ClientResponse {
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            let mut refusal = Response::new(Either::Right(Full::from("this proxy opens no tunnels\n")));
            *refusal.status_mut() = StatusCode::NOT_IMPLEMENTED;
            return refusal;
        }
        let (summary, timeout) = (summarize(&head), self.layer.settings(&head).timeout);
        let upgrade = take_upgrade(&mut head);
        let wants_http2 = self.always_http2 || (head.version == Version::HTTP_2 && is_grpc(&head.headers));
        let protocol = if wants_http2 && upgrade.is_none() { Protocol::Http2 } else { Protocol::Http1 };

        let attempt = head.extensions.get::<Attempt>().map(|attempt| attempt.number());
        prepare(&mut head);
        add_forwarded(&mut head.headers, &self.peer);
        if let Some(number) = attempt {
            head.headers.insert(IDEMPOTENCY_ATTEMPT, number.into());
        }
        match body.size_hint().exact() {
            Some(length) if body.is_buffered() => {
                drop(head.headers.insert(header::CONTENT_LENGTH, length.into()))
            }
            // Without this header, hyper would assume that a GET has no body.
            None if protocol == Protocol::Http1 && !body.is_end_stream() => {
                head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            _ => {}
        }
        if let Some((_, wanted)) = &upgrade {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            head.headers.insert(header::UPGRADE, wanted.clone());
        }
        let Some(uri) = self.upstream.uri_for(&head.uri) else {
            let problem =
                Problem::new(Code::UpstreamUnreachable, "the request's target is too long to forward");
            return self.error_response(summary, problem.with_retryable(false));
        };
        head.uri = uri;

        match self
            .upstream
            .send(Request::from_parts(head, OutgoingBody::from_client(body)), protocol, timeout)
            .await
        {
            Ok(response) => to_client_response(response, upgrade.map(|(client, _)| client)),
            Err(failure) => {
                tracing::warn!(path = ?summary.uri.path(), "the upstream failed: {failure}");
                self.error_response(summary, problem_for(&failure, attempt.is_some()))
            }
        }
    }

    /// The problem's code, and not its status, decides what happens to the key.
    fn error_response(&self, summary: Parts, problem: Problem) -> ClientResponse {
        let has_body = summary.method != Method::HEAD;
        let answer = self.layer.answer(&summary, problem);
        answer.map(|body| Either::Right(if has_body { Full::new(body) } else { Full::default() }))
    }
}

/// Copies only the parts of a request's head that decide the format of an error response.
fn summarize(head: &Parts) -> Parts {
    let mut summary = Request::new(()).into_parts().0;
    (summary.method, summary.uri, summary.version) = (head.method.clone(), head.uri.clone(), head.version);
    if let Some(content_type) = head.headers.get(header::CONTENT_TYPE) {
        summary.headers.insert(header::CONTENT_TYPE, content_type.clone());
    }
    summary
}

fn problem_for(failure: &Failure, is_guarded: bool) -> Problem {
    let (status, cause) = match failure {
        Failure::NotSent(_) => {
            let detail = "the API could not be reached, and nothing ran; send the same request again";
            return Problem::new(Code::UpstreamUnreachable, detail);
        }
        Failure::Lost(_) => (StatusCode::BAD_GATEWAY, "the connection to the API broke"),
        Failure::TimedOut(_) => (StatusCode::GATEWAY_TIMEOUT, "the API gave no answer in time"),
    };
    let remedy =
        if is_guarded { "do not repeat it under a new key" } else { "no key guards it against a second run" };
    let detail = format!("{cause} after the request was sent, so it may have had its effect; {remedy}");
    let problem = Problem::new(Code::OutcomeUnknown, detail).with_status(status);
    // Without a key, a retry would run the request a second time.
    if is_guarded { problem } else { problem.with_retryable(false) }
}

/// If the client asks for an upgrade, returns its side of the connection and the protocols that it names.
fn take_upgrade(head: &mut Parts) -> Option<(OnUpgrade, HeaderValue)> {
    let wanted = head.headers.get(header::UPGRADE).filter(|_| is_upgrade(&head.headers))?.clone();
    Some((head.extensions.remove()?, wanted))
}

fn to_client_response(mut response: Response<UpstreamBody>, client: Option<OnUpgrade>) -> ClientResponse {
    *response.version_mut() = Version::HTTP_11;
    match client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        Some(client) => drop(tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response)))),
        None => drop_hop_by_hop(response.headers_mut()),
    }
    response.map(Either::Left)
}

async fn tunnel(client: OnUpgrade, upstream: OnUpgrade) -> Option<()> {
    let (client, upstream) = tokio::try_join!(client, upstream).ok()?;
    let client = hyper_util::server::conn::auto::upgrade::downcast::<TokioIo<ClientIo>>(client).ok()?;
    let ((mut socket, _permit), mut upstream) = (client.io.into_inner().into_parts(), TokioIo::new(upstream));
    upstream.write_all(&client.read_buf).await.ok()?;
    tokio::io::copy_bidirectional(&mut socket, &mut upstream).await.ok().map(drop)
}
