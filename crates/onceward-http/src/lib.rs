//! Idempotency keys for HTTP services, as one tower layer.
//!
//! POST, PUT, PATCH and DELETE requests run once for each `Idempotency-Key`, and a retry gets the first response.
//! Put the layer inside authentication, so that a revoked caller gets no replay, and inside compression, so that a
//! replay is encoded for the client that asks.
//!
//! ```
//! use axum::{Router, routing::post};
//! use onceward::{Engine, store::MemoryStore};
//! use onceward_http::{Attempt, IdempotencyLayer};
//!
//! async fn pay(attempt: Attempt) -> String {
//!     format!("charged under {}", attempt.downstream_key())
//! }
//!
//! let engine = Engine::new(MemoryStore::new());
//! let app: Router = Router::new().route("/pay", post(pay)).layer(IdempotencyLayer::new(&engine)?);
//! # Ok::<(), onceward::BoxError>(())
//! ```
//!
//! A response's status says what happens to its key. A [`Verdict`] among its extensions overrides that.
//!
//! With the feature `grpc` the same layer guards unary gRPC calls, in tonic's `Server::layer`. With the feature `actix`
//! it is actix-web middleware too, for `App::wrap`.

// Each module imports only from those before it in this order: wire, route, protocol, request and response, flow,
// layer, proxy. To follow a request, start at `flow/serve.rs`.
mod flow;
pub mod headers;
mod layer;
mod protocol;
pub mod proxy;
mod request;
mod response;
mod route;
mod wire;

pub use flow::{Attempt, Tx};
#[cfg(feature = "actix")]
pub use layer::{ActixIdempotency, ActixLayer};
pub use layer::{
    Idempotency, IdempotencyLayer, LayerBuilder, ResponseFuture, Transactional, TransactionalLayer,
};
pub use onceward::Verdict;
pub use onceward::policy::Code;
pub use response::{ResponseBody, stored_response};
pub use route::{Caller, Recipe, RecoveryRequest, built_in_names};
pub use wire::{Problem, RequestBody};
