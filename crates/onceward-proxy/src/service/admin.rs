//! The admin endpoints: health probes, instance information and metrics. They are served apart from the traffic port.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::service::service_fn;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use onceward::Engine;
use onceward::metrics::{BATCH_SIZE, STORE_DURATION};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::server::Server;

const DURATION_BUCKETS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 3.0];
const SIZE_BUCKETS: [f64; 10] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];
const UNKNOWN_KEYS_PERIOD: Duration = Duration::from_secs(10);
/// Histograms keep every sample in memory until their next upkeep.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub(crate) fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    Ok(PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Full(STORE_DURATION.into()), &DURATION_BUCKETS)?
        .set_buckets_for_metric(Matcher::Full(BATCH_SIZE.into()), &SIZE_BUCKETS)?
        .install_recorder()?)
}

pub(crate) struct Admin {
    pub(crate) engine: Engine,
    pub(crate) metrics: PrometheusHandle,
    pub(crate) stopping: CancellationToken,
    pub(crate) info: serde_json::Value,
}

impl Admin {
    /// Serves, and keeps the metrics current, until it is dropped.
    pub(crate) async fn serve(self, server: Server) {
        let admin = Arc::new(self);
        let upkeep = async {
            loop {
                tokio::time::sleep(UPKEEP_PERIOD).await;
                admin.metrics.run_upkeep();
            }
        };
        let service = |_| {
            let admin = admin.clone();
            service_fn(move |request| admin.clone().answer(request).map(Ok::<_, Infallible>))
        };
        let gauges = onceward::metrics::watch(&admin.engine, UNKNOWN_KEYS_PERIOD);
        tokio::join!(server.serve(service, std::future::pending()), gauges, upkeep);
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let report = |status, body: serde_json::Value| reply(status, "application/json", body.to_string());
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut refusal = report(StatusCode::METHOD_NOT_ALLOWED, json!({ "error": "use GET" }));
            refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        match request.uri().path() {
            "/live" => report(StatusCode::OK, json!({ "status": "ok" })),
            "/health" if self.stopping.is_cancelled() => {
                report(StatusCode::SERVICE_UNAVAILABLE, json!({ "status": "stopping" }))
            }
            "/health" => match self.engine.admin().health().await {
                Ok(()) => report(StatusCode::OK, json!({ "status": "ok" })),
                Err(error) => report(
                    StatusCode::SERVICE_UNAVAILABLE,
                    json!({ "status": error.name(), "error": error.to_string() }),
                ),
            },
            "/info" => report(StatusCode::OK, self.info.clone()),
            "/metrics" => {
                reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", self.metrics.render())
            }
            _ => report(StatusCode::NOT_FOUND, json!({ "error": "try /live, /health, /info or /metrics" })),
        }
    }
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
