//! Sends a side call, and derives its headers from the client's request.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, Request, Response, header};
use http_body_util::{BodyExt, Limited};

use crate::headers::{add_forwarded, drop_hop_by_hop, peer_value, prepare};
use crate::upstream::{OutgoingBody, Protocol, Upstream};

const ORIGINAL_METHOD: HeaderName = HeaderName::from_static("x-original-method");
const ORIGINAL_URI: HeaderName = HeaderName::from_static("x-original-uri");
/// It never fires, because each caller puts a shorter timeout on the whole call.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

/// The client's address, among its request's extensions.
#[derive(Clone)]
pub(crate) struct Peer(pub(crate) IpAddr);

/// The client's headers, including its credentials, without those that describe a request or response body.
pub(super) fn forwarded_headers(request: &Parts) -> HeaderMap {
    let mut request = request.clone();
    prepare(&mut request);
    if let Some(Peer(peer)) = request.extensions.get() {
        add_forwarded(&mut request.headers, &peer_value(*peer));
    }
    let mut headers = HeaderMap::new();
    for (name, value) in &request.headers {
        let is_about_bodies = name.as_str().starts_with("content-") || name.as_str().starts_with("if-");
        if !is_about_bodies
            && ![header::HOST, header::ACCEPT_ENCODING, header::RANGE, header::TE, header::TRAILER]
                .contains(name)
        {
            headers.append(name, value.clone());
        }
    }
    let target = request.uri.path_and_query().map_or("/", |target| target.as_str());
    for (name, text) in [(ORIGINAL_METHOD, request.method.as_str()), (ORIGINAL_URI, target)] {
        headers.remove(&name);
        headers.extend(text.try_into().ok().map(|value| (name, value)));
    }
    headers
}

/// Sends the request, and reads a response of up to `limit` bytes.
pub(super) async fn call(
    client: Option<Arc<Upstream>>,
    method: Method,
    headers: HeaderMap,
    body: Bytes,
    limit: usize,
) -> anyhow::Result<Response<Bytes>> {
    let client = client.context("its URL has no client")?;
    let mut request = Request::new(OutgoingBody::from_bytes(body));
    (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, client.own_uri(), headers);
    let response =
        client.send(request, Protocol::Http1, IDLE_TIMEOUT).await.map_err(|failure| anyhow!("{failure}"))?;
    let (mut head, body) = response.into_parts();
    drop_hop_by_hop(&mut head.headers);
    head.version = http::Version::HTTP_11;
    let body =
        Limited::new(body, limit).collect().await.map_err(|error| anyhow!("its answer's body: {error}"))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}
