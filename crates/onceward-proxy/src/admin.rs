//! The admin listener: probes, facts and metrics, apart from the traffic port.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use onceward::Engine;
use onceward::metrics::{BATCH_SIZE, STORE_DURATION};
use serde_json::json;
use tokio_util::sync::CancellationToken;

const SECONDS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 3.0];
const SIZES: [f64; 10] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];
const UNKNOWN_KEYS_PERIOD: Duration = Duration::from_secs(10);
/// Histograms keep each sample until this is done.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub(super) fn install_metrics() -> anyhow::Result<PrometheusHandle> {
    Ok(PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Full(STORE_DURATION.into()), &SECONDS)?
        .set_buckets_for_metric(Matcher::Full(BATCH_SIZE.into()), &SIZES)?
        .install_recorder()?)
}

pub(super) struct Admin {
    engine: Engine,
    metrics: PrometheusHandle,
    stopping: CancellationToken,
    info: String,
}

impl Admin {
    pub(super) fn start(
        engine: &Engine,
        metrics: PrometheusHandle,
        stopping: &CancellationToken,
        listen: SocketAddr,
        upstream: &str,
        namespace: &str,
    ) -> Arc<Self> {
        tokio::spawn(onceward::metrics::watch(engine, UNKNOWN_KEYS_PERIOD));
        let upkept = metrics.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_PERIOD).await;
                upkept.run_upkeep();
            }
        });
        let info = json!({
            "name": "onceward",
            "version": env!("CARGO_PKG_VERSION"),
            "listen": listen,
            "upstream": upstream,
            "store": engine.store().location(),
            "namespace": namespace,
        });
        Arc::new(Self { engine: engine.clone(), metrics, stopping: stopping.clone(), info: info.to_string() })
    }

    pub(super) async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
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
            "/info" => reply(StatusCode::OK, "application/json", self.info.clone()),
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
