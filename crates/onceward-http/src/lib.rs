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

#[cfg(feature = "actix")]
mod actix;
mod binding;
mod budget;
mod builder;
mod compression;
mod extract;
mod grpc;
mod guard;
pub mod headers;
mod hooks;
mod key_space;
mod layer;
mod leased;
mod patterns;
mod problem;
mod request;
mod response;
mod transactional;

#[cfg(feature = "actix")]
pub use actix::{ActixIdempotency, ActixLayer};
pub use binding::built_in_names;
pub use builder::LayerBuilder;
pub use extract::Attempt;
pub use hooks::{Caller, Recipe, RecoveryRequest};
pub use layer::{Guarded, Idempotency, IdempotencyLayer};
pub use onceward::Verdict;
pub use onceward::policy::Code;
pub use problem::Problem;
pub use request::RequestBody;
pub use response::{ResponseBody, stored_response};
pub use transactional::{Transactional, TransactionalLayer, Tx};
