//! The service inside the layer: it sends a request to the upstream, and says what is known if that fails.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use http_body::Body;
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use onceward_http::headers::{is_grpc, is_upgrade};
use onceward_http::{Attempt, Code, IdempotencyLayer, Problem, RequestBody};
use tokio::io::AsyncWriteExt;

use super::client_io::ClientIo;
use super::headers::{IDEMPOTENCY_ATTEMPT, add_forwarded, drop_hop_by_hop, peer_value, prepare};
use super::upstream::{Failure, OutgoingBody, Protocol, Upstream, UpstreamBody};

type Answer = Response<Either<UpstreamBody, Full<Bytes>>>;

#[derive(Clone)]
pub(super) struct Forwarder {
    layer: IdempotencyLayer,
    upstream: Arc<Upstream>,
    always_http2: bool,
}

/// The forwarder of one client connection.
#[derive(Clone)]
pub(super) struct Forward(Arc<(Forwarder, HeaderValue)>);

impl Forwarder {
    pub(super) fn new(layer: IdempotencyLayer, upstream: Arc<Upstream>, always_http2: bool) -> Self {
        Self { layer, upstream, always_http2 }
    }

    pub(super) fn layer(&self) -> &IdempotencyLayer {
        &self.layer
    }

    pub(super) fn for_peer(&self, peer: IpAddr) -> Forward {
        Forward(Arc::new((self.clone(), peer_value(peer))))
    }

    async fn forward(&self, request: Request<RequestBody<Incoming>>, peer: &HeaderValue) -> Answer {
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            let mut refusal = Response::new(Either::Right(Full::from("this proxy opens no tunnels\n")));
            *refusal.status_mut() = StatusCode::NOT_IMPLEMENTED;
            return refusal;
        }
        let (asked, timeout) = (Asked::of(&head), self.layer.settings(&head).timeout);
        let upgrade = take_upgrade(&mut head);
        let wants_http2 = self.always_http2 || (head.version == Version::HTTP_2 && is_grpc(&head.headers));
        let protocol = if wants_http2 && upgrade.is_none() { Protocol::Http2 } else { Protocol::Http1 };

        let attempt = head.extensions.get::<Attempt>().map(|attempt| attempt.number());
        prepare(&mut head);
        add_forwarded(&mut head.headers, peer);
        if let Some(number) = attempt {
            head.headers.insert(IDEMPOTENCY_ATTEMPT, number.into());
        }
        match body.size_hint().exact() {
            Some(length) if body.is_buffered() => {
                drop(head.headers.insert(header::CONTENT_LENGTH, length.into()))
            }
            // Without it hyper would take a GET to have no body.
            None if protocol == Protocol::Http1 && !body.is_end_stream() => {
                head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
            _ => {}
        }
        if let Some((_, wanted)) = &upgrade {
            announce_upgrade(&mut head.headers, wanted.clone());
        }
        let Some(uri) = self.upstream.uri_for(&head.uri) else {
            let problem =
                Problem::new(Code::UpstreamUnreachable, "the request's target is too long to forward");
            return self.own_answer(asked, problem.with_retryable(false));
        };
        head.uri = uri;

        match self
            .upstream
            .send(Request::from_parts(head, OutgoingBody::from_client(body)), protocol, timeout)
            .await
        {
            Ok(response) => pass_back(response, upgrade.map(|(client, _)| client)),
            Err(failure) => {
                tracing::warn!(path = ?asked.uri.path(), "the upstream failed: {failure}");
                self.own_answer(asked, explain(&failure, attempt.is_some()))
            }
        }
    }

    /// The problem's code decides what becomes of the key, whatever status it is given.
    fn own_answer(&self, asked: Asked, problem: Problem) -> Answer {
        let has_body = asked.method != Method::HEAD;
        let answer = self.layer.answer(&asked.into_parts(), problem);
        answer.map(|body| Either::Right(if has_body { Full::new(body) } else { Full::default() }))
    }
}

impl tower::Service<Request<RequestBody<Incoming>>> for Forward {
    type Response = Answer;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Answer, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<RequestBody<Incoming>>) -> Self::Future {
        let shared = self.0.clone();
        Box::pin(async move { Ok(shared.0.forward(request, &shared.1).await) })
    }
}

/// As much of a request as choosing the form of the proxy's own answer needs.
struct Asked {
    method: Method,
    uri: Uri,
    version: Version,
    content_type: Option<HeaderValue>,
}

impl Asked {
    fn of(head: &Parts) -> Self {
        let content_type = head.headers.get(header::CONTENT_TYPE).cloned();
        Self { method: head.method.clone(), uri: head.uri.clone(), version: head.version, content_type }
    }

    fn into_parts(self) -> Parts {
        let mut head = Request::new(()).into_parts().0;
        (head.method, head.uri, head.version) = (self.method, self.uri, self.version);
        head.headers.extend(self.content_type.map(|value| (header::CONTENT_TYPE, value)));
        head
    }
}

fn explain(failure: &Failure, is_guarded: bool) -> Problem {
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
    // What settles an unknown key does nothing for a request that has none.
    if is_guarded { problem } else { problem.with_retryable(false) }
}

/// The client's side of an upgrade that it asks for, and the protocols that it names.
fn take_upgrade(head: &mut Parts) -> Option<(OnUpgrade, HeaderValue)> {
    let wanted = head.headers.get(header::UPGRADE).filter(|_| is_upgrade(&head.headers))?.clone();
    Some((head.extensions.remove()?, wanted))
}

fn announce_upgrade(headers: &mut http::HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

fn pass_back(mut response: Response<UpstreamBody>, client: Option<OnUpgrade>) -> Answer {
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
    let ((mut socket, _seat), mut upstream) = (client.io.into_inner().into_parts(), TokioIo::new(upstream));
    upstream.write_all(&client.read_buf).await.ok()?;
    tokio::io::copy_bidirectional(&mut socket, &mut upstream).await.ok().map(drop)
}
