//! What the layer adds to a unary gRPC call, on the memory store and with no socket.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use axum::body::Bytes;
use axum::http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use onceward::Engine;
use onceward::store::MemoryStore;
use onceward_http::IdempotencyLayer;
use protox::prost::Message;
use protox::prost::encoding::{hash_map, string};
use tower::{Layer, ServiceExt, service_fn};

use crate::report::{Table, time, whole};

const PROTO: &str = "syntax = \"proto3\"; message Order { map<string, string> lines = 1; } \
                     service Shop { rpc Pay(Order) returns (Order); }";

pub(crate) async fn run() -> anyhow::Result<Table> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("shop.proto"), PROTO)?;
    let descriptors = protox::compile(["shop.proto"], [folder.path()])?.encode_to_vec();
    let mut table = Table::new(["A gRPC call through the layer", "By its bytes", "With descriptors"]);
    for entries in [8, 1000, 100_000] {
        let (frame, engine) = (frame(entries), Engine::new(MemoryStore::new()));
        let plain = micros(IdempotencyLayer::new(&engine)?, &frame).await?;
        let described =
            micros(IdempotencyLayer::builder(&engine).descriptors(&descriptors).build()?, &frame).await?;
        let label = format!("A map of {} entries, {} B", whole(entries as f64), whole(frame.len() as f64));
        table.add([label, time(plain), time(described)]);
    }
    Ok(table)
}

fn frame(entries: usize) -> Bytes {
    let lines = (0..entries).map(|index| (format!("sku-{index}"), "2 × 19.90".to_owned())).collect();
    let mut message = Vec::new();
    hash_map::encode(
        string::encode,
        string::encoded_len,
        string::encode,
        string::encoded_len,
        1,
        &lines,
        &mut message,
    );
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}

async fn micros(layer: IdempotencyLayer, frame: &Bytes) -> anyhow::Result<f64> {
    let service = layer.layer(service_fn(async |_| {
        let trailers = HeaderMap::from_iter([(axum::http::HeaderName::from_static("grpc-status"), 0.into())]);
        let body =
            Full::new(Bytes::from_static(&[0; 5])).with_trailers(std::future::ready(Some(Ok(trailers))));
        let mut response = Response::new(body);
        response
            .headers_mut()
            .insert("content-type", axum::http::HeaderValue::from_static("application/grpc"));
        Ok::<_, Infallible>(response)
    }));
    let (started, mut count) = (Instant::now(), 0.0);
    while started.elapsed() < Duration::from_millis(500) {
        let request =
            Request::post("/Shop/Pay").version(Version::HTTP_2).header("content-type", "application/grpc");
        let request = request
            .header("idempotency-key", rand::random::<u128>().to_string())
            .body(Full::new(frame.clone()))?;
        let reply =
            service.clone().oneshot(request).await?.collect().await.map_err(|error| anyhow!(error))?;
        ensure!(
            reply.trailers().is_some_and(|trailers| trailers["grpc-status"] == "0"),
            "the call was refused"
        );
        count += 1.0;
    }
    Ok(started.elapsed().as_secs_f64() * 1e6 / count)
}
