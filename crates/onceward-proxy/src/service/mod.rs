//! What the proxy does with a request.
//!
//! The host is checked first. The idempotency layer then answers the request or hands it to `forward`, and `cors`
//! adds its headers to the response. `admin` serves a port of its own.

pub(crate) mod admin;
mod forward;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Version};
use hyper::body::Incoming;
use hyper_util::server::graceful::GracefulShutdown;
use onceward_http::headers::check_host;
use onceward_http::{IdempotencyLayer, ResponseBody};
use tower::{Layer, Service};

use self::forward::Forwarder;
use crate::cors;
use crate::headers::peer_value;
use crate::server::{Server, timed_body};
use crate::side_calls::Peer;
use crate::validated::ValidatedConfig;

/// Serves clients until `shutdown` completes, and returns the connections that are still open.
pub(crate) async fn serve(
    server: Server,
    validated: &ValidatedConfig,
    layer: &IdempotencyLayer,
    shutdown: impl Future<Output = ()>,
) -> GracefulShutdown {
    let always_http2 = validated.config.upstream_http2.unwrap_or(false);
    let calls_application = validated.side_clients.calls_application();
    let service = |peer: IpAddr| {
        let (layer, cors, upstream) = (layer.clone(), validated.cors.clone(), validated.upstream.clone());
        let forwarder = Forwarder { layer: layer.clone(), upstream, always_http2, peer: peer_value(peer) };
        let forwarder = Arc::new(forwarder);
        let guarded = layer.layer(tower::service_fn(move |request| {
            forwarder.clone().forward(request).map(Ok::<_, Infallible>).boxed()
        }));
        hyper::service::service_fn(move |mut request: Request<Incoming>| {
            let origin = cors.allowed_origin(request.headers());
            let is_http2 = request.version() == Version::HTTP_2;
            if calls_application {
                request.extensions_mut().insert(Peer(peer));
            }
            let (head, body) = request.into_parts();
            let answer = match check_host(&head, true) {
                // The forwarder is always ready.
                Ok(()) => guarded.clone().call(Request::from_parts(head, body)).left_future(),
                Err(problem) => std::future::ready(Ok(layer.answer(&head, problem).map(ResponseBody::whole)))
                    .right_future(),
            };
            answer.map_ok(move |response| {
                cors::expose(response, origin).map(|body| timed_body::wrap(body, is_http2))
            })
        })
    };
    server.serve(service, shutdown).await
}
